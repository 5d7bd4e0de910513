"""The exercises, in rising order. Each check gets the student's copy of a file, and says what is wrong with it.

A check works its answer out by hand or in a slow loop, so reading one is a hint and not the solution. Where an
exercise calls earlier ones, the check puts made-up functions in their place, so each is checked by itself.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from nanodg import networks


class Wrong(Exception):
    pass


class Exercise(NamedTuple):
    file: str
    function: str
    statement: str
    hint: str
    check: Callable[[Any], None]


EXERCISES: list[Exercise] = []
COUNTS = torch.tensor([[4, 1, 3], [2, 6, 0]])  # N_j^m of two domains and three classes
Y = torch.tensor([0, 1, 2, 0, 1])  # the classes of a batch of 5 of those 16 images
D = torch.tensor([0, 0, 0, 1, 1])  # and their domains


def exercise(file: str, function: str, statement: str, hint: str) -> Callable[[Callable[[Any], None]], None]:
    return lambda check: EXERCISES.append(Exercise(file, function, statement, hint, check))


def same(got: object, expected: Tensor | float, problem: str) -> None:
    expected = torch.as_tensor(expected).detach().double()
    if not isinstance(got, Tensor) or got.shape != expected.shape:
        found = f"shape {tuple(got.shape)}" if isinstance(got, Tensor) else type(got).__name__
        raise Wrong(f"expected a tensor of shape {tuple(expected.shape)}, and got {found}")
    if not torch.allclose(got.detach().double(), expected, rtol=1e-4, atol=1e-5):
        if got.dim() == 0:
            problem += f" (got {got.item():.4f}, expected {expected.item():.4f})"
        raise Wrong(problem)


def nll(logits: Tensor, label: Tensor | int) -> Tensor:
    """One image's cross-entropy."""
    return logits.logsumexp(0) - logits[label]


def nlls(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.stack([nll(logits[i], labels[i]) for i in range(len(labels))])


@exercise(
    "film",
    "FiLM.forward",
    "Monteiro's Eq. 4. Scale x by self.scale(z), then add self.offset(z). Either layer may be None.",
    "A layer gives one flat row for each image. View it as (B, *self.shape), so that it broadcasts.",
)
def _film(film: Any) -> None:
    x = torch.randn(2, 3, 4, 4)
    z = torch.randn(2, 5)
    same(film.FiLM(5, (3, 1, 1))(x, z), x, "a new layer should be the identity: its scale already starts at 1")
    for scale, offset in (True, True), (False, True), (True, False):
        layer = film.FiLM(5, (3, 1, 1), scale, offset)
        expected = torch.empty_like(x)
        for p in layer.parameters():
            torch.nn.init.normal_(p)
        for b, c in product(range(2), range(3)):
            gamma = layer.scale(z[b])[c] if scale else 1
            beta = layer.offset(z[b])[c] if offset else 0
            expected[b, c] = gamma * x[b, c] + beta
        same(layer(x, z), expected, "each image and channel needs its own scale, and the offset is not scaled")
    layer = film.FiLM(5, (3, 4, 4))
    layer.offset.bias.data = torch.arange(48.0)
    same(
        layer(x, z), x + torch.arange(48.0).view(3, 4, 4), "self.shape may also be (C, H, W): a value for each element"
    )


@exercise(
    "film",
    "penalty",
    "Monteiro's Eq. 7. Return the mean over the layers of the mean squared change that each one makes.",
    "The layers differ in size, so take each one's mean first.",
)
def _penalty(film: Any) -> None:
    before = torch.zeros(2, 3, requires_grad=True)
    omega = film.penalty([(before, torch.full((2, 3), 2.0)), (torch.zeros(2, 50), torch.ones(2, 50))])
    same(omega, 2.5, "one layer changes every value by 2 and a larger one by 1: each layer counts once, in a mean")
    if not omega.requires_grad:
        raise Wrong("the penalty has no gradient: do not detach, and do not call item")


@exercise(
    "conditional",
    "objective",
    "Monteiro's Eq. 8. Return the loss and a dict of terms to log, which may be empty. out.domain_logits may be None. "
    "Smooth the task's labels by s.label_smoothing (Appendix A).",
    "s has lam and gamma. F.cross_entropy can smooth labels, film.penalty gives Omega, and total_loss adds the terms.",
)
def _objective(conditional: Any) -> None:
    logits = torch.randn(5, 3)
    domains = torch.randn(5, 2)
    pairs = [(torch.zeros(1), torch.full((1,), 3.0))]  # Omega is 9
    out = networks.Output(logits, logits, None, domains, pairs)
    task = nlls(logits, Y).mean()
    domain = nlls(domains, D).mean()
    smoothed = 0.8 * task - 0.2 * logits.log_softmax(1).mean()
    for options, given, expected, problem in [
        ({}, out, 0.7 * task + 0.3 * domain, "the weights are 1 - lambda and lambda"),
        ({"gamma": 2.0}, out, 0.7 * task + 0.3 * domain + 18, "add gamma times film.penalty(out.pairs)"),
        ({"label_smoothing": 0.2}, out, 0.7 * smoothed + 0.3 * domain, "smooth the task's labels, and only those"),
        ({}, out._replace(domain_logits=None), task, "without domain logits, lambda is 0"),
    ]:
        with patch.object(conditional.film, "penalty", lambda pairs: torch.tensor(9.0 * len(pairs))):
            loss, _ = conditional.objective(given, Y, D, conditional.Settings(lam=0.3, **options))
        same(loss, expected, problem)


@exercise(
    "evaluate",
    "select",
    "Monteiro's section 6.4. Return the row of the log that a rule picks. A row is a dict, whose values may be None. "
    "RULES gives each rule's key in it, and a sign.",
    "Python's max keeps the first of equals.",
)
def _select(evaluate: Any) -> None:
    keys = "step", "validation_accuracy", "validation_loss", "target_accuracy"
    values = [(1, 9, 5, 1), (2, 7, 2, 2), (3, 9, 4, 3), (4, 8, 3, 9)]
    rows: list[Any] = [dict(zip(keys, row, strict=True)) for row in values]
    empty: list[Any] = [row | {"validation_accuracy": None} for row in rows]
    for log, rule, step, why in [
        (rows, "oracle", 4, "it has the best target accuracy"),
        (rows, "validation-loss", 2, "a lower loss is better"),
        (rows, "validation-accuracy", 3, "it is the last of the two best"),
        (empty, "validation-accuracy", 4, "without validation data, the last row counts"),
    ]:
        if evaluate.select(log, rule)["step"] != step:
            scores = [row[evaluate.RULES[rule][0]] for row in log]
            raise Wrong(f"{rule} should pick step {step} of {scores}: {why}")


@exercise(
    "ciddg",
    "beta",
    "Li's Eq. 12. Return the weights that make every class equally likely within each domain.",
    "N^m is a row's sum. torch.where can mend the empty cells.",
)
def _beta(ciddg: Any) -> None:
    expected = torch.tensor([[8 / 12, 8 / 3, 8 / 9], [8 / 6, 8 / 18, 0]])
    same(ciddg.beta(COUNTS)[0], expected[0], "for counts 4, 1 and 3, the weighted counts should all be 8/3")
    same(ciddg.beta(COUNTS), expected, "a class that a domain lacks gets the weight 0")


@exercise(
    "ciddg",
    "conditional_loss",
    "Li's Eq. 13, summed over classes and negated. Return it, and the weight of each image's cross-entropy in it.",
    "Every image is in one cell (m, j) of the double sum. counts[d, y] has its N_j^m.",
)
def _conditional(ciddg: Any) -> None:
    logits = torch.randn(5, 2)
    whole = torch.stack([nll(logits[i], D[i]) / COUNTS[D[i], Y[i]] for i in range(5)]).sum()
    problem = "divide each cross-entropy by its N_j^m, add them up, and scale by N/B"
    same(ciddg.conditional_loss(logits, Y, D, COUNTS)[0], whole * 16 / 5, problem)
    weights = torch.tensor([0.8, 3.2, 3.2 / 3, 1.6, 1.6 / 3])  # these images have an N_j^m of 4, 1, 3, 2 and 6
    same(ciddg.conditional_loss(logits, Y, D, COUNTS)[1], weights, "the weights are N / (B N_j^m)")


@exercise(
    "ciddg",
    "marginal_loss",
    "Li's Eq. 14, negated. Return it, and the weight of each image's cross-entropy in it.",
    "It is the last exercise with other weights.",
)
def _marginal(ciddg: Any) -> None:
    logits = torch.randn(5, 2)
    betas = torch.rand(2, 3)
    counts = COUNTS * torch.tensor([[1], [3]])  # domains of 8 and 24 images
    weights = torch.stack([32 / 5 * betas[D[i], Y[i]] / (8, 24)[D[i]] for i in range(5)])
    loss, given = ciddg.marginal_loss(logits, Y, D, counts, betas)
    problem = "weigh by beta, divide by the domain's N^m and not by the batch's total weight, and scale by N/B"
    same(loss, weights @ nlls(logits, D), problem)
    same(given, weights, "the weights are N beta / (B N^m)")


@exercise(
    "ciddg",
    "Heads.forward",
    "Li's Figure 1. Send each image through its class's network, with no loop over images. ReLUs go between layers.",
    "self.weights[k] is (heads, in, out). Apply every head to every image with @, and then pick by `which`.",
)
def _heads(ciddg: Any) -> None:
    heads = ciddg.Heads(3, (4, 16, 2))
    x = torch.randn(5, 4)
    w0, w1 = heads.weights
    b0, b1 = heads.biases
    expected = torch.cat([(x[i] @ w0[j] + b0[j]).relu() @ w1[j] + b1[j] for i, j in enumerate(Y)])
    same(heads(x, Y), expected, "use head which[i] for image i, with its bias, and no ReLU on the input or the output")


@exercise(
    "ciddg",
    "GradientReversal.backward",
    "Li's section 4.3. Return the gradient for x, and None for the factor.",
    "ctx.saved_tensors[0] is the factor, and `gradient` is what arrives from the discriminator.",
)
def _reverse(ciddg: Any) -> None:
    x = torch.ones(2, requires_grad=True)
    (ciddg.reverse(x, torch.tensor(0.5)) @ torch.tensor([2.0, -4.0])).backward()
    same(x.grad, torch.tensor([-1.0, 2.0]), "the gradient must change its sign, and be scaled by the factor")


@exercise(
    "ciddg",
    "adversarial_loss",
    "Li's Eq. 15 to 17. Return a loss whose gradient gives all four updates, and a dict to log, which may be empty. "
    "The check has both discriminators. lambda_for(s, counts) is lambda, and ramp(progress) the reversal's factor.",
    "out has .logits and .features. Reverse the features once. domain_losses and total_loss do the rest.",
)
def _game(ciddg: Any) -> None:
    ciddg.beta = lambda counts: counts + 2.0
    ciddg.conditional_loss = lambda logits, y, d, counts: (logits.sum(), torch.ones(5))
    ciddg.marginal_loss = lambda logits, y, d, counts, betas: (betas.mean() * logits.sum(), torch.ones(5))
    ciddg.Heads.forward = lambda self, x, which: x @ self.weights[0][0, :, :2]
    ciddg.GradientReversal.apply = lambda x, factor: (1 + factor) * x.detach() - factor * x
    s = ciddg.Settings(method="ciddg", backbone="digits-small", image_size=8, strength=2.0, head_width=8)  # lambda 1/4
    model = ciddg.build(s, 3, 2)
    x = torch.rand(5, 3, 8, 8)
    ciddg.adversarial_loss(model, model(x), Y, D, COUNTS, torch.tensor(0.1), s)[0].backward()
    out = model(x)
    task = nlls(out.logits, Y).mean()
    domains = ciddg.conditional_loss(model.conditional(out.features, Y), Y, D, COUNTS)[0]
    domains = domains + ciddg.marginal_loss(model.marginal(out.features), Y, D, COUNTS, ciddg.beta(COUNTS))[0]
    for p, loss, problem in [
        (model.task.fc.weight, task, "the classifier should lower the task's cross-entropy"),
        (model.conditional.weights[0], domains / 4, "the class heads should lower lambda times their loss"),
        (model.marginal[0].weight, domains / 4, "the marginal head should lower lambda times its loss, with beta"),
        (
            model.task.layers[0][0].weight,
            task - torch.tensor(0.5).tanh() * domains / 4,
            "the features should raise the domain losses: reverse once, by the ramp",
        ),
    ]:
        gradient = torch.zeros_like(p) if p.grad is None else p.grad
        same(gradient, torch.autograd.grad(loss, p, retain_graph=True)[0], problem)
