"""What every backbone is: a list of stages, so that a method can put its own layers between them.

Every network takes RGB images in [0, 1].
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakSet

import torch
from torch import Tensor, nn

from nanodg import Error

Stage = Callable[[Tensor], Tensor]


class Output(NamedTuple):
    """What every method's model returns for B images."""

    logits: Tensor  # (B, classes)
    features: Tensor  # (B, width)
    z: Tensor | None = None  # (B, z_width), the conditioning variable
    domain_logits: Tensor | None = None  # (B, source domains)
    pairs: Sequence[tuple[Tensor, Tensor]] = ()  # the input and output of each FiLM layer


Needs = Literal["image", "domain", "context"]


def needs(model: nn.Module) -> Needs:
    """What a model must be given to predict. It says so in its attribute `needs`, and most models have none.

    "image": `model(x)` is enough.
    "domain": `model(x, d)` needs each image's source domain, so it cannot score any other.
    "context": `model(x, z=z)` needs the mean of `model.own_z(x)` over the images of x's domain.
    """
    return getattr(model, "needs", "image")


def style(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each channel of a feature map. x: (B, C, H, W). Both are (B, C, 1, 1)."""
    mean = x.mean((2, 3), keepdim=True)
    variance = (x - mean).square().mean((2, 3), keepdim=True)
    return mean, (variance + 1e-5).sqrt()


class Standardise(nn.Module):
    """Gives each column of x: (B, width) a mean of 0 and a variance of 1 over the training batches so far.

    Batch norm would do too, but it fails on a batch of one, and its running variance is wrong after a short run.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.batches = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(width))
        self.variance = nn.Buffer(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self._update(x.detach())
        floor = 0.01 * self.variance.mean() + 1e-12  # so that a column that hardly varies is not magnified
        return (x - self.mean) / (self.variance + floor).sqrt()

    def _update(self, x: Tensor) -> None:
        self.batches.add_(1)
        self.mean.lerp_(x.mean(0), 1 / self.batches)
        self.variance.lerp_((x - self.mean).square().mean(0), 1 / self.batches)


ALIVE: WeakSet[nn.Module] = WeakSet()


class Findable(nn.Module):
    """A module that is listed in ALIVE, as is each copy of it. So `run.optimiser` can tell whose parameters it gets."""

    def __setstate__(self, state: dict[str, Any]) -> None:  # copy.deepcopy calls this
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        ALIVE.add(self)


class Network(Findable):
    """images -> stages -> pool -> features -> classify -> logits."""

    shapes: list[tuple[int, ...]]  # (C, H, W) after each stage
    width: int  # of the features
    name = ""  # of the backbone, if --weights can fill this network
    pretrained = False  # then batch norm's statistics are frozen, and its scale and shift learn
    last_layer_name = "fc"  # it is never pretrained

    def stages(self) -> Sequence[Stage]:
        raise NotImplementedError

    def pool(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def classify(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def pretrained_part(self) -> tuple[nn.Module, Sequence[str]]:
        """The module that a file of weights describes, and the names of the last layers there, which are not loaded."""
        return self, [self.last_layer_name]

    def convert(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """A file's weights, with the names and shapes that this network has."""
        return weights

    def resample(self, weights: dict[str, Tensor], converted: dict[str, Tensor]) -> dict[str, Tensor]:
        """The converted weights, where those that had another size are resampled in this model's own way."""
        return converted

    def take_normalisation(self, mean: Tensor | None, std: Tensor | None) -> None:
        """Those that a file of weights has, if any."""

    def will_only_be_pooled(self) -> None:
        """Says that nothing but `pool` will read the last stage, which may then skip what `pool` ignores."""

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules():
            if self.pretrained and isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        return self

    def blocks(self) -> list[nn.Module]:
        """The units that --freeze counts, from first to last."""
        last = set(self.get_submodule(self.last_layer_name).modules())
        blocks: list[nn.ModuleList] = []
        for layer in self.modules():
            has_parameters = next(layer.parameters(recurse=False), None) is not None
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer not in last:
                blocks.append(nn.ModuleList([layer]))
            elif blocks and layer not in last and has_parameters:
                blocks[-1].append(layer)  # its normalisation; torch 2.11 crashes if a GroupNorm is the first to train
        return list(blocks)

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
    def measure(self, size: int) -> None:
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
        ALIVE.add(self)


class Classifier(nn.Linear, Findable):
    """Marks a method's own last layer, such as that of `wide`, so that it gets a last layer's learning rate."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        ALIVE.add(self)


def last_layer(width: int, classes: int) -> nn.Module:
    return nn.Linear(width, classes) if classes else nn.Identity()
