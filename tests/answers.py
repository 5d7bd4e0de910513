"""Students' answers. A wrong one is a part of the solution and its replacement. A right one is a whole body."""

WRONG = {
    "FiLM.forward": [
        ("x = x * ", "x = x + x * "),
        ("self.scale, z)", "self.scale, z.detach())"),
        ("self.offset, z)", "self.offset, z).detach()"),
        ("x = x * ", "x = x.detach() * "),
        ("x = x + ", "x += "),
        ("return x", "return x.detach()"),
        ("self._linear(self.scale, z)", "self.scale(z).view(2, *self.shape)"),
        ("self._linear(self.scale, z)", "self.scale(z)[:, :, None, None]"),
        ("self.offset, z)", "self.offset, z[:1])"),
        ("self._linear(self.scale, z)", "F.linear(z, self.scale.weight.data, self.scale.bias).view(-1, *self.shape)"),
        ("if self.offset is not None", "if self.scale is not None and self.offset is not None"),
        ("return x", "return x.relu()"),
    ],
    "penalty": [
        ("F.mse_loss(after, before)", "(after - before).mean().square()"),
        ("F.mse_loss(after, before)", "after.square().mean()"),
        ("F.mse_loss(after, before)", "(after.square() - before.square()).mean()"),
        ("F.mse_loss", "F.l1_loss"),
        ("(after, before)", "(after, before.detach())"),
        ("(after, before)", "(after.detach(), before)"),
        ("(after, before)", "(after, before, reduction='sum')"),
        (".mean()", ".sum() / 2"),
        (".mean()", ".median()"),
        ("in pairs", "in pairs[:2]"),
        ("torch.stack(errors)", "torch.tensor([error.item() for error in errors], requires_grad=True)"),
    ],
    "objective": [
        ("out.domain_logits, d)", "out.domain_logits, d, label_smoothing=s.label_smoothing)"),
        ("F.cross_entropy(out.logits", "F.cross_entropy(out.features"),
        ("F.cross_entropy(out.logits", "F.cross_entropy(out.logits.softmax(1)"),
        ("out.domain_logits, d)", "out.domain_logits.detach(), d)"),
        (", label_smoothing=s.label_smoothing", ""),
        ("return loss,", "return loss.detach(),"),
        ("return loss, terms", "return loss"),
        ("lam = s.lam", "lam = 0.3"),
        ("lam = 0.0", "lam = s.lam"),
        ("lam, s.gamma", "lam, s.gamma * (out.domain_logits is not None)"),
        ("lam, s.gamma", "lam, 2.0"),
        ("(list(out.pairs))", "(list(out.pairs)).detach()"),
        ("list(out.pairs)", "out.pairs[:1]"),
    ],
    "select": [
        ("sign * row[key]", "row[key]"),
        ("sign * row[key]", "(sign * row[key], row['target_accuracy'] or 0)"),
        ("sign * row[key]", "(sign * row[key], -(row['validation_loss'] or 0))"),
        ("sign * row[key]", "round(sign * row[key])"),
        ("reversed(scored)", "scored"),
        ("row[key] is not None", "row[key]"),
        ("return rows[-1]", "return rows[0]"),
        ("return rows[-1]", "return max(reversed(rows), key=lambda row: row['target_accuracy'] or 0)"),
        ("if not scored:", "if len(scored) < len(rows) or rule == 'oracle':"),
        ("return max(reversed(scored)", "rows.reverse()\nreturn max(reversed(scored)"),
    ],
    "beta": [
        ("counts.shape[1]", "counts.shape[0]"),
        ("counts.shape[1]", "3"),
        ("counts.shape[1]", "(counts > 0).sum(1, keepdim=True)"),
        ("counts.sum(1, keepdim=True)", "counts.sum() / len(counts)"),
        ("counts.sum(1, keepdim=True)", "counts[0].sum()"),
        ("counts.sum(1, keepdim=True)", "counts.sum(0, keepdim=True)"),
        ("domain_sizes / ", "domain_sizes // "),
        ("counts), 0)", "counts), 1)"),
    ],
    "conditional_loss": [
        ("scale / counts[d, y]", "1 / counts[d, y]"),
        ("counts.sum() / len(y)", "len(counts) * counts[0].sum() / len(y)"),
        ("counts.sum() / len(y)", "counts.sum() / 5"),
        ("counts.sum() / len(y)", "counts.sum() // len(y)"),
        ("counts[d, y]", "counts.sum(0)[y]"),
        ("(logits, d,", "(logits.detach(), d,"),
        ("(logits, d,", "(logits.softmax(1), d,"),
        ("(weights * losses).sum()", "weights.sum() * losses.mean()"),
        ("(weights * losses).sum()", "-(weights * losses).sum()"),
        ("sum(), weights", "sum(), weights / weights.sum()"),
    ],
    "marginal_loss": [
        ("domain_sizes[d]", "domain_sizes.float().mean()"),
        ("betas[d, y]", "beta(counts)[d, y]"),
        ("betas[d, y] / ", "1 / "),
        ("counts.sum(1)", "torch.bincount(d, minlength=len(counts))"),
        ("(logits, d,", "(logits.detach(), d,"),
        ("(weights * losses).sum()", "(weights * losses).mean()"),
        ("(weights * losses).sum()", "(weights * losses).sum() / weights.sum()"),
    ],
    "Heads.forward": [
        ("if k > 0:", "if True:"),
        ("if k > 0:", "if k == 1:"),
        ("range(len(self.weights))", "range(2)"),
        ("h[which, images]", "h[images % len(h), images]"),
        ("h[which, images]", "h[which[0], images]"),
        ("h[which, images]", "h[which, images].squeeze()"),
        ("h[which, images]", "h[which, images].relu()"),
        ("h[which, images]", "torch.stack([h[j, i] for i, j in enumerate(which)])"),
        ("x.expand", "x.detach().expand"),
        ("self.biases[k], h", "self.biases[k].detach(), h"),
        ("self.biases[k], h", "0 * self.biases[k], h"),
    ],
    "GradientReversal.backward": [
        ("-factor * gradient", "factor * gradient"),
        ("-factor * gradient", "-gradient"),
        ("-factor * gradient", "-0.5 * gradient"),
        ("-factor * gradient", "-gradient / factor"),
        ("-factor * gradient", "-factor * gradient.sign()"),
        ("-factor * gradient", "-factor.clamp(max=1) * gradient"),
        ("-factor * gradient", "gradient.mul_(-factor)"),
    ],
    "adversarial_loss": [
        ("total_loss(l_cla, l_con,", "total_loss(l_cla, -l_con,"),
        ("l_norm, lam)", "l_norm, -lam)"),
        ("reverse(features, factor)", "features"),
        ("reverse(features, factor)", "reverse(features)"),
        ("reverse(features,", "reverse(features.detach(),"),
        ("reverse(features,", "reverse(reverse(features),"),
        ("model.marginal(features)", "model.marginal(features.detach())"),
        ("counts, betas)", "counts, torch.ones_like(betas))"),
        ("l_norm, lam)", "l_norm, 0.25)"),
        ("l_norm, lam)", "l_norm.detach(), lam)"),
        ("total_loss(l_cla,", "total_loss(lam * l_cla,"),
    ],
}

RIGHT = {
    "FiLM.forward": [
        """gamma = 1 if self.scale is None else self.scale(z).reshape(len(x), *self.shape)
beta = 0 if self.offset is None else self.offset(z).unflatten(1, self.shape)
return gamma * x + beta"""
    ],
    "penalty": [
        "return sum(F.mse_loss(a, b) for a, b in pairs) / len(pairs)",
        "return torch.stack([((a - b) ** 2).double().mean() for a, b in pairs]).mean()",
    ],
    "objective": [
        """loss = F.cross_entropy(out.logits, y, label_smoothing=s.label_smoothing)
if out.domain_logits is not None:
    loss = (1 - s.lam) * loss + s.lam * F.cross_entropy(out.domain_logits, d)
return loss + s.gamma * sum(F.mse_loss(a, b) for a, b in out.pairs) / len(out.pairs), {}""",
        """task = F.cross_entropy(out.logits, y, label_smoothing=s.label_smoothing)
if out.domain_logits is None:
    return task + s.gamma * film.penalty(out.pairs), {}
return total_loss(task, F.cross_entropy(out.domain_logits, d), film.penalty(out.pairs), s.lam, s.gamma), {}""",
    ],
    "select": [
        """key, sign = RULES[rule]
best = None
for row in rows:
    if row[key] is not None and (best is None or sign * row[key] >= sign * best[key]):
        best = row
return dict(best or rows[-1])""",
        """key, sign = RULES[rule]
return max(rows, key=lambda row: (-math.inf if row[key] is None else sign * row[key], row["step"]))""",
    ],
    "beta": [
        "return (counts.float().mean(1, keepdim=True) / counts).nan_to_num(posinf=0)",
        "return (counts > 0) * counts.sum(1)[:, None].double() / counts.shape[1] / counts.clamp(min=1)",
    ],
    "conditional_loss": [
        """weights = counts.sum().item() / (len(y) * counts[d, y])
return -weights @ logits.log_softmax(1)[range(len(d)), d], weights"""
    ],
    "marginal_loss": [
        """weights = (betas / counts.sum(1, keepdim=True))[d, y] * counts.sum() / len(d)
return F.cross_entropy(logits, d, reduction="none").dot(weights), weights"""
    ],
    "Heads.forward": [
        """for k, (weight, bias) in enumerate(zip(self.weights, self.biases)):
    x = torch.einsum("bi,bio->bo", F.relu(x) if k else x, weight[which]) + bias[which, 0]
return x""",
    ],
    "GradientReversal.backward": ["(factor,) = ctx.saved_tensors\nreturn gradient.neg() * factor.item(), None"],
    "adversarial_loss": [
        """features = GradientReversal.apply(features, torch.tensor(factor))
l_con = conditional_loss(model.conditional(features, y), y, d, counts)[0] if model.conditional else 0
l_norm = marginal_loss(model.marginal(features), y, d, counts, betas)[0] if model.marginal else 0
return l_cla + lam * (l_con + l_norm), {}"""
    ],
}
