"""timm's models, cut into stages: vision transformers, ConvNeXts, EfficientNets and ResNets.

timm takes seconds to import, so this file is imported only when a run needs it.
"""

import difflib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm import models
from timm.layers.patch_embed import PatchEmbed
from torch import Tensor, nn

from nanodg import Error, console
from nanodg.backbones.base import Network, Stage, last_layer

FAMILIES = "a plain vision transformer, a ConvNeXt, an EfficientNet or a ResNet"
TRANSFORMER_OR_CONVNEXT = (models.VisionTransformer, models.ConvNeXt)


def full_name(name: str) -> str:
    """<architecture>.<weights>. An architecture alone gets timm's default weights, if it has any."""
    name = models.get_deprecated_models().get(name) or name
    known = [*timm.list_models(), *timm.list_pretrained()]
    if name not in known:
        close = difflib.get_close_matches(name, known)
        remedy = f"did you mean {console.join(close)}?" if close else "timm.list_pretrained() gives the names"
        raise Error(f"unknown --backbone or --weights {name!r}; {remedy}")
    record = models.get_pretrained_cfg(name)
    return f"{record.architecture}.{record.tag}" if record and record.tag else name


def with_its_activation(name: str) -> str:
    """Some CLIP weights were trained with QuickGELU, and timm lists them under a model with GELU too."""
    record = models.get_pretrained_cfg(name)
    if record is None or "_quickgelu_" in name or "natively QuickGELU" not in " ".join(record.notes or ()):
        return name
    twin = name.replace("_clip_", "_clip_quickgelu_")
    if twin not in timm.list_pretrained():
        raise Error(f"{name} was trained with QuickGELU, and timm has no such model for it; give another --backbone")
    return twin


def normalisations(architecture: str) -> dict[Any, list[str]]:
    """The tags of an architecture's weights, by the mean and spread that they need."""
    tags = defaultdict(list)
    for name in timm.list_pretrained(f"{architecture}.*"):
        record: Any = models.get_pretrained_cfg(name)
        tags[tuple(record.mean), tuple(record.std)].append(record.tag)
    return tags


def hub_file(name: str) -> tuple[str, str]:
    """The repository and the file that have a model's weights on the Hugging Face hub."""
    record = models.get_pretrained_cfg(full_name(name))
    if record is None or not record.hf_hub_id:
        raise Error("timm has none on the hub")
    # OpenAI's CLIP repositories have no model.safetensors.
    usual = "open_clip_model.safetensors" if record.tag == "openai" else "model.safetensors"
    return record.hf_hub_id, record.hf_hub_filename or usual


@cache
def outline(name: str) -> Any:
    """The model without any memory for its weights. It stops unless the model can be cut into stages."""
    with torch.device("meta"):
        model: Any = timm.create_model(full_name(name))
    is_convolutional = isinstance(model, models.ConvNeXt | models.EfficientNet | models.ResNet)
    if not is_convolutional and not _is_plain_transformer(model):
        raise Error(f"nanoDG cannot cut --backbone {name} into stages; give {FAMILIES}")
    return model


def _is_plain_transformer(model: Any) -> bool:
    is_transformer = isinstance(model, models.VisionTransformer)
    return is_transformer and isinstance(model.patch_embed, PatchEmbed) and hasattr(model.blocks[0], "attn")


class TimmNetwork(Network):
    """One of timm's models, and a new last layer."""

    def __init__(self, name: str, size: int, classes: int, pretrained: bool) -> None:
        super().__init__()
        self.name = name
        self.pretrained = pretrained
        self.body = Transformer(name, size) if _is_plain_transformer(outline(name)) else Convolutional(name)
        self.measure(size)
        self.fc = last_layer(self.width, classes)
        if pretrained:  # a random classifier's first gradients would disturb the features
            for parameter in self.fc.parameters():
                nn.init.zeros_(parameter)

    def stages(self) -> Sequence[Stage]:
        return [partial(self.body.stage, k) for k in range(len(self.body.stages))]

    def pretrained_part(self) -> tuple[nn.Module, Sequence[str]]:
        classifier = self.body.model.pretrained_cfg["classifier"]  # a distilled DeiT has two
        return self.body.model, [classifier] if isinstance(classifier, str) else classifier

    def convert(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """timm renames CLIP's weights, and resamples position embeddings for this image size."""
        if isinstance(self.body.model, models.VisionTransformer):
            return models.vision_transformer.checkpoint_filter_fn(weights, self.body.model)
        if isinstance(self.body.model, models.ConvNeXt):
            return models.convnext.checkpoint_filter_fn(weights, self.body.model)
        return weights

    def blocks(self) -> list[nn.Module]:
        return [block for stage in self.body.stages for block in stage]

    def take_normalisation(self, mean: Tensor | None, std: Tensor | None) -> None:
        if mean is not None and std is not None:
            self.body.mean.copy_(mean.view(3, 1, 1))
            self.body.std.copy_(std.view(3, 1, 1))
        elif len(normalisations(self.name)) > 1:  # never for a name with a tag
            tags = console.join((tag for tags in normalisations(self.name).values() for tag in tags), 40)
            problem = f"the weights of {self.name} differ in how they normalise images, and the file does not say"
            raise Error(f"{problem}. Give --backbone {self.name}.TAG, with the tag that it started from: {tags}")

    def pool(self, x: Tensor) -> Tensor:
        return self.body.pool(x)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(features)


class Body(nn.Module):
    """One of timm's models without its classifier. Its normalisation is saved with the weights."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__()
        model: Any = timm.create_model(name, num_classes=0, **options)
        self.model = model
        self.mean = nn.Buffer(torch.tensor(model.pretrained_cfg["mean"]).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(model.pretrained_cfg["std"]).view(3, 1, 1))

    def normalise(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Convolutional(Body):
    """The stages are the model's own."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        m = self.model
        self.stem: list[nn.Module]
        self.stages: list[list[nn.Module]]  # the blocks of each
        self.last_layers: list[nn.Module]
        if hasattr(m, "stem"):  # ConvNeXt
            self.stem = [m.stem]
            self.stages = [[stage.downsample, *stage.blocks] for stage in m.stages]
            self.last_layers = [m.norm_pre]
        elif hasattr(m, "conv_stem"):  # EfficientNet
            self.stem = [m.conv_stem, m.bn1]
            self.stages = [list(stage) for stage in m.blocks]
            self.last_layers = [m.conv_head, m.bn2]
        else:
            self.stem = [m.conv1, m.bn1, m.act1, m.maxpool]
            self.stages = [list(stage) for stage in (m.layer1, m.layer2, m.layer3, m.layer4)]
            self.last_layers = []

    def stage(self, k: int, x: Tensor) -> Tensor:
        if k == 0:
            x = self.normalise(x)
            for layer in self.stem:
                x = layer(x)
        for block in self.stages[k]:
            x = block(x)
        return x

    def pool(self, x: Tensor) -> Tensor:
        for layer in self.last_layers:
            x = layer(x)
        return self.model.forward_head(x, pre_logits=True)


class Transformer(Body):
    """A stage is a quarter of the blocks. Images are first resized to a whole number of patches.

    Between stages, the tokens are a feature map of one column, (B, C, tokens, 1). So FiLM acts on each channel of every
    token, the class token too.
    """

    def __init__(self, name: str, size: int) -> None:
        patch_size = outline(name).patch_embed.patch_size[0]
        self.size = patch_size * max(1, round(size / patch_size))
        super().__init__(name, img_size=self.size)
        blocks = list(self.model.blocks)
        depth = len(blocks)
        self.stages: list[list[Any]] = [blocks[k * depth // 4 : (k + 1) * depth // 4] for k in range(4)]
        for layer in self.model.blocks.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = TokenLinear

    def stage(self, k: int, x: Tensor) -> Tensor:
        tokens = self._embed_patches(x) if k == 0 else _to_tokens(x)
        # On a CPU, fused attention has a slow backward pass. There it is needed only to save memory on many tokens.
        is_fused = not (x.is_cpu and self.training and tokens.shape[1] < 300)
        for block in self.stages[k]:
            block.attn.fused_attn = is_fused
            tokens = block(tokens)
        return _to_column(tokens)

    def _embed_patches(self, x: Tensor) -> Tensor:
        if x.shape[2:] != (self.size, self.size):
            x = F.interpolate(x, self.size, mode="bilinear")
        patches = self.model.patch_embed(self.normalise(x))
        tokens = self.model._pos_embed(patches)  # it adds the class token too
        return self.model.norm_pre(tokens)

    def pool(self, x: Tensor) -> Tensor:
        tokens = self.model.norm(_to_tokens(x))
        return self.model.forward_head(tokens, pre_logits=True)

    def patch_grid(self, tokens: Tensor) -> Tensor:
        """From (B, tokens, C) to (B, C, rows, columns), without the class token."""
        patches = tokens[:, self.model.num_prefix_tokens :]
        return patches.transpose(1, 2).unflatten(2, self.model.patch_embed.grid_size)


def _to_column(tokens: Tensor) -> Tensor:
    """From (B, tokens, C) to (B, C, tokens, 1), without a copy."""
    return tokens.unsqueeze(2).permute(0, 3, 1, 2)


def _to_tokens(column: Tensor) -> Tensor:
    return column.squeeze(3).transpose(1, 2)


class TokenLinear(nn.Linear):
    """A linear layer on each token is a 1x1 convolution. On AMD's CPUs, torch runs that twice as fast in float32."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.ndim != 3:
            return super().forward(x)
        return _to_tokens(F.conv2d(_to_column(x), self.weight[:, :, None, None], self.bias))
