"""ResNet and AlexNet. They keep torchvision's names and shapes for their weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg.backbones.base import Network, Stage, last_layer


class ImageNetModel(Network):
    """Takes over the layers of one of torchvision's models."""

    def __getattr__(self, name: str) -> Any:  # type checkers cannot know those layers
        return super().__getattr__(name)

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
    """Each of its four layers is a stage."""

    def __init__(self, name: str, size: int, classes: int, pretrained: bool) -> None:
        super().__init__(name, zero_init_residual=True)  # as timm's ResNets start
        self.pretrained = pretrained
        self.measure(size)
        self.fc = last_layer(self.width, classes)

    def stages(self) -> Sequence[Stage]:
        return [self._first_stage, self.layer2, self.layer3, self.layer4]

    def _first_stage(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(self.normalise(x)))
        return self.layer1(self.relu(self.maxpool(x)))  # pooling first is the same, with a quarter of the ReLUs

    def blocks(self) -> list[nn.Module]:
        return [*self.layer1, *self.layer2, *self.layer3, *self.layer4]

    def pool(self, x: Tensor) -> Tensor:
        return self.avgpool(x).flatten(1)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(features)


class AlexNet(ImageNetModel):
    """The features are FC6 or FC7, after the ReLU."""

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
        pooled = F.adaptive_avg_pool2d(x.cpu() if x.is_mps else x, 6)  # MPS can pool only sizes that divide
        return self.classifier[: self.cut](pooled.to(x.device).flatten(1))

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier[self.cut :](features)
