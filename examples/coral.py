"""CORAL (Sun and Saenko, 2016) for domain generalization: the sources' features should share a mean and a covariance.

python examples/coral.py --dataset rotated-digits --target 90
"""

from dataclasses import dataclass
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from nanodg import networks, runner, settings

METHODS = ("coral",)
preset = settings.preset  # the recipe that every method shares


@dataclass(frozen=True)
class Settings(settings.Shared):
    strength: float = settings.option(1.0, "weight of the CORAL penalty")


def ranges(s: Settings) -> settings.Ranges:
    """What `sweep.py --search` draws from, as in DomainBed."""
    return settings.ranges(s) | {"strength": (0.1, 10)}


def build(s: Settings, classes: int, domains: int) -> networks.Network:
    return networks.build(s, classes)


def penalty(a: Tensor, b: Tensor) -> Tensor:
    """The mean squared gap of the means, plus that of the covariances, as in DomainBed. a, b: (images, width)."""
    return F.mse_loss(a.mean(0), b.mean(0)) + F.mse_loss(a.T.cov(), b.T.cov())


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    run.need_domains()
    model = run.setup(build(s, run.classes, run.domains), balanced=True)
    optimiser = run.optimiser(model.parameters())
    forward = run.compile(model)
    for x, y, d in run:
        out = forward(x)
        task = F.cross_entropy(out.logits.float(), y, label_smoothing=s.label_smoothing)
        features = run.whole(out.features.float())
        d = run.whole(d)
        pairs = combinations([features[d == m] for m in range(run.domains)], 2)
        coral = torch.stack([penalty(a, b) for a, b in pairs]).mean()
        run.step(task + s.strength * coral, optimiser, task=task, coral=coral)


if __name__ == "__main__":
    runner.main(__name__)
