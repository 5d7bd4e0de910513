"""Small networks that train from scratch: those for digits, the small M_domain, and a user's own."""

from collections.abc import Sequence
from itertools import pairwise, starmap

from torch import Tensor, nn

from nanodg.backbones import choosing
from nanodg.backbones.base import Network, Stage, last_layer


class ConvNet(Network):
    """`hidden` has the widths of the layers between the features and the last layer."""

    def __init__(
        self,
        stages: nn.Sequential | list[list[nn.Module]],
        size: int,
        classes: int,
        pooling: nn.Module | None = None,
        hidden: Sequence[int] = (),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.layers = stages if isinstance(stages, nn.Sequential) else nn.Sequential(*starmap(nn.Sequential, stages))
        self.pooling = pooling or nn.Identity()
        self.measure(size)
        widths = (self.width, *hidden)
        self.top = nn.Sequential(nn.Dropout(dropout) if dropout else nn.Identity())
        for inputs, outputs in pairwise(widths):
            self.top.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)])
        self.fc = last_layer(widths[-1], classes)

    def stages(self) -> Sequence[Stage]:
        return list(self.layers)

    def pool(self, x: Tensor) -> Tensor:
        return self.pooling(x).flatten(1)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(self.top(features))


class FromFile(ConvNet):
    """A user's stages. A file of weights describes those alone."""

    def pretrained_part(self) -> tuple[nn.Module, Sequence[str]]:
        return self.layers, ["fc"]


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
    if name == "digits-li-narrow":  # a quarter of its channels, so that a run takes minutes
        return [
            _conv(3, 24, 5, nn.MaxPool2d(3, 2)),
            _conv(24, 32, 5, nn.MaxPool2d(3, 2)),
            _conv(32, 64, 5, nn.MaxPool2d(3, 2)),
        ]
    return [  # digits-pooled
        _conv(3, 16, 5, nn.MaxPool2d(2), norm=True),
        _conv(16, 32, 3, norm=True) + _conv(32, 32, 3, nn.MaxPool2d(2), norm=True),
        _conv(32, 64, 3, norm=True) + _conv(64, 64, 3, nn.MaxPool2d(3, 2, 1), norm=True),
        _conv(64, 128, 3, norm=True) + _conv(128, 128, 3, norm=True),
    ]


def build(name: str, size: int, classes: int, deeper: bool) -> Network:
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
    elif name == "digits-li-narrow":
        network = ConvNet(stages, size, classes, hidden=(256, 256), dropout=0.5)
    elif name == "digits-pooled":  # pooled globally, because an adversary harms features that keep the spatial layout
        network = ConvNet(stages, size, classes, pooling=nn.AdaptiveMaxPool2d(1), dropout=0.3)
    else:
        network = ConvNet(stages, size, classes)
    network.name = name
    if name == "digits-monteiro":
        init_truncated_normal(network)
    return network


def domain_net(backbone: str, size: int, domains: int, small: bool) -> Network:
    """M_domain beside a digit net, or the small one beside any other backbone."""
    if backbone == "digits-dense" and small:
        side = (size + 1) // 4
        return ConvNet([_conv(3, 8, 5, nn.MaxPool2d(2), stride=2), _dense(8 * side**2, 64)], size, domains)
    if backbone in choosing.DIGIT_NETS:
        if small:
            return ConvNet([_conv(3, 8, 5, nn.MaxPool2d(2), stride=2)], size, domains)
        first_stage = _digit_stages(backbone)[0]
        return ConvNet([first_stage], size, domains)
    shrink = nn.AvgPool2d(max(size // 64, 1))
    stages = [
        [shrink, *_conv(3, 16, 3, nn.GroupNorm(4, 16), stride=2)],
        _conv(16, 32, 3, nn.GroupNorm(4, 32), stride=2),
        _conv(32, 64, 3, nn.GroupNorm(4, 64), stride=2),
    ]
    return ConvNet(stages, size, domains, nn.AdaptiveAvgPool2d(1))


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
