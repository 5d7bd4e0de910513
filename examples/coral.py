"""CORAL (Sun and Saenko, 2016) for domain generalization: the sources' features should share a mean and a covariance.

python examples/coral.py --dataset rotated-digits --target 90
"""

from dataclasses import dataclass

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


def penalty(sources: list[Tensor]) -> Tensor:
    """The mean squared gap between two sources' means, plus that between their covariances, as in DomainBed.

    sources: each one's features, (images, width). The mean squared gap over all pairs is twice the variance.
    """
    means = torch.stack([features.mean(0) for features in sources])
    covariances = torch.stack([features.T.cov() for features in sources])
    return 2 * (means.var(0).mean() + covariances.var(0).mean())


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    run.need_domains()
    model = run.setup(build(s, run.classes, run.domains), balanced=True)
    optimiser = run.optimiser(model.parameters())
    forward = run.compile(model)
    for x, y, d in run:
        out = forward(x)
        logits = out.logits.float()
        task = F.cross_entropy(logits, y, run.class_weights, reduction="none", label_smoothing=s.label_smoothing).mean()
        features = run.whole(out.features.float())
        d = run.whole(d)
        coral = penalty([features[d == m] for m in range(run.domains)])
        run.step(task + s.strength * coral, optimiser, task=task, coral=coral)


if __name__ == "__main__":
    runner.main(__name__)
