"""Classifiers as a list of stages, so that a method can step in between them.

Every network takes RGB images in [0, 1]. ResNet and AlexNet keep torchvision's names and shapes for their weights.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import _console, settings

_DEEPER = {"resnet18": "resnet50", "resnet50": "resnet101", "resnet101": "resnet152"}
_MAX_PARAMETERS = 2_000_000_000


class Output(NamedTuple):
    """What every method's model returns for B images."""

    logits: Tensor  # (B, classes)
    features: Tensor  # (B, width)
    z: Tensor | None = None  # (B, z_width), the conditioning variable
    domain_logits: Tensor | None = None  # (B, source domains)
    pairs: Sequence[tuple[Tensor, Tensor]] = ()  # the input and output of each FiLM layer


class Network(nn.Module):
    """images -> stages -> pool -> features -> classify -> logits."""

    shapes: list[tuple[int, ...]]  # (C, H, W) after each stage
    width: int  # of the features
    _name = ""  # the backbone whose pretrained weights fit, if it is one
    _last = "fc"  # the layer that is never pretrained

    def stages(self) -> Sequence[Callable[[Tensor], Tensor]]:
        raise NotImplementedError

    def pool(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def classify(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def embed(self, x: Tensor) -> Tensor:
        for stage in self.stages():
            x = stage(x)
        return self.pool(x)

    def forward(self, x: Tensor, domain: Tensor | None = None) -> Output:
        features = self.embed(x)
        return Output(self.classify(features), features)

    @torch.no_grad()
    def _measure(self, size: int) -> None:
        """Finds the shapes by passing one blank image through."""
        x, self.shapes = torch.zeros(1, 3, size, size), []
        self.eval()
        try:
            for stage in self.stages():
                x = stage(x)
                self.shapes.append(tuple(x.shape[1:]))
        except RuntimeError as error:
            raise _console.Error(f"--image-size {size} is too small for this --backbone; raise it") from error
        self.width = self.pool(x).shape[1]
        self.train()


class _Classifier(nn.Linear):
    """Takes the place of a backbone's last layer, and so learns at the rate that this would."""


def _last_layer(width: int, classes: int) -> nn.Module:
    return nn.Linear(width, classes) if classes else nn.Identity()


class _ImageNet(Network):
    """Takes over the layers of one of torchvision's models."""

    def __init__(self, name: str, **options: Any) -> None:
        from torchvision import models

        super().__init__()
        self._name = name
        for key, layer in models.get_model(name, **options).named_children():
            self.add_module(key, layer)
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)


def _conv_bn(x: Tensor, conv: Any, bn: Any) -> Tensor:
    """A convolution and a batch norm with frozen statistics, whose scale and shift still learn.

    That norm is affine, so it folds into the convolution and costs no pass over the feature map.
    """
    scale = bn.weight * (bn.running_var + bn.eps).rsqrt()
    weight, bias = conv.weight * scale.view(-1, 1, 1, 1), bn.bias - bn.running_mean * scale
    return F.conv2d(x, weight, bias, conv.stride, conv.padding)


class _ResNet(_ImageNet):
    def __init__(self, name: str, size: int, classes: int) -> None:
        super().__init__(name, zero_init_residual=True)  # so that random weights train with frozen statistics
        self._measure(size)
        self.fc = _last_layer(self.width, classes)

    def stages(self) -> Sequence[Callable[[Tensor], Tensor]]:
        return [partial(self._stage, k) for k in (1, 2, 3, 4)]

    def _stage(self, k: int, x: Tensor) -> Tensor:
        if k == 1:  # pooling before the ReLU gives the same result for a quarter of the work
            x = F.max_pool2d(_conv_bn((x - self.mean) / self.std, self.conv1, self.bn1), 3, 2, 1).relu()
        for block in getattr(self, f"layer{k}"):
            h = _conv_bn(_conv_bn(x, block.conv1, block.bn1).relu_(), block.conv2, block.bn2)
            if hasattr(block, "conv3"):
                h = _conv_bn(h.relu_(), block.conv3, block.bn3)
            x = h.add_(x if block.downsample is None else _conv_bn(x, *block.downsample)).relu_()
        return x

    def pool(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, 1).flatten(1)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(features)


class _AlexNet(_ImageNet):
    """The features are FC6 or FC7, after the ReLU."""

    features: nn.Sequential
    classifier: nn.Sequential
    _last = "classifier.6"

    def __init__(self, fc6: bool, size: int, classes: int) -> None:
        super().__init__("alexnet")
        self.cut = 3 if fc6 else 6
        self._measure(size)
        self.classifier[6] = _last_layer(self.width, classes)

    def stages(self) -> Sequence[Callable[[Tensor], Tensor]]:
        return [lambda x: self.features[:3]((x - self.mean) / self.std), self.features[3:6], self.features[6:]]

    def pool(self, x: Tensor) -> Tensor:
        return self.classifier[: self.cut](F.adaptive_avg_pool2d(x, 6).flatten(1))

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier[self.cut :](features)


class _Plain(Network):
    """A small network that trains from scratch. `hidden` are the widths between the features and the last layer."""

    def __init__(
        self,
        stages: list[list[nn.Module]],
        size: int,
        classes: int,
        pooling: nn.Module | None = None,
        hidden: Sequence[int] = (),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(*stage) for stage in stages)
        self.pooling = pooling or nn.Identity()
        self._measure(size)
        widths, self.top = (self.width, *hidden), nn.Sequential(nn.Dropout(dropout) if dropout else nn.Identity())
        for a, b in pairwise(widths):
            self.top.extend([nn.Linear(a, b), nn.ReLU(), nn.Dropout(dropout)])
        self.fc = _last_layer(widths[-1], classes)

    def stages(self) -> Sequence[Callable[[Tensor], Tensor]]:
        return list(self.layers)

    def pool(self, x: Tensor) -> Tensor:
        return self.pooling(x).flatten(1)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(self.top(features))


def _conv(a: int, b: int, kernel: int, *then: nn.Module, stride: int = 1, norm: bool = False) -> list[nn.Module]:
    conv = nn.Conv2d(a, b, kernel, stride, kernel // 2, bias=not norm)
    return [conv, *([nn.BatchNorm2d(b)] if norm else []), *then, nn.ReLU()]


def _digit_stages(name: str) -> tuple[list[list[nn.Module]], dict[str, Any]]:
    pool, normed = nn.MaxPool2d, partial(_conv, norm=True)
    if name == "digits-monteiro":  # the authors' notebook: no pooling at all
        return [_conv(3, 10, 5), _conv(10, 20, 5)], {}
    if name == "digits-small":
        return [_conv(3, 16, 5, pool(2)), _conv(16, 32, 5, pool(2))], {}
    if name == "digits-li":  # Srivastava et al. 2014, for SVHN
        stages = [_conv(a, b, 5, pool(3, 2)) for a, b in pairwise((3, 96, 128, 256))]
        return stages, dict(hidden=(2048, 2048), dropout=0.5)
    # Globally pooled, because an adversary harms features that keep the spatial layout.
    stages = [normed(3, 16, 5, pool(2)), normed(16, 32, 3) + normed(32, 32, 3, pool(2))]
    stages += [normed(32, 64, 3) + normed(64, 64, 3, pool(3, 2, 1)), normed(64, 128, 3) + normed(128, 128, 3)]
    return stages, dict(pooling=nn.AdaptiveMaxPool2d(1), dropout=0.3)


def build(s: settings.Shared, classes: int, deeper: bool = False) -> Network:
    """`s.backbone` with random weights, and a last layer unless `classes` is 0.

    `deeper` gives the next ResNet, or a digit net with one more convolution in each stage.
    """
    if s.backbone.startswith("resnet"):
        return _ResNet(_DEEPER[s.backbone] if deeper else s.backbone, s.image_size, classes)
    if s.backbone.startswith("alexnet"):
        if deeper:
            raise _console.Error("AlexNet has no deeper version; give another --backbone")
        return _AlexNet(s.backbone.endswith("fc6"), s.image_size, classes)
    stages, options = _digit_stages(s.backbone)
    for stage in stages if deeper else []:
        last = [layer for layer in stage if isinstance(layer, nn.Conv2d)][-1]
        stage += _conv(last.out_channels, last.out_channels, 3, norm=last.bias is None)
    network = _Plain(stages, s.image_size, classes, **options)
    network._name = s.backbone
    if s.backbone == "digits-monteiro":
        _truncated_normal(network)
    return network


def _domain_net(s: settings.Shared, domains: int, small: bool) -> Network:
    """M_domain: at the size that Monteiro et al. use for this backbone, or a small one."""
    if s.backbone.startswith("digits"):
        stage = _conv(3, 8, 5, nn.MaxPool2d(2), stride=2) if small else _digit_stages(s.backbone)[0][0]
        return _Plain([stage], s.image_size, domains)
    if not small:
        return build(s, domains)
    stages = [_conv(a, b, 3, nn.GroupNorm(4, b), stride=2) for a, b in pairwise((3, 16, 32, 64))]
    stages[0].insert(0, nn.AvgPool2d(max(s.image_size // 64, 1)))
    return _Plain(stages, s.image_size, domains, nn.AdaptiveAvgPool2d(1))


def _top_width(network: Network) -> int:
    """The width of the last layer's input, for a network that was built without one."""
    return network.classify(torch.zeros(1, network.width)).shape[1]


def _truncated_normal(model: nn.Module) -> None:
    """How Monteiro et al.'s notebook starts every layer: Sonnet's defaults."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding):
            std = 1.0 if isinstance(layer, nn.Embedding) else layer.weight[0].numel() ** -0.5
            nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.zeros_(layer.bias)


def _check_size(parameters: int, remedy: str) -> None:
    if parameters > _MAX_PARAMETERS:
        raise _console.Error(f"the model would have {parameters:,} parameters, past {_MAX_PARAMETERS:,}; {remedy}")
