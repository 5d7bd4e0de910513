"""Conditional invariant deep domain generalization: Li, Tian, Gong, Liu, Liu, Zhang and Tao, ECCV 2018.

CIDDG removes the domain from the features, separately for each class. Discriminators learn to predict the domain
from the features T(X), and the feature extractor learns to make them fail, so that P(T(X)|Y) becomes the same in
every source domain. The tutorial in docs/ explains why.

    python ciddg.py --dataset rotated-mnist --target 90

That default run is made for two CPU cores, and departs from the paper. `--preset paper` has the paper's networks.
- On rotated digits, the features come from a far smaller, globally pooled network. On images they come from
  DINOv2's small vision transformer, which was pretrained on web images, where the paper has AlexNet.
- The discriminators are 64 or 128 wide, not 1,024.
- The paper's update is Eq. 17, one step for all: `train_together`. The default is `train_in_turns`. There the
  discriminators read normalised features, and take two steps of their own Adam on recent batches before each step
  of the network. Their steps are not scaled by lambda.
- The optimiser is Adam, and the reversed gradient rises from 0 to 1 over training.

The paper's symbols: C source domains, indexed by m; L classes, indexed by j; N_j^m training images of class j
in domain m, N^m in domain m, and N in all. B is the size of a batch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import adversary, networks, runner, settings
from nanodg.training import meter

# The paper's method, then its ablations: DeepA, DeepD, DeepC and DeepN.
METHODS = ("ciddg", "deep-all", "deep-domain", "deep-conditional", "deep-normalized")
WITH_CONDITIONAL_LOSS = ("ciddg", "deep-conditional")  # Eq. 13
WITH_MARGINAL_LOSS = ("ciddg", "deep-normalized", "deep-domain")  # Eq. 14; deep-domain has beta = 1


def beta(counts: Tensor) -> Tensor:
    """Eq. 12: beta^m(j) = N^m / (L N_j^m). It weights a domain's images so that all classes count equally.

    counts: (C, L), the N_j^m. Returns (C, L), with 0 for a class that a domain lacks.
    """
    L = counts.shape[1]
    domain_sizes = counts.sum(1, keepdim=True)
    return torch.where(counts > 0, domain_sizes / (L * counts), 0)


def conditional_loss(logits: Tensor, y: Tensor, d: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 7, 8 and 13, summed over classes and negated: -sum_j sum_m 1/N_j^m sum_i log P_m(F_d^j(F_f(x_i))).

    logits: (B, C), each image's from the discriminator of its own class. y, d: (B,), the classes and the domains.
    Returns the loss, and each image's weight in it.
    """
    scale = counts.sum() / len(y)  # N / B, because the sums run over N images and a batch has B
    weights = scale / counts[d, y]
    losses = F.cross_entropy(logits, d, reduction="none")
    return (weights * losses).sum(), weights


def marginal_loss(logits: Tensor, y: Tensor, d: Tensor, counts: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 9, 10, 11 and 14, negated: -sum_m 1/N^m sum_i beta^m(y_i) log P_m(F_p(F_f(x_i))).

    logits: (B, C) and betas: (C, L). Returns the loss, and each image's weight in it.
    """
    scale = counts.sum() / len(y)  # N / B, because the sums run over N images and a batch has B
    domain_sizes = counts.sum(1)
    weights = scale * betas[d, y] / domain_sizes[d]
    losses = F.cross_entropy(logits, d, reduction="none")
    return (weights * losses).sum(), weights


def total_loss(l_cla: Tensor, l_con: Tensor, l_norm: Tensor, lam: float) -> Tensor:
    """Eq. 15 with the domain terms negated: L_cla + lambda (l_con + l_norm). All are scalars.

    The paper's L_con and L_norm are log-likelihoods, so with the cross-entropies l_con and l_norm, Eq. 15 reads
    L_cla - lambda (l_con + l_norm). The features minimise that, and the discriminators maximise it (Eq. 16).
    Here the sign is a plus, so that gradient descent trains the discriminators. The gradient reversal layer gives the
    features their minus sign back, so they learn to increase both domain losses. One such step is Eq. 17.
    """
    return l_cla + lam * (l_con + l_norm)


class GradientReversal(torch.autograd.Function):
    """Section 4.3: the identity going forwards. Going back, it multiplies the gradient by -factor."""

    @staticmethod
    def forward(ctx: torch.autograd.Function, x: Tensor, factor: Tensor) -> Tensor:
        ctx.save_for_backward(factor)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: torch.autograd.Function, gradient: Tensor) -> tuple[Tensor, None]:
        factor = ctx.saved_tensors[0]
        return -factor * gradient, None


def reverse(x: Tensor, factor: Tensor | float = 1.0) -> Tensor:
    """The gradient reversal layer. The layers after it learn to decrease a loss, and those before it to increase it."""
    return GradientReversal.apply(x, torch.as_tensor(factor))


def ramp(progress: Tensor | float) -> Tensor:
    """Ganin et al.'s schedule: 2 / (1 + exp(-10 p)) - 1 = tanh(5 p), where p runs from 0 to 1 over training.

    Early in training the discriminator is poor, so its gradient is scaled down.
    """
    return torch.tanh(5 * torch.as_tensor(progress))


def discriminator(features: int, width: int, outputs: int) -> nn.Sequential:
    """Section 5: three fully connected layers."""
    return nn.Sequential(
        nn.Linear(features, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )


class Heads(nn.Module):
    """The discriminators F_d^j of Figure 1: one fully connected network for each class, with stacked weights.

    heads: how many there are. widths: of the input, of each hidden layer, and of the output.
    """

    def __init__(self, heads: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for k in range(len(widths) - 1):
            bound = widths[k] ** -0.5  # as nn.Linear starts
            self.weights.append(torch.empty(heads, widths[k], widths[k + 1]).uniform_(-bound, bound))
            self.biases.append(torch.empty(heads, 1, widths[k + 1]).uniform_(-bound, bound))

    def forward(self, x: Tensor, which: Tensor) -> Tensor:
        """Sends image i through network which[i]. x: (B, widths[0]) and which: (B,). Returns (B, widths[-1])."""
        # Every network processes all images. Copying the weights for each image would take far more memory.
        h = x.expand(len(self.weights[0]), -1, -1)  # (heads, B, width)
        for k in range(len(self.weights)):
            if k > 0:
                h = h.relu()
            h = torch.baddbmm(self.biases[k], h, self.weights[k])  # bias + h @ weight, for all of them at once
        images = torch.arange(len(x), device=x.device)
        return h[which, images]


class Model(nn.Module):
    """The networks of Figure 1. An ablation lacks one kind of discriminator, or both."""

    def __init__(self, s: Settings, classes: int, domains: int) -> None:
        super().__init__()
        self.task = networks.build(s, classes)  # the features F_f, and the classifier F_c
        self.conditional = _conditional_discriminators(s, self.task.width, classes, domains)  # F_d^j for each class j
        self.marginal = _marginal_discriminator(s, self.task.width, classes, domains)  # F_p

    def forward(self, x: Tensor, domain: Tensor | None = None) -> networks.Output:
        """The top of Figure 1, which is all that prediction needs. The rest needs the labels, and follows below."""
        features = self.task.embed(x)  # T(x) = F_f(x)
        logits = self.task.classify(features)  # F_c(T(x))
        return networks.Output(logits, features)


def adversarial_loss(
    model: Model,
    l_cla: Tensor,
    features: Tensor,
    y: Tensor,
    d: Tensor,
    counts: Tensor,
    betas: Tensor,
    lam: float,
    factor: Tensor | float,
) -> tuple[Tensor, adversary.Parts]:
    """The bottom of Figure 1, and Eq. 15. Returns the total, and each discriminator's part for the log.

    l_cla: the classifier's cross-entropy. features: (B, width), T(x). factor: the scale of the reversed gradient.
    """
    features = reverse(features, factor)
    l_con = l_norm = torch.zeros_like(l_cla)
    parts = {}
    if model.conditional is not None:  # each image goes to the discriminator of its own class
        logits = model.conditional(features, y)
        l_con, weights = conditional_loss(logits, y, d, counts)
        parts["conditional"] = (l_con, logits, weights)
    if model.marginal is not None:  # all images go to this discriminator, weighted by beta
        logits = model.marginal(features)
        l_norm, weights = marginal_loss(logits, y, d, counts, betas)
        parts["marginal"] = (l_norm, logits, weights)
    return total_loss(l_cla, l_con, l_norm, lam), parts


def batch_loss(
    model: Model, out: networks.Output, y: Tensor, d: Tensor, counts: Tensor, progress: Tensor, s: Settings
) -> tuple[Tensor, dict[str, meter.Term]]:
    """Eq. 15 under the run's settings, for out = model(x). Returns the total, and the terms for the log."""
    l_cla = F.cross_entropy(out.logits, y, label_smoothing=s.label_smoothing)
    betas = betas_for(s, counts)
    factor = ramp(progress) if s.ramp else 1.0
    loss, parts = adversarial_loss(model, l_cla, out.features, y, d, counts, betas, lambda_for(s, counts), factor)
    return loss, {"task": l_cla.detach(), **adversary.to_log(parts, y, d, counts, betas)}


def objective(
    model: Model, x: Tensor, y: Tensor, d: Tensor, counts: Tensor, progress: Tensor, s: Settings
) -> tuple[Tensor, dict[str, meter.Term]]:
    """All of Figure 1, from the images x."""
    return batch_loss(model, model(x), y, d, counts, progress, s)


def train_together(run: runner.Run[Settings], model: Model) -> None:
    """The paper's update, Eq. 17: one step for the features, the classifier and the discriminators at once."""
    optimiser = run.optimiser(model.parameters())
    forward = run.compile(objective)  # in the run's precision
    for x, y, d in run:  # batches of images, classes and domains
        loss, log = forward(model, x, y, d, run.counts, run.progress, run.settings)
        run.step(loss, optimiser, **log)  # backward, optimiser.step and zero_grad


def train_in_turns(run: runner.Run[Settings], model: Model) -> None:
    """Our update, which every preset but `paper` uses: the discriminators and the network take turns.

    With Eq. 17's single step, the features change faster than the discriminators can follow, and so fool them while
    still carrying the domain. Here the discriminators first take steps of their own on recent, normalised features.
    """
    s = run.settings
    counts = run.counts

    def discriminators_loss(features: Tensor, y: Tensor, d: Tensor) -> Tensor:
        loss = features.new_zeros(())
        if model.conditional is not None:
            loss = loss + conditional_loss(model.conditional(features, y), y, d, counts)[0]
        if model.marginal is not None:
            loss = loss + marginal_loss(model.marginal(features), y, d, counts, betas_for(s, counts))[0]
        return loss / _number_of_terms(s, counts)

    optimiser = run.optimiser(model.task.parameters())
    both = nn.ModuleList(part for part in (model.conditional, model.marginal) if part is not None)
    discriminators = adversary.Adversary(run, both, model.task.width, discriminators_loss)
    forward = run.compile(model)
    for x, y, d in run:
        out = forward(x)
        # The discriminators' turn: a few steps on discriminators_loss. They read the features through a layer norm.
        normalised = discriminators.catch_up(out.features, y, d)
        out = networks.Output(out.logits.float(), normalised)
        loss, log = batch_loss(model, out, y, d, counts, run.progress, s)
        run.step(loss, optimiser, **log)  # the network's turn


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    if s.method != "deep-all":
        run.need_domains()
    model = run.setup(build(s, run.classes, run.domains))
    if s.discriminator_steps > 0 and s.method != "deep-all":
        train_in_turns(run, model)
    else:
        train_together(run, model)


# The parts of the model


def build(s: Settings, classes: int, domains: int) -> Model:
    return Model(s, classes, domains)


def _conditional_discriminators(s: Settings, features: int, classes: int, domains: int) -> Heads | None:
    if s.method not in WITH_CONDITIONAL_LOSS:
        return None
    width = _discriminator_width(s, classes)
    networks.check_size(classes * width * (features + width + domains), "lower --head-width")
    return Heads(classes, (features, width, width, domains))


def _marginal_discriminator(s: Settings, features: int, classes: int, domains: int) -> nn.Sequential | None:
    if s.method not in WITH_MARGINAL_LOSS:
        return None
    return discriminator(features, _discriminator_width(s, classes), domains)


def _discriminator_width(s: Settings, classes: int) -> int:
    """Each class has a discriminator. At the paper's width, DomainNet's 345 would have 1.8 billion weights."""
    if not s.narrow_heads:
        return s.head_width
    fair_share = 11 * 1024 // classes  # so up to 11 classes keep the paper's width
    return min(s.head_width, max(fair_share, 32))


# Settings


@dataclass(frozen=True)
class Settings(settings.Shared):
    lam: float | None = settings.option(None, "lambda of Eq. 15 (default: from --strength)")
    strength: float = settings.option(1.0, "total weight of the domain losses: lambda times their number of terms")
    ramp: bool = settings.option(True, "raise the reversed gradient from 0 to 1 over training, as DANN does")
    head_width: int = settings.option(128, "width of a discriminator's hidden layers", low=1, cancels=("narrow_heads",))
    narrow_heads: bool = settings.option(False, "make the discriminators narrower if there are many classes")
    discriminator_steps: int = settings.option(0, adversary.HELP, high=100)


def lambda_for(s: Settings, counts: Tensor) -> float:
    return s.strength / _number_of_terms(s, counts) if s.lam is None else s.lam


def betas_for(s: Settings, counts: Tensor) -> Tensor:
    return torch.ones_like(counts) if s.method == "deep-domain" else beta(counts)


def _number_of_terms(s: Settings, counts: Tensor) -> int:
    """sum_j L_con adds up L C mean cross-entropies, and L_norm adds up C. So lambda must shrink as L and C grow."""
    C, L = counts.shape
    terms = 0
    if s.method in WITH_CONDITIONAL_LOSS:
        terms += L * C
    if s.method in WITH_MARGINAL_LOSS:
        terms += C
    return max(terms, 1)


# `quick`, `frozen` and `best` add these to the tables in nanodg/recipes.py, except for deep-all.
ON_DIGITS = dict(strength=0.5, discriminator_steps=2, head_width=64)
ON_IMAGES = dict(strength=0.5, discriminator_steps=2, head_width=128)
ON_FEATURES = dict(strength=1.5, discriminator_steps=1, head_width=64)  # under `frozen` they dominate the cost

# `paper`. The paper gives the networks and the splits. Lambda, the learning rate and the length are our choice.
PAPER = dict(optimiser="sgd", batch_size=64, l2=5e-4, head_width=1024, ramp=False, strength=0.1, validation=0.0)
# We tuned the values for Table 1 in the narrow network, with 90 degrees excluded and 60 held out.
TABLE_1 = PAPER | dict(backbone="digits-li", lr=0.02, steps=8000, warmup=0.05, schedule="cosine")
TABLE_1 |= dict(strength=0.3, ramp=True)
TABLE_3 = PAPER | dict(backbone="alexnet", image_size=227, augment=("crop", "flip"), lr=1e-3, epochs=30.0, test=0.0)
TABLE_2 = TABLE_3 | dict(backbone="alexnet-fc6", validation=0.3)


def preset(s: settings.Shared) -> dict[str, Any]:
    recipe: dict[str, Any]
    if s.preset != "paper" and s.method == "deep-all":
        return settings.preset(s)
    if s.preset == "frozen":
        recipe = settings.preset(s) | ON_FEATURES
    elif s.preset != "paper":
        recipe = settings.preset(s) | (ON_IMAGES if s.family == "images" else ON_DIGITS)
    elif s.family == "images":
        recipe = TABLE_2 if s.dataset == "vlcs" else TABLE_3
    elif s.family == "transformed":  # one of its domains is a flip
        recipe = TABLE_3 | {"augment": ()}
    else:
        recipe = TABLE_1
        if s.backbone == "digits-li-narrow":
            recipe = recipe | {"head_width": 128}
    return recipe | {"narrow_heads": True}


def ranges(s: Settings) -> settings.Ranges:
    """What `sweep.py --search` draws from. The range of the strength is DomainBed's for its adversaries."""
    return settings.ranges(s) | {"strength": (0.01, 100)}


def unread(s: Settings) -> list[str]:
    """The settings that a sweep need not vary."""
    if s.method == "deep-all":
        return ["lam", "strength", "ramp", "head_width", "narrow_heads", "discriminator_steps"]
    return [] if s.lam is None else ["strength"]


if __name__ == "__main__":
    runner.main(__name__)
