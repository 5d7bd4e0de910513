"""Conditional invariant deep domain generalization: Li, Tian, Gong, Liu, Liu, Zhang and Tao, ECCV 2018.

Remove the domain, class by class. Discriminators learn to name the domain from the features T(X), and the
features learn to defeat them, so that P(T(X)|Y) becomes the same in every source.

    python ciddg.py --dataset rotated-mnist --target 90

The paper's symbols: C source domains, indexed by m; L classes, indexed by j; N_j^m training images of class j
in domain m, N^m in domain m, and N in all. B is the size of a batch.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import networks, runner, settings

METHODS = ("ciddg", "deep-all", "deep-domain", "deep-conditional", "deep-normalized")
_CONDITIONAL = ("ciddg", "deep-conditional")  # have Eq. 13
_MARGINAL = ("ciddg", "deep-normalized", "deep-domain")  # have Eq. 14, the last with beta = 1
_TUNED = {"ciddg": 8.0, "deep-domain": 0.5, "deep-conditional": 0.5, "deep-normalized": 0.5}  # see docs/results.md
_Terms = dict[str, Tensor | tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Settings(settings.Shared):
    lam: float | None = settings.option(None, "lambda of Eq. 15 (default: from --strength)")
    strength: float = settings.option(1.0, "lambda times the number of cross-entropies that it multiplies")
    ramp: bool = settings.option(True, "raise the reversed gradient from 0 to 1 over training, as DANN does")
    head_width: int = settings.option(128, "width of each discriminator's two hidden layers", low=1)


def preset(s: settings.Shared) -> dict[str, Any]:
    narrow = dict(head_width=32) if s.dataset == "domainnet" else {}  # 345 heads of 1,024 have 1.8 billion weights
    if s.preset != "paper":
        own = dict(strength=0.3) if s.family == "images" else dict(strength=_TUNED.get(s.method), head_width=64)
        return settings.preset(s) | ({} if s.method == "deep-all" else own | narrow)
    # The paper gives the networks and the splits. Lambda, the rate and the length of training are our choice.
    recipe = dict(optimiser="sgd", batch_size=64, l2=5e-4, head_width=1024, ramp=False, strength=0.1) | narrow
    if s.family == "rotated":
        return recipe | dict(backbone="digits-li", lr=0.01, steps=10_000, validation=0.0)
    recipe |= dict(image_size=227, lr=1e-3, epochs=30.0, augment=("crop", "flip") if s.family == "images" else ())
    if s.dataset == "vlcs":
        return recipe | dict(backbone="alexnet-fc6", validation=0.3, test=0.0)
    return recipe | dict(backbone="alexnet", validation=0.0, test=0.0)


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor) -> Tensor:
        ctx.save_for_backward(factor)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return -ctx.saved_tensors[0] * gradients[0], None


def reverse(x: Tensor, factor: Tensor) -> Tensor:
    """The gradient reversal layer of section 4.3: x going forwards, and the gradient times -factor going back."""
    return _Reverse.apply(x, factor)


def ramp(progress: Tensor) -> Tensor:
    """Ganin et al.'s schedule, 2 / (1 + exp(-10 p)) - 1: a young discriminator's gradient is noise."""
    return torch.tanh(5 * progress)


def beta(counts: Tensor) -> Tensor:
    """Eq. 12: beta^m(j) = N^m / (L N_j^m), and 0 for a class that the domain lacks.

    counts: (C, L), the N_j^m. Returns (C, L).
    """
    return torch.where(counts > 0, counts.sum(1, keepdim=True) / (counts.shape[1] * counts), 0)


def conditional_loss(logits: Tensor, y: Tensor, d: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 7, 8 and 13, summed over classes and negated: -sum_j sum_m 1/N_j^m sum_i log P_m(F_d^j(F_f(x_i))).

    logits: (B, C), each image's from its own class's discriminator. y, d: (B,).
    A batch holds B of the N images, so its sum is scaled by N/B. Returns the loss and each image's weight.
    """
    weights = counts.sum() / len(y) / counts[d, y]
    return (weights * F.cross_entropy(logits, d, reduction="none")).sum(), weights


def marginal_loss(logits: Tensor, y: Tensor, d: Tensor, counts: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 9, 10, 11 and 14, negated: -sum_m 1/N^m sum_i beta^m(y_i) log P_m(F_p(F_f(x_i))).

    logits: (B, C) and betas: (C, L). Scaled by N/B, as above. Returns the loss and each image's weight.
    """
    weights = counts.sum() / len(y) * betas[d, y] / counts.sum(1)[d]
    return (weights * F.cross_entropy(logits, d, reduction="none")).sum(), weights


class Heads(nn.Module):
    """Several networks of one shape, with stacked weights. Each image goes through the one that `which` names."""

    def __init__(self, heads: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        networks._check_size(heads * sum(a * b for a, b in pairwise(widths)), "lower --head-width")
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for a, b in pairwise(widths):  # they start as nn.Linear does
            self.weights.append(torch.empty(heads, a, b).uniform_(-(a**-0.5), a**-0.5))
            self.biases.append(torch.empty(heads, 1, b).uniform_(-(a**-0.5), a**-0.5))

    def forward(self, x: Tensor, which: Tensor) -> Tensor:
        """x: (B, widths[0]) and which: (B,). Returns (B, widths[-1])."""
        x = x[:, None]
        for k, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias.index_select(0, which), x.relu() if k else x, weight.index_select(0, which))
        return x[:, 0]


def discriminator(features: int, width: int, outputs: int) -> nn.Sequential:
    """Section 5: three fully connected layers."""
    layers = nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    return nn.Sequential(*layers)


class Model(nn.Module):
    """Figure 1: the features F_f and classifier F_c, a domain network F_d^j for each class, and F_p for all."""

    def __init__(self, s: Settings, classes: int, domains: int) -> None:
        super().__init__()
        self.task = networks.build(s, classes)
        features, width = self.task.width, s.head_width
        self.conditional = Heads(classes, (features, width, width, domains)) if s.method in _CONDITIONAL else None
        self.marginal = discriminator(features, width, domains) if s.method in _MARGINAL else None

    def forward(self, x: Tensor, domain: Tensor | None = None) -> networks.Output:
        return self.task.forward(x)


def build(s: Settings, classes: int, domains: int) -> Model:
    return Model(s, classes, domains)


def _lambda(model: Model, counts: Tensor, s: Settings) -> float:
    """sum_j L_con has L C mean cross-entropies and L_norm has C, so lambda must shrink as they grow."""
    C, L = counts.shape
    size = L * C * (model.conditional is not None) + C * (model.marginal is not None)
    return s.strength / max(size, 1) if s.lam is None else s.lam


def objective(
    model: Model, x: Tensor, y: Tensor, d: Tensor, counts: Tensor, progress: Tensor, s: Settings
) -> tuple[Tensor, _Terms]:
    """Eq. 15: R = L_cla + lambda (sum_j L_con + L_norm), and what to log.

    The paper's L_con and L_norm are log-likelihoods, which the discriminators raise and the features lower (Eq. 16).
    Ours are their negatives, behind a reversal, so one step down this loss is the four updates of Eq. 17.
    """
    logits, features, *_ = model(x)
    loss = F.cross_entropy(logits, y, label_smoothing=s.label_smoothing)  # L_cla
    terms: _Terms = {"task": loss}
    features = reverse(features, ramp(progress) if s.ramp else torch.ones_like(progress))
    lam = _lambda(model, counts, s)
    if model.conditional is not None:
        guess = model.conditional(features, y)
        l_con, weights = conditional_loss(guess, y, d, counts)
        loss = loss + lam * l_con  # sum_j L_con
        by_class = weights[:, None] * (y[:, None] == torch.arange(counts.shape[1], device=y.device))
        terms |= _watch("conditional", l_con, guess.argmax(1) == d, by_class, (counts > 0).float())
    if model.marginal is not None:
        guess = model.marginal(features)
        betas = torch.ones_like(counts) if s.method == "deep-domain" else beta(counts)
        l_norm, weights = marginal_loss(guess, y, d, counts, betas)
        loss = loss + lam * l_norm  # L_norm
        mass = (betas * counts).sum(1, keepdim=True) / counts.sum(1, keepdim=True)
        terms |= _watch("marginal", l_norm, guess.argmax(1) == d, weights[:, None], mass)
    return loss, terms


def _watch(name: str, loss: Tensor, right: Tensor, weights: Tensor, mass: Tensor) -> _Terms:
    """For the log: a mean loss, and each discriminator's accuracy beside that of always naming the heaviest domain.

    right: (B,); weights: (B, heads), of each image; mass: (C, heads), of each domain.
    """
    accuracy, chance = (100 * (weights * right[:, None]).sum(0), weights.sum(0)), (100 * mass.amax(0), mass.sum(0))
    return {name: (loss, weights.sum()), f"{name}_accuracy": accuracy, f"{name}_chance": chance}


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    if s.method != "deep-all":
        run.need_domains()
    model = run.setup(build(s, run.classes, run.domains))
    optimiser = run.optimiser(model.parameters())
    losses = run.compile(objective)
    for x, y, d in run:
        loss, terms = losses(model, x, y, d, run.counts, run.progress, s)
        run.step(loss, optimiser, **terms)  # Eq. 17


if __name__ == "__main__":
    runner.main(__name__)
