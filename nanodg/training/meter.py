"""The terms that a method logs. They stay on the device until they are read, since reading one makes a GPU wait."""

import math
from typing import Any

import torch
from torch import Tensor

from nanodg import Error
from nanodg.training import checkpoint, distributed

Term = Tensor | float | tuple[Tensor, Tensor]  # a mean over the batch, or a weighted sum and its weight
Sums = dict[str, list[Any]]  # for each term, its sum and its weight since the last row of the log
DIVERGED = 1000  # times the first step's loss


class Meter:
    def __init__(self, share: float, device: torch.device) -> None:
        self.device = device
        self.share = share  # this process's share of each batch
        self._terms: list[tuple[str, Tensor]] = []
        self._losses: list[tuple[int, Tensor]] = []

    def add(self, name: str, term: Term) -> None:
        if not isinstance(term, Tensor | tuple):
            term = torch.full((), term, device=self.device)
        if not isinstance(term, tuple):
            term = (term, torch.ones_like(term))
        self._terms.append((name, torch.stack(term).detach().float()))

    def watch(self, step: int, total_loss: Tensor, task_loss: Tensor) -> None:
        """Makes the next `read` stop the run if the total is not finite, or if the task loss has exploded."""
        self._losses.append((step, torch.stack([total_loss.float().mean(), task_loss.float().mean()]).detach()))

    def read(self, record: checkpoint.History) -> None:
        """Copies everything from the device, checks the losses, and adds the terms to the record's sums."""
        losses = self._to_host([pair for _, pair in self._losses])
        if losses and self._losses[0][0] == 1 and not math.isfinite(losses[0][0]):
            raise Error("the loss is not finite before any update; check the method's loss, and the --weights")
        for (step, _), (total_loss, task_loss) in zip(self._losses, losses, strict=True):
            if not math.isfinite(total_loss):
                raise diverged(step, total_loss)
            if step == 1:
                record.first_loss = max(record.first_loss, abs(float(task_loss)))
            check_loss(task_loss, step, record)
        terms = self._to_host([term for _, term in self._terms])
        for (name, _), term in zip(self._terms, terms, strict=True):
            record.sums[name] = (term.reshape(2, -1) + record.sums.get(name, 0)).tolist()
        self._losses.clear()
        self._terms.clear()

    def _to_host(self, tensors: list[Tensor]) -> list[Any]:
        """The mean of each tensor over all processes, as a flat array. One transfer carries them all."""
        if not tensors:
            return []
        flat = torch.cat([tensor.flatten() for tensor in tensors]) * self.share
        flat = distributed.all_reduce(flat).cpu().double()
        return [part.numpy() for part in flat.split([tensor.numel() for tensor in tensors])]


def check_loss(loss: float, step: int, record: checkpoint.History) -> None:
    if not math.isfinite(loss) or abs(loss) > DIVERGED * record.first_loss:
        raise diverged(step, loss)


def diverged(step: int, loss: float) -> Error:
    what = f"reached {loss:.2g}" if math.isfinite(loss) else "stopped being finite"
    return Error(f"training has diverged: the loss {what} at step {step}; lower --lr")


def means(sums: Sums) -> dict[str, Any]:
    """Each term for a row of the log: a number, or one for each discriminator. None where it had no weight."""
    row = {}
    for name, (totals, weights) in sums.items():
        ratios = [total / weight if weight else math.nan for total, weight in zip(totals, weights, strict=True)]
        values = [float(f"{mean:.5g}") if math.isfinite(mean) else None for mean in ratios]
        row[name] = values if len(values) > 1 else values[0]
    return row


def discriminator_terms(name: str, logits: Tensor, d: Tensor, weights: Tensor, mass: Tensor) -> dict[str, Term]:
    """The accuracy of discriminators whose images are weighted, and chance: always naming the heaviest domain.

    weights: (B, K), each image's weight in each of K. mass: (domains, K), each domain's total weight.
    """
    correct = logits.argmax(1) == d
    return {
        f"{name}_accuracy": (100 * (weights * correct[:, None]).sum(0), weights.sum(0)),
        f"{name}_chance": (100 * mass.amax(0), mass.sum(0)),
    }
