"""The exercises, in rising order. Each check gets the student's copy of a file, and says what is wrong with it.

A check works its answer out in a slow loop, so reading one is a hint and not the solution. It compares the values and
every gradient, on random inputs of several sizes. Where an exercise calls earlier ones, the check puts its own loops
in their place, so each is checked by itself.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nanodg import networks


class Wrong(Exception):
    pass


class Exercise(NamedTuple):
    file: str
    function: str
    statement: str
    hint: str
    check: Callable[[Any], None]
    blank: str  # the function's body until it is solved


EXERCISES: list[Exercise] = []


def exercise(
    file: str, function: str, statement: str, hint: str, blank: str = "raise NotImplementedError"
) -> Callable[[Callable[[Any], None]], None]:
    return lambda check: EXERCISES.append(Exercise(file, function, statement, hint, check, blank))


# Comparing an answer with a check's own


def same(got: object, expected: Tensor, what: str, case: str) -> None:
    if not isinstance(got, Tensor) or got.shape != expected.shape:
        found = f"shape {tuple(got.shape)}" if isinstance(got, Tensor) else f"a {type(got).__name__}"
        raise Wrong(f"{case}: {what} should be a tensor of shape {tuple(expected.shape)}, and is {found}")
    if not torch.allclose(got.detach().double(), expected.detach().double(), rtol=1e-4, atol=1e-5):
        numbers = f": it is {got.item():.4f}, and should be {expected.item():.4f}" if got.dim() == 0 else ""
        raise Wrong(f"{case}: {what} differs{numbers}")


def agree(got: Any, expected: Tensor, inputs: dict[str, Tensor], what: str, case: str) -> None:
    """Compares the value, and then the gradient for each of the named inputs."""
    same(got, expected, what, case)
    if not got.requires_grad:
        raise Wrong(f"{case}: {what} is right, but has no gradient, so nothing could learn from it")
    upstream = torch.randn_like(expected)
    tensors = list(inputs.values())
    wanted = torch.autograd.grad(expected, tensors, upstream, retain_graph=True, materialize_grads=True)
    found = torch.autograd.grad(got, tensors, upstream.to(got.dtype).clone(), materialize_grads=True)
    for name, mine, theirs in zip(inputs, wanted, found, strict=True):
        if mine.any() and not theirs.any():
            raise Wrong(f"{case}: {what} is right, but no gradient reaches {name}")
        same(theirs, mine, f"{what} is right, but its gradient for {name}", case)


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls an answer. It must leave the tensors that it is given as they are."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    before = [tensor.detach().clone() for tensor in tensors]
    result = function(*arguments)
    if not all(torch.equal(old, new) for old, new in zip(before, tensors, strict=True)):
        raise Wrong("it changes one of its arguments in place, and the caller still needs that")
    return result


def pair(result: Any, second: type, name: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], second):
        raise Wrong(f"return two things: the loss, and {name}")
    return result[0], result[1]


def variable(*shape: int) -> Tensor:
    """Random values that take a gradient.

    They are a product, since torch refuses to change a leaf in place, and `call` has a clearer message for that.
    """
    return 2 * torch.randn(shape, requires_grad=True)


def cross_entropy(logits: Tensor, label: Tensor, smoothing: float = 0.0) -> Tensor:
    """Of one image."""
    surprise = logits.logsumexp(0) - logits
    return (1 - smoothing) * surprise[label] + smoothing * surprise.mean()


def mean_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    return torch.stack([cross_entropy(logits[i], labels[i], smoothing) for i in range(len(labels))]).mean()


def batches() -> Iterator[tuple[Tensor, Tensor, Tensor, str]]:
    """The counts N_j^m of domains of unequal sizes, a batch's classes and domains, and these sizes in words."""
    for domains, classes, size in (3, 4, 7), (2, 5, 12), (4, 2, 3), (3, 3, 1), (5, 7, 9):
        counts = torch.randint(1, 20, (domains, classes)) * torch.arange(1, domains + 1)[:, None]
        counts[-1, 0] = 0  # a domain lacks a class
        cells = torch.multinomial((counts > 0).flatten().float(), size, replacement=True)
        yield counts, cells % classes, cells // classes, f"with C = {domains}, L = {classes} and B = {size}"


# Monteiro et al.


@exercise(
    "film",
    "FiLM.forward",
    "Monteiro's Eq. 4. Scale x by self.scale(z), then add self.offset(z). Either layer may be None.",
    "A layer gives one flat row for each image. View it as (B, *self.shape), so that it broadcasts.",
)
def _film(film: Any) -> None:
    sizes = [(5, 3, 2, 4), (1, 2, 3, 2), (3, 3, 3, 3)]
    for size, by_element, scale, offset in product(sizes, (False, True), (True, False), (True, False)):
        if not scale and not offset:
            continue
        layer = film.FiLM(6, size[1:] if by_element else (size[1], 1, 1), scale, offset)
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter)
        x = variable(*size)
        z = variable(size[0], 6)
        values = []
        for b in range(size[0]):
            gammas = layer.scale(z[b]) if scale else torch.ones(layer.shape.numel())
            betas = layer.offset(z[b]) if offset else torch.zeros(layer.shape.numel())
            for k, value in enumerate(x[b].flatten()):
                place = k if by_element else k // (size[2] * size[3])
                values.append(gammas[place] * value + betas[place])
        case = f"with x of shape {size} and self.shape {tuple(layer.shape)}"
        case += "" if scale and offset else f", and no {'offset' if scale else 'scale'}"
        inputs = {"x": x, "z": z, **dict(layer.named_parameters())}
        agree(call(layer, x, z), torch.stack(values).view(size), inputs, "the output", case)


def omega(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    total = torch.zeros(())
    for before, after in pairs:
        for old, new in zip(before.flatten(), after.flatten(), strict=True):
            total = total + (new - old) ** 2 / before.numel() / len(pairs)
    return total


def layers(count: int) -> tuple[list[tuple[Tensor, Tensor]], dict[str, Tensor]]:
    """The inputs and outputs of FiLM layers of unequal sizes, as pairs and by name."""
    pairs = [(variable(3, k + 1, 2, 1 + k % 2), variable(3, k + 1, 2, 1 + k % 2)) for k in range(count)]
    names = [f"layer {k + 1}'s {side}" for k in range(count) for side in ("input", "output")]
    return pairs, dict(zip(names, [x for both in pairs for x in both], strict=True))


@exercise(
    "film",
    "penalty",
    "Monteiro's Eq. 7. Return the mean over the layers of the mean squared change that each one makes.",
    "The layers differ in size, so take each one's mean first.",
)
def _penalty(film: Any) -> None:
    for count in 1, 2, 3, 5:
        pairs, inputs = layers(count)
        expected = omega(pairs)
        before = {name: x.detach().clone() for name, x in inputs.items()}
        got = film.penalty(list(pairs))
        if not all(torch.equal(before[name], x) for name, x in inputs.items()):
            raise Wrong("it changes a layer's input or output in place, and the model still needs those")
        agree(
            got,
            expected,
            inputs,
            "the penalty",
            f"with {count} layers of unequal sizes" if count > 1 else "with one layer",
        )


@exercise(
    "conditional",
    "objective",
    "Monteiro's Eq. 8. Return the loss and a dict of terms to log, which may be empty. out.domain_logits may be None. "
    "Smooth the task's labels by s.label_smoothing (Appendix A).",
    "s has lam and gamma. F.cross_entropy can smooth labels, film.penalty gives Omega, and total_loss adds the terms.",
)
def _objective(conditional: Any) -> None:
    for has_head, gamma, smoothing in product((True, False), (0.0, 0.4, 2.5), (0.0, 0.1, 0.3)):
        size = random.choice((1, 4, 7))
        y = torch.randint(5, (size,))
        d = torch.randint(3, (size,))
        s = conditional.Settings(lam=round(random.uniform(0.1, 0.9), 2), gamma=gamma, label_smoothing=smoothing)
        pairs, inputs = layers(random.choice((2, 3)))
        out = networks.Output(
            variable(size, 5), variable(size, 8), variable(size, 6), variable(size, 3) if has_head else None, pairs
        )
        inputs |= {f"out.{name}": x for name, x in out._asdict().items() if isinstance(x, Tensor)}
        expected = mean_cross_entropy(out.logits, y, smoothing)
        if out.domain_logits is not None:
            expected = torch.lerp(expected, mean_cross_entropy(out.domain_logits, d), s.lam)
        with patch.object(conditional.film, "penalty", omega):
            loss, _ = pair(call(conditional.objective, out, y, d, s), dict, "a dict")
        case = f"with lam {s.lam}, gamma {gamma} and label_smoothing {smoothing}"
        agree(
            loss,
            expected + gamma * omega(pairs),
            inputs,
            "the loss",
            case + ("" if has_head else ", and no domain logits"),
        )


@exercise(
    "evaluate",
    "select",
    "Monteiro's section 6.4. Return the row of the log that a rule picks. A row is a dict, whose values may be None. "
    "RULES gives each rule's key in it, and a sign.",
    "Python's max keeps the first of equals.",
    blank="return rows[-1]  # every run calls this function, and until you write it, keeps its last weights",
)
def _select(evaluate: Any) -> None:
    rules: dict[str, str] = {
        "validation-accuracy": "validation_accuracy",
        "validation-loss": "validation_loss",
        "oracle": "target_accuracy",
    }
    for _, (rule, key) in product(range(100), rules.items()):
        kinds: list[list[Any]] = [[0, 1, 2], [0.0, 70.2, 70.4, None], [0.0, None], [None]]  # with many ties
        values = random.choice(kinds)
        log: list[dict[str, Any]] = []
        for step in sorted(random.sample(range(1, 99), random.randint(1, 7))):
            log.append({"step": step} | {name: random.choice([0, 1, 2]) for name in rules.values()})
            log[-1][key] = random.choice(values)
        scores = [row[key] for row in log]
        known = sorted(score for score in scores if score is not None) or [None]
        best = known[0] if rule == "validation-loss" else known[-1]
        place = [k for k, score in enumerate(scores) if score == best][-1]
        given = [dict(row) for row in log]
        got = evaluate.select(given, rule)
        if given != log:
            raise Wrong("it changes the log, and the caller still needs that")
        if got != log[place]:
            picked = f"row {log.index(got) + 1}" if got in log else "something that is no row"
            raise Wrong(f"where {key} is {scores}, {rule} should pick row {place + 1}, and picks {picked}")


# Li et al.


def class_weights(counts: Tensor) -> Tensor:
    result = torch.zeros(counts.shape)
    for m, row in enumerate(counts.tolist()):
        for j, count in enumerate(row):
            if count > 0:
                result[m, j] = sum(row) / len(row) / count
    return result


def class_by_class(logits: Tensor, y: Tensor, d: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    return weighted(logits, d, counts, [1 / counts[d[i], y[i]] for i in range(len(y))])


def over_all_classes(logits: Tensor, y: Tensor, d: Tensor, counts: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
    return weighted(logits, d, counts, [betas[d[i], y[i]] / sum(counts[d[i]]) for i in range(len(y))])


def weighted(logits: Tensor, d: Tensor, counts: Tensor, in_the_paper: list[Tensor]) -> tuple[Tensor, Tensor]:
    in_a_batch = torch.stack(in_the_paper) * counts.sum() / len(d)
    return in_a_batch @ torch.stack([cross_entropy(logits[i], d[i]) for i in range(len(d))]), in_a_batch


def through_own_head(heads: Any, x: Tensor, which: Tensor) -> Tensor:
    outputs = []
    for h, j in zip(x, which, strict=True):
        for k, (weight, bias) in enumerate(zip(heads.weights, heads.biases, strict=True)):
            h = (h.clamp(min=0) if k else h) @ weight[j] + bias[j, 0]
        outputs.append(h)
    return torch.stack(outputs)


def reversed_gradient(x: Tensor, factor: Tensor | float) -> Tensor:
    return x.detach() + factor * (x.detach() - x)


@exercise(
    "ciddg",
    "beta",
    "Li's Eq. 12. Return the weights that make every class equally likely within each domain.",
    "N^m is a row's sum. torch.where can set the empty cells to 0.",
)
def _beta(ciddg: Any) -> None:
    for counts, _, _, _ in batches():
        for given in counts + 1, counts:
            case = f"with the counts {given.tolist()}"
            same(call(ciddg.beta, given), class_weights(given), "beta", case)


@exercise(
    "ciddg",
    "conditional_loss",
    "Li's Eq. 13, summed over classes and negated. Return it, and the weight of each image's cross-entropy in it.",
    "Every image is in one cell (m, j) of the double sum. counts[d, y] has its N_j^m.",
)
def _conditional(ciddg: Any) -> None:
    for counts, y, d, case in batches():
        logits = variable(len(y), len(counts))
        loss, weights = pair(call(ciddg.conditional_loss, logits, y, d, counts), Tensor, "a tensor of weights")
        expected_loss, expected_weights = class_by_class(logits, y, d, counts)
        same(weights, expected_weights, "the tensor of weights", case)
        agree(loss, expected_loss, {"the logits": logits}, "the loss", case)


@exercise(
    "ciddg",
    "marginal_loss",
    "Li's Eq. 14, negated. Return it, and the weight of each image's cross-entropy in it.",
    "It is exercise 6 with other weights.",
)
def _marginal(ciddg: Any) -> None:
    ciddg.beta = class_weights
    for counts, y, d, case in batches():
        logits = variable(len(y), len(counts))
        betas = variable(*counts.shape).abs()
        loss, weights = pair(call(ciddg.marginal_loss, logits, y, d, counts, betas), Tensor, "a tensor of weights")
        expected_loss, expected_weights = over_all_classes(logits, y, d, counts, betas)
        same(weights, expected_weights, "the tensor of weights", f"{case}, and betas of the check's own")
        agree(loss, expected_loss, {"the logits": logits, "betas": betas}, "the loss", case)


class Counted(TorchFunctionMode):
    """Counts the calls into torch."""

    calls = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        return function(*args, **(kwargs or {}))


ONE_HEAD_AT_A_TIME = """result = x.new_zeros(len(x), self.weights[-1].shape[2])
for j in range(len(self.weights[0])):
    h = x[which == j]
    for k in range(len(self.weights)):
        h = (h.relu() if k > 0 else h) @ self.weights[k][j] + self.biases[k][j]
    result[which == j] = h.to(result.dtype)
return result"""


@exercise(
    "ciddg",
    "Heads.forward",
    "Li's Figure 1. The code below is right, but slow with many classes. Rewrite it with a batched matrix product, so "
    "that it loops over the layers alone.",
    "self.weights[k] is (heads, in, out). Apply every head to every image with @, and then pick by `which`.",
    blank=ONE_HEAD_AT_A_TIME,
)
def _heads(ciddg: Any) -> None:
    for count, widths, size in (3, (4, 9, 2), 7), (5, (6, 8, 7, 3), 4), (2, (3, 4), 1), (4, (4, 9, 9, 9, 1), 4):
        heads = ciddg.Heads(count, widths)
        x = variable(size, widths[0])
        which = torch.randint(count, (size,))
        inputs = {"x": x, **dict(heads.named_parameters())}
        case = f"with {count} heads of the widths {widths}, and which = {which.tolist()}"
        agree(call(heads, x, which), through_own_head(heads, x, which), inputs, "the output", case)
    heads = ciddg.Heads(300, (4, 3))
    with Counted() as counted:
        heads(torch.randn(1000, 4), torch.randint(300, (1000,)))
    if counted.calls >= 300:
        raise Wrong("the output is right, but it loops over the heads or the images, which is too slow")


@exercise(
    "ciddg",
    "GradientReversal.backward",
    "Li's section 4.3. Return the gradient for x, and None for the factor.",
    "ctx.saved_tensors[0] is the factor, and `gradient` is what arrives from the discriminator.",
)
def _reverse(ciddg: Any) -> None:
    for factor, shape in (1.0, (3,)), (0.3, (4, 2)), (2.5, (1, 5)), (0.0, (2, 3, 2)):
        x = variable(*shape)
        other = variable(*shape)
        # A sum hands one gradient tensor to both of its terms, so `other` shows it if an answer changes that in place.
        got = other * 1 + ciddg.reverse(x, torch.tensor(factor))
        expected = other + reversed_gradient(x, factor)
        agree(got, expected, {"x": x, "a tensor beside x": other}, "the output", f"with the factor {factor}")


@exercise(
    "ciddg",
    "adversarial_loss",
    "Li's Eq. 15 to 17. Return a loss whose gradient gives all four updates, and an empty dict. "
    "model.conditional(features, y) and model.marginal(features) give the discriminators' logits. "
    "In an ablation, one of those two is None, and its loss is 0. `factor` scales the reversed gradient.",
    "Reverse the features once, before both discriminators. Exercises 6 and 7 turn their logits into losses.",
)
def _game(ciddg: Any) -> None:
    ciddg.conditional_loss = class_by_class
    ciddg.marginal_loss = over_all_classes
    ciddg.Heads.forward = through_own_head
    ciddg.GradientReversal.apply = reversed_gradient
    for (counts, y, d, _), method in product(batches(), ["ciddg", "deep-conditional", "deep-domain"]):
        domains, classes = counts.shape
        s = ciddg.Settings(method=method, backbone="digits-small", image_size=8, head_width=8)
        model = ciddg.build(s, classes, domains)
        l_cla = variable()
        features = variable(len(y), model.task.width)
        betas = torch.rand(counts.shape)
        lam = random.uniform(0.2, 2)
        factor = random.uniform(0.2, 0.8)
        given = reversed_gradient(features, factor)
        expected = l_cla
        if model.conditional is not None:
            expected = expected + lam * class_by_class(model.conditional(given, y), y, d, counts)[0]
        if model.marginal is not None:
            expected = expected + lam * over_all_classes(model.marginal(given), y, d, counts, betas)[0]
        answer = call(ciddg.adversarial_loss, model, l_cla, features, y, d, counts, betas, lam, factor)
        loss, _ = pair(answer, dict, "a dict")
        inputs = {"l_cla": l_cla, "the features": features, **dict(model.named_parameters("model"))}
        agree(loss, expected, inputs, "the loss", f"for {method}, with lam {lam:.2f} and factor {factor:.2f}")
