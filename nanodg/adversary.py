"""Keeps a discriminator ahead of the features that work against it.

With one step on each batch, a discriminator lags behind. The features then evade it, and it falls to chance while a
fresh probe can still read the domain. So it gets its own optimiser, normalised features, and steps of its own on
recent batches.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import runner
from nanodg.training import distributed, meter

HELP = "steps of the discriminators' own Adam on recent, normalised features; 0 is the update of the method's paper"
RECENT_BATCHES = 4
ADAM = {"lr": 3e-3, "betas": (0.5, 0.99), "weight_decay": 0.0, "scheduled": False}
Parts = dict[str, tuple[Tensor, Tensor, Tensor]]  # each discriminator's loss, its logits and each image's weight


def normalise(features: Tensor) -> Tensor:
    """Otherwise the features could raise the discriminator's loss just by growing.

    With eps = 1, small features are never magnified. Early on, that would let the adversary drown out the task.
    """
    return F.layer_norm(features.float(), features.shape[1:], eps=1.0)


class Memory(nn.Module):
    """The features, classes and domains of the last few batches."""

    def __init__(self, batch_size: int, width: int) -> None:
        super().__init__()
        self.features = nn.Buffer(torch.zeros(RECENT_BATCHES, batch_size, width))
        self.y = nn.Buffer(torch.zeros(RECENT_BATCHES, batch_size, dtype=torch.int64))
        self.d = nn.Buffer(torch.zeros(RECENT_BATCHES, batch_size, dtype=torch.int64))

    def add(self, step: int, features: Tensor, y: Tensor, d: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Puts this step's batch in place of the oldest. Returns all the batches, concatenated."""
        slot = step % RECENT_BATCHES
        self.features[slot] = features
        self.y[slot] = y
        self.d[slot] = d
        filled = min(step + 1, RECENT_BATCHES)
        return self.features[:filled].flatten(0, 1), self.y[:filled].flatten(), self.d[:filled].flatten()


class Adversary:
    """Trains `discriminator` on `loss(features, y, d)`. If --discriminator-steps is 0, it only holds the optimiser."""

    def __init__(self, run: runner.Run[Any], discriminator: nn.Module, width: int, loss: Callable[..., Tensor]) -> None:
        self.run = run
        self.loss = loss
        self.steps: int = run.settings.discriminator_steps
        if self.steps == 0:
            self.optimiser = run.optimiser(discriminator.parameters())
        else:
            self.optimiser = run.optimiser([{"params": discriminator.parameters(), **ADAM}])
            self.memory = run.keep(Memory(run.settings.batch_size, width))

    def catch_up(self, features: Tensor, y: Tensor, d: Tensor) -> Tensor:
        """Takes its steps on recent batches. Returns this batch's features as the discriminator reads them."""
        if self.steps == 0:
            return features
        run = self.run
        features = normalise(features)
        recent = self.memory.add(run.done, run.whole(features.detach()), run.whole(y), run.whole(d))
        for _ in range(self.steps):
            with distributed.already_gathered():
                loss = self.loss(*recent)
            run.step(loss, self.optimiser, on_recent_batches=loss)
        return features


@torch.no_grad()
def to_log(parts: Parts, y: Tensor, d: Tensor, counts: Tensor, betas: Tensor) -> dict[str, meter.Term]:
    """For curves.png: the loss and the accuracy of CIDDG's discriminators under their own weights, beside chance."""
    log: dict[str, meter.Term] = {}
    if "conditional" in parts:
        loss, logits, weights = parts["conditional"]
        log["conditional"] = (loss, weights.sum())
        by_class = weights[:, None] * (y[:, None] == torch.arange(counts.shape[1], device=y.device))
        log |= meter.discriminator_terms("conditional", logits, d, by_class, (counts > 0).float())
    if "marginal" in parts:
        loss, logits, weights = parts["marginal"]
        log["marginal"] = (loss, weights.sum())
        mass = (betas * counts).sum(1, keepdim=True) / counts.sum(1, keepdim=True)
        log |= meter.discriminator_terms("marginal", logits, d, weights[:, None], mass)
    return log
