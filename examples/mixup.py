"""Mixup (Zhang, Cisse, Dauphin and Lopez-Paz, ICLR 2018): train on blends of two images, and of their labels.

Each image's partner is drawn from the whole batch, so it is mostly from another domain.

python examples/mixup.py --dataset rotated-digits --target 90
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanodg import networks, runner, settings

METHODS = ("mixup",)
preset = settings.preset  # the recipe that every method shares


@dataclass(frozen=True)
class Settings(settings.Shared):
    alpha: float = settings.option(0.2, "the blend's share is drawn from Beta(alpha, alpha)", low=1e-3)


def ranges(s: Settings) -> settings.Ranges:
    """What `sweep.py --search` draws from, as in DomainBed."""
    return settings.ranges(s) | {"alpha": (0.1, 10)}


def build(s: Settings, classes: int, domains: int) -> networks.Network:
    return networks.build(s, classes)


def blend(x: Tensor, other: Tensor, lam: float) -> Tensor:
    """x~ = lambda x_i + (1 - lambda) x_j"""
    return lam * x + (1 - lam) * other


def blended_loss(logits: Tensor, y: Tensor, other_y: Tensor, lam: float, smoothing: float = 0.0) -> Tensor:
    """The cross-entropy with y~ = lambda y_i + (1 - lambda) y_j. logits: (B, classes), and the labels are (B,)."""
    own_loss = F.cross_entropy(logits, y, label_smoothing=smoothing)
    other_loss = F.cross_entropy(logits, other_y, label_smoothing=smoothing)
    return blend(own_loss, other_loss, lam)


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    model = run.setup(build(s, run.classes, run.domains))
    optimiser = run.optimiser(model.parameters())
    forward = run.compile(model)
    for x, y, _ in run:
        # Every process draws the same numbers at a step, so these are drawn for the whole batch.
        lam = torch.distributions.Beta(s.alpha, s.alpha).sample().item()
        partners = run.own(torch.randperm(s.batch_size))
        logits = forward(blend(x, run.whole(x)[partners], lam)).logits.float()
        run.step(blended_loss(logits, y, run.whole(y)[partners], lam, s.label_smoothing), optimiser)


if __name__ == "__main__":
    runner.main(__name__)
