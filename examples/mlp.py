"""Arjovsky et al.'s network for ColoredMNIST, as a backbone. docs/new-method.md has the dataset and the command."""

from torch import nn


def dense(inputs: int, outputs: int) -> nn.Sequential:
    """A backbone's stage returns a feature map, so the outputs become a map of one pixel."""
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs), nn.ReLU(), nn.Unflatten(1, (outputs, 1, 1)))


def stages() -> nn.Sequential:
    """For --image-size 14."""
    return nn.Sequential(dense(3 * 14 * 14, 390), dense(390, 390))
