"""ResNet and AlexNet. They keep torchvision's names and shapes for their weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg.backbones.base import Network, Stage, freeze_statistics, last_layer


class ImageNetModel(Network):
    """Takes over the layers of one of torchvision's models."""

    def __init__(self, name: str, **options: Any) -> None:
        from torchvision import models

        super().__init__()
        self.name = name
        for key, layer in models.get_model(name, **options).named_children():
            self.add_module(key, layer)
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)

    def normalise(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class ResNet(ImageNetModel):
    """Batch norm's statistics are frozen, and its scale and shift learn."""

    conv1: nn.Conv2d
    bn1: nn.BatchNorm2d
    relu: nn.ReLU
    maxpool: nn.MaxPool2d
    avgpool: nn.AdaptiveAvgPool2d

    def __init__(self, name: str, size: int, classes: int) -> None:
        super().__init__(name, zero_init_residual=True)  # so that random weights can train with frozen statistics
        self._layers = list(self.modules())[1:]  # listed once, since each stage checks them for hooks
        self.measure(size)
        self.fc = last_layer(self.width, classes)

    def stages(self) -> Sequence[Stage]:
        return [partial(self._stage, number) for number in (1, 2, 3, 4)]

    def blocks(self) -> list[nn.Module]:
        return [block for number in (1, 2, 3, 4) for block in getattr(self, f"layer{number}")]

    def _stage(self, number: int, x: Tensor) -> Tensor:
        layer = getattr(self, f"layer{number}")
        # Folding batch norm pays on a CPU. On a GPU its many small operations cost more than they save.
        # And a hook fires only if its layer is called. In both cases, take torchvision's path.
        if not x.is_cpu or self._has_hooks():
            if number == 1:
                x = self.bn1(self.conv1(self.normalise(x)))
                x = self.maxpool(self.relu(x))
            return layer(x)
        if number == 1:
            x = _conv_bn(self.normalise(x), self.conv1, self.bn1)
            x = F.max_pool2d(x, 3, 2, 1).relu()  # pooling first gives the same result, with a quarter of the ReLUs
        for block in layer:
            x = _residual_block(x, block)
        return x

    def _has_hooks(self) -> bool:
        for layer in self._layers:
            if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
                return True
        return False

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        freeze_statistics(self)
        return self

    def pool(self, x: Tensor) -> Tensor:
        return self.avgpool(x).flatten(1)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(features)


def _residual_block(x: Tensor, block: Any) -> Tensor:
    """torchvision's BasicBlock or Bottleneck, with `_conv_bn` for each convolution and its batch norm."""
    h = _conv_bn(x, block.conv1, block.bn1)
    h = _conv_bn(h.relu_(), block.conv2, block.bn2)
    if hasattr(block, "conv3"):
        h = _conv_bn(h.relu_(), block.conv3, block.bn3)
    if block.downsample is not None:
        x = _conv_bn(x, *block.downsample)
    return h.add_(x).relu_()


def _conv_bn(x: Tensor, conv: Any, bn: Any) -> Tensor:
    """A frozen batch norm is affine, so it folds into the convolution and saves a pass over the feature map."""
    scale = bn.weight * (bn.running_var + bn.eps).rsqrt()
    weight = conv.weight * scale.view(-1, 1, 1, 1)
    bias = bn.bias - bn.running_mean * scale
    return F.conv2d(x, weight, bias, conv.stride, conv.padding)


class AlexNet(ImageNetModel):
    """The features are FC6 or FC7, after the ReLU."""

    features: nn.Sequential
    classifier: nn.Sequential
    last_layer_name = "classifier.6"

    def __init__(self, fc6: bool, size: int, classes: int) -> None:
        super().__init__("alexnet")
        self.cut = 3 if fc6 else 6  # the layers of `classifier` that come before the features
        self.measure(size)
        self.classifier[6] = last_layer(self.width, classes)

    def stages(self) -> Sequence[Stage]:
        return [self._first_stage, self.features[3:6], self.features[6:]]

    def _first_stage(self, x: Tensor) -> Tensor:
        return self.features[:3](self.normalise(x))

    def pool(self, x: Tensor) -> Tensor:
        x = average_pool(x, 6).flatten(1)
        return self.classifier[: self.cut](x)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier[self.cut :](features)


def average_pool(x: Tensor, side: int) -> Tensor:
    """Adaptive average pooling of square maps, as two matrix products. On MPS, torch's own needs sizes that divide."""
    size = x.shape[3]
    if size == side:
        return x
    inputs = torch.arange(size, device=x.device)[:, None]
    outputs = torch.arange(side, device=x.device)
    overlaps = ((inputs + 1) * side > outputs * size) & (inputs * side < (outputs + 1) * size)
    means = overlaps.to(x.dtype) / overlaps.sum(0)  # (size, side)
    return means.T @ x @ means
