"""--preset frozen: a pretrained trunk that is never trained, and the small heads that read its output.

The trunk turns an image into an image of one pixel, (B, channels, 1, 1). So to a method, a head is a backbone like any
other, and the features are images like any others.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nanodg.backbones import base


class TrunkShape(NamedTuple):
    backbone: str
    features: int  # the first channels of the trunk's output: the backbone's pooled features
    style: int  # the other channels: the mean and the standard deviation of its first stage


class Trunk(nn.Module):
    def __init__(self, network: base.Network, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network.eval().requires_grad_(False)
        self.network.will_only_be_pooled()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        first_stage, *later_stages = self.network.stages()
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
            first_map = first_stage(x)
            x = first_map
            for stage in later_stages:
                x = stage(x)
            features = self.network.pool(x)
        mean, std = base.style(first_map.float())
        return torch.cat([features.float()[:, :, None, None], mean, std], 1)


class Reader(nn.Module):
    """Takes some of the trunk's channels, and standardises them. One scale serves them all, which keeps distances."""

    def __init__(self, trunk: TrunkShape, start: int, count: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.channels = slice(start, start + count)
        self.centre = nn.Buffer(torch.zeros(count))
        self.scale = nn.Buffer(torch.ones(()))

    def fit(self, x: Tensor) -> None:
        """x: (N, channels, 1, 1), the trunk's output for training images."""
        values = x[:, self.channels, 0, 0]
        self.centre.copy_(values.mean(0))
        self.scale.copy_(values.var(0, correction=0).mean().sqrt().clamp(min=1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return (x[:, self.channels, 0, 0] - self.centre) / self.scale


class Head(base.Network):
    """One stage, and a last layer. The stage's output is a map of one pixel, so that FiLM can follow it."""

    def __init__(self, reader: Reader, layer: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.reader = reader
        self.layer = layer
        self.width = width
        self.shapes = [(width, 1, 1)]
        self.fc = base.last_layer(width, classes)

    def stages(self) -> Sequence[base.Stage]:
        return [self._stage]

    def _stage(self, x: Tensor) -> Tensor:
        return self.layer(self.reader(x))[:, :, None, None]

    def pool(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(features)


def task_head(trunk: TrunkShape, classes: int, width: int = 128) -> Head:
    """One hidden layer on the pooled features.

    It has no shortcut around that layer. With one, a discriminator always wins, and its gradient vanishes.
    """
    reader = Reader(trunk, 0, trunk.features)
    return Head(reader, nn.Sequential(nn.Linear(trunk.features, width), nn.ReLU()), width, classes)


def linear_head(trunk: TrunkShape, classes: int) -> Head:
    """Its features are the trunk's."""
    return Head(Reader(trunk, 0, trunk.features), nn.Identity(), trunk.features, classes)


def style_head(trunk: TrunkShape, domains: int, width: int = 64) -> Head:
    """A small M_domain. It reads the style, which tells the domain better than the class."""
    reader = Reader(trunk, trunk.features, trunk.style)
    return Head(reader, nn.Sequential(nn.Linear(trunk.style, width), nn.ReLU()), width, domains)


def readers(model: nn.Module) -> list[Reader]:
    """Empty unless the model reads a trunk's output."""
    return [part for part in model.modules() if isinstance(part, Reader)]


def backbone_names(model: nn.Module) -> list[str]:
    """The backbones that a model is built on, whether it holds them or reads their cached features."""
    held = [part.name for part in model.modules() if isinstance(part, base.Network) and part.name]
    return held + [Path(reader.trunk.backbone).name for reader in readers(model)]


class WithTrunk(nn.Module):
    """A method's model behind its trunk. It takes images, as the model of any other run does."""

    def __init__(self, trunk: Trunk, head: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = head
        self.needs = base.needs(head)

    def forward(self, x: Tensor, domain: Tensor | None = None, **given: Tensor) -> base.Output:
        return self.head(self.trunk(x), domain, **given)

    def own_z(self, x: Tensor) -> Tensor:
        return self.head.own_z(self.trunk(x))  # type: ignore[operator]
