"""Runs a model over a split. A model that uses context first reads all of each domain's images."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanodg import networks
from nanodg.training import batches


def outputs(
    model: nn.Module, split: batches.Split, rows: batches.Index, device: torch.device
) -> Iterator[tuple[batches.Batch, networks.Output]]:
    """Runs the model on these images of the split, a batch at a time."""
    means = contexts(model, split, device) if getattr(model, "uses_context", False) else None
    for batch in batches.for_scoring(split, rows, device):
        if means is None:
            yield batch, model(batch.x, batch.d)
        else:
            z = torch.stack([means[m] for m in batch.d.tolist()])
            yield batch, model(batch.x, z=z.to(device))


def contexts(model: Any, split: batches.Split, device: torch.device) -> dict[int, Tensor]:
    """For a model that uses context: each domain's mean z over all of its images in the split."""
    means = {}
    for m in np.unique(split.d).tolist():
        images = batches.for_scoring(split, np.flatnonzero(split.d == m), device)
        means[m] = mean_z(model, (batch.x for batch in images))
    return means


def mean_z(model: Any, images: Iterable[Tensor]) -> Tensor:
    """It adds in double precision, so the order of the images does not matter."""
    total = torch.zeros((), dtype=torch.float64)
    count = 0
    for x in images:
        total = total + model.own_z(x).cpu().double().sum(0)
        count += len(x)
    return (total / max(count, 1)).float()
