"""The backbones. Each is a list of stages, so that a method can put its own layers between them.

Every network takes RGB images in [0, 1]. ResNet and AlexNet keep torchvision's names and shapes for their weights.
Any other pretrained backbone comes from timm_models.py.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanodg import Error, settings

NEXT_LARGER = {
    "resnet18": "resnet50",
    "resnet50": "resnet101",
    "resnet101": "resnet152",
    settings.DINOV2_SMALL: "vit_base_patch14_dinov2.lvd142m",
    settings.CLIP_BASE: "vit_large_patch14_clip_quickgelu_224.openai",
}
MAX_PARAMETERS = 2_000_000_000
Stage = Callable[[Tensor], Tensor]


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
    name = ""  # of the backbone, if --weights can fill this network
    last_layer_name = "fc"  # it is never pretrained

    def stages(self) -> Sequence[Stage]:
        raise NotImplementedError

    def pool(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def classify(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        """The units that --freeze counts, from first to last."""
        weighted = [layer for layer in self.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
        return [layer for layer in weighted if layer is not self.get_submodule(self.last_layer_name)]

    def freeze(self, share: float) -> None:
        """Leaves this share of the blocks untrained, and all that comes before them."""
        frozen_blocks = nn.ModuleList(self.blocks()[: round(share * len(self.blocks()))])
        remaining = set(frozen_blocks.parameters())
        for parameter in self.parameters():  # they are listed from the input to the output
            if not remaining:
                break
            parameter.requires_grad_(False)
            remaining.discard(parameter)

    def embed(self, x: Tensor) -> Tensor:
        for stage in self.stages():
            x = stage(x)
        return self.pool(x)

    def forward(self, x: Tensor, domain: Tensor | None = None) -> Output:
        features = self.embed(x)
        return Output(self.classify(features), features)

    @torch.no_grad()
    def _measure(self, size: int) -> None:
        """Sets `shapes` and `width` by passing one blank image through."""
        self.eval()
        self.shapes = []
        x = torch.zeros(1, 3, size, size)
        try:
            for stage in self.stages():
                x = stage(x)
                self.shapes.append(tuple(x.shape[1:]))
        except RuntimeError as error:
            raise Error(f"--image-size {size} is too small for this --backbone; raise it") from error
        self.width = self.pool(x).shape[1]
        self.train()


def build(s: settings.Shared, classes: int, deeper: bool = False) -> Network:
    """`s.backbone` with random weights. If `classes` is 0, it has no last layer.

    `deeper` gives the next larger model, or a digit net with one more convolution in each stage.
    """
    if s.backbone in settings.DIGIT_NETS:
        return _digit_net(s.backbone, s.image_size, classes, deeper)
    if deeper and s.backbone not in NEXT_LARGER:
        raise Error(f"nanoDG knows no deeper version of {s.backbone}; run unconditional with a larger --backbone")
    name = NEXT_LARGER[s.backbone] if deeper else s.backbone
    if s.backbone in settings.RESNETS:
        return ResNet(name, s.image_size, classes)
    if s.backbone in settings.ALEXNETS:
        return AlexNet(name == "alexnet-fc6", s.image_size, classes)
    return TimmNetwork(name, s.image_size, classes, pretrained=s.weights != "none")


def domain_net(s: settings.Shared, domains: int, small: bool) -> Network:
    """Monteiro et al.'s M_domain: at the size that they use for this backbone, or a small one."""
    if s.backbone == "digits-dense" and small:
        side = (s.image_size + 1) // 4
        return ConvNet([_conv(3, 8, 5, nn.MaxPool2d(2), stride=2), _dense(8 * side**2, 64)], s.image_size, domains)
    if s.backbone in settings.DIGIT_NETS:
        if small:
            return ConvNet([_conv(3, 8, 5, nn.MaxPool2d(2), stride=2)], s.image_size, domains)
        first_stage = _digit_stages(s.backbone)[0]
        return ConvNet([first_stage], s.image_size, domains)
    if not small:
        return build(s, domains)
    shrink = nn.AvgPool2d(max(s.image_size // 64, 1))
    stages = [
        [shrink, *_conv(3, 16, 3, nn.GroupNorm(4, 16), stride=2)],
        _conv(16, 32, 3, nn.GroupNorm(4, 32), stride=2),
        _conv(32, 64, 3, nn.GroupNorm(4, 64), stride=2),
    ]
    return ConvNet(stages, s.image_size, domains, nn.AdaptiveAvgPool2d(1))


class Classifier(nn.Linear):
    """Marks a method's own last layer, such as that of `wide`, so that it gets a last layer's learning rate."""


def _last_layer(width: int, classes: int) -> nn.Module:
    return nn.Linear(width, classes) if classes else nn.Identity()


def classifier_width(network: Network) -> int:
    """The width of the last layer's input, for a network that was built without one."""
    return network.classify(torch.zeros(1, network.width)).shape[1]


def check_size(parameters: int, remedy: str) -> None:
    if parameters > MAX_PARAMETERS:
        raise Error(f"the model would have {parameters:,} parameters, past {MAX_PARAMETERS:,}; {remedy}")


# Pretrained networks


class TimmNetwork(Network):
    """One of timm's models, and a new last layer. If it is pretrained, batch norm's statistics are frozen."""

    def __init__(self, name: str, size: int, classes: int, pretrained: bool) -> None:
        from nanodg import timm_models

        super().__init__()
        check_size(sum(p.numel() for p in timm_models.outline(name).parameters()), "give a smaller --backbone")
        self.name = name
        self.pretrained = pretrained
        self.body = timm_models.build(name, size)
        self._measure(size)
        self.fc = _last_layer(self.width, classes)
        if pretrained:  # a random classifier's first gradients would disturb the features
            for parameter in self.fc.parameters():
                nn.init.zeros_(parameter)

    def stages(self) -> Sequence[Stage]:
        return [partial(self.body.stage, k) for k in range(len(self.body.stages))]

    def blocks(self) -> list[nn.Module]:
        return [block for stage in self.body.stages for block in stage]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.pretrained:
            _freeze_statistics(self)
        return self

    def pool(self, x: Tensor) -> Tensor:
        return self.body.pool(x)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(features)


def _freeze_statistics(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()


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
        self._measure(size)
        self.fc = _last_layer(self.width, classes)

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
        _freeze_statistics(self)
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
        self._measure(size)
        self.classifier[6] = _last_layer(self.width, classes)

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


# Small networks that train from scratch


class ConvNet(Network):
    """`hidden` has the widths of the layers between the features and the last layer."""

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
        widths = (self.width, *hidden)
        self.top = nn.Sequential(nn.Dropout(dropout) if dropout else nn.Identity())
        for inputs, outputs in pairwise(widths):
            self.top.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)])
        self.fc = _last_layer(widths[-1], classes)

    def stages(self) -> Sequence[Stage]:
        return list(self.layers)

    def pool(self, x: Tensor) -> Tensor:
        return self.pooling(x).flatten(1)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(self.top(features))


def _conv(
    inputs: int, outputs: int, kernel: int, then: nn.Module | None = None, stride: int = 1, norm: bool = False
) -> list[nn.Module]:
    """A convolution, batch norm if `norm`, the layer `then` if there is one, and a ReLU."""
    layers: list[nn.Module] = [nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=not norm)]
    if norm:
        layers.append(nn.BatchNorm2d(outputs))
    if then is not None:
        layers.append(then)
    layers.append(nn.ReLU())
    return layers


def _dense(inputs: int, outputs: int) -> list[nn.Module]:
    """A fully connected layer as a stage. Its output is a map of one pixel, so that FiLM can follow it."""
    return [nn.Flatten(), nn.Linear(inputs, outputs), nn.ReLU(), nn.Unflatten(1, (outputs, 1, 1))]


def _digit_stages(name: str) -> list[list[nn.Module]]:
    if name == "digits-monteiro":  # from the authors' notebook, which has no pooling
        return [_conv(3, 10, 5), _conv(10, 20, 5)]
    if name in ("digits-small", "digits-dense"):
        return [_conv(3, 16, 5, nn.MaxPool2d(2)), _conv(16, 32, 5, nn.MaxPool2d(2))]
    if name == "digits-li":  # Srivastava et al. 2014, for SVHN
        return [
            _conv(3, 96, 5, nn.MaxPool2d(3, 2)),
            _conv(96, 128, 5, nn.MaxPool2d(3, 2)),
            _conv(128, 256, 5, nn.MaxPool2d(3, 2)),
        ]
    return [  # digits-pooled
        _conv(3, 16, 5, nn.MaxPool2d(2), norm=True),
        _conv(16, 32, 3, norm=True) + _conv(32, 32, 3, nn.MaxPool2d(2), norm=True),
        _conv(32, 64, 3, norm=True) + _conv(64, 64, 3, nn.MaxPool2d(3, 2, 1), norm=True),
        _conv(64, 128, 3, norm=True) + _conv(128, 128, 3, norm=True),
    ]


def _digit_net(name: str, size: int, classes: int, deeper: bool) -> Network:
    stages = _digit_stages(name)
    if deeper:
        for stage in stages:
            convolutions = [layer for layer in stage if isinstance(layer, nn.Conv2d)]
            channels = convolutions[-1].out_channels
            stage += _conv(channels, channels, 3, norm=name == "digits-pooled")
    if name == "digits-dense":
        stages.append(_dense(32 * (size // 4) ** 2, 128))
    if name == "digits-li":
        network = ConvNet(stages, size, classes, hidden=(2048, 2048), dropout=0.5)
    elif name == "digits-pooled":  # pooled globally, because an adversary harms features that keep the spatial layout
        network = ConvNet(stages, size, classes, pooling=nn.AdaptiveMaxPool2d(1), dropout=0.3)
    else:
        network = ConvNet(stages, size, classes)
    network.name = name
    if name == "digits-monteiro":
        init_truncated_normal(network)
    return network


def init_truncated_normal(model: nn.Module) -> None:
    """How Monteiro et al.'s notebook starts every layer: with Sonnet's defaults."""
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):
            nn.init.trunc_normal_(layer.weight, std=1.0, a=-2.0, b=2.0)
        if isinstance(layer, nn.Linear | nn.Conv2d):
            fan_in = layer.weight[0].numel()
            std = fan_in**-0.5
            nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
