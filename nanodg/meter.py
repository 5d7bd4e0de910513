"""The terms that a method logs. They stay on the device until they are read, since reading one makes a GPU wait."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanodg import Error, distributed

Term = Tensor | tuple[Tensor, Tensor]  # a mean over the batch, or a weighted sum and its weight
Sums = dict[str, list[Any]]  # for each term, its sum and its weight since the last row of the log


class Meter:
    def __init__(self, share: float) -> None:
        self.share = share  # this process's share of each batch
        self._terms: list[tuple[str, Tensor]] = []
        self._losses: list[tuple[int, Tensor]] = []

    def add(self, name: str, term: Term) -> None:
        if not isinstance(term, tuple):
            term = (term, torch.ones_like(term))
        self._terms.append((name, torch.stack(term).detach().float()))

    def check_finite(self, loss: Tensor, step: int) -> None:
        """Makes the next `read` stop the run if this loss is not finite."""
        self._losses.append((step, loss.detach().float()))

    def read(self, sums: Sums) -> None:
        """Copies everything from the device, and adds the terms to `sums`."""
        losses = self._to_host([loss for _, loss in self._losses])
        for (step, _), loss in zip(self._losses, losses, strict=True):
            if not np.isfinite(loss).all():
                raise diverged(step)
        terms = self._to_host([term for _, term in self._terms])
        for (name, _), term in zip(self._terms, terms, strict=True):
            sums[name] = (term.reshape(2, -1) + sums.get(name, 0)).tolist()
        self._losses.clear()
        self._terms.clear()

    def _to_host(self, tensors: list[Tensor]) -> list[Any]:
        """The mean of each tensor over all processes, as a flat array. One transfer carries them all."""
        if not tensors:
            return []
        flat = torch.cat([tensor.flatten() for tensor in tensors]) * self.share
        flat = distributed.all_reduce(flat).cpu().double()
        return [part.numpy() for part in flat.split([tensor.numel() for tensor in tensors])]


def diverged(step: int) -> Error:
    return Error(f"the loss stopped being finite at step {step}; lower --lr, or give --clip")


def means(sums: Sums) -> dict[str, Any]:
    """Each term for a row of the log: a number, or a list with one for each head. None where it had no weight."""
    row = {}
    for name, (totals, weights) in sums.items():
        values = []
        for total, weight in zip(totals, weights, strict=True):
            mean = total / weight if weight else math.nan
            values.append(float(f"{mean:.5g}") if math.isfinite(mean) else None)
        row[name] = values if len(values) > 1 else values[0]
    return row


def discriminator_terms(name: str, loss: Tensor, correct: Tensor, weights: Tensor, mass: Tensor) -> dict[str, Term]:
    """The mean loss and the accuracy of discriminators whose images are weighted.

    correct: (B,), whether each image's domain was named. weights: (B, heads), each image's weight in each head.
    mass: (domains, heads), each domain's total weight. Chance is the accuracy of always naming the heaviest domain.
    """
    correct_weight = (weights * correct[:, None]).sum(0)
    return {
        name: (loss, weights.sum()),
        f"{name}_accuracy": (100 * correct_weight, weights.sum(0)),
        f"{name}_chance": (100 * mass.amax(0), mass.sum(0)),
    }
