"""timm's models, cut into stages: vision transformers, ConvNeXts, EfficientNets and ResNets.

Any other is kept in one piece, which is enough for --preset frozen.

timm takes seconds to import, so this file is imported only when a run needs it.
"""

import difflib
import inspect
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm import models
from timm.layers.patch_embed import PatchEmbed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from nanodg import Error, console
from nanodg.backbones.base import Network, Stage, last_layer

FAMILIES = "a vision transformer, a ConvNeXt, an EfficientNet or a ResNet"
TRANSFORMER_OR_CONVNEXT = (models.VisionTransformer, models.Eva, models.ConvNeXt)


@cache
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
    """The model without any memory for its weights."""
    with torch.device("meta"):
        return timm.create_model(full_name(name))


def _body_for(name: str) -> type["Body"]:
    model = outline(name)
    if isinstance(model, models.ConvNeXt | models.EfficientNet | models.ResNet):
        return Convolutional
    is_transformer = isinstance(model, models.VisionTransformer | models.Eva)
    if is_transformer and isinstance(model.patch_embed, PatchEmbed) and hasattr(model.blocks[0], "attn"):
        return RotaryTransformer if isinstance(model, models.Eva) else Transformer
    return InOnePiece


def need_stages(name: str) -> None:
    if _body_for(name) is InOnePiece:
        raise Error(f"nanoDG cannot cut --backbone {name} into stages; give --preset frozen, or {FAMILIES}")


class TimmNetwork(Network):
    """One of timm's models, and a new last layer."""

    def __init__(self, name: str, size: int, classes: int, pretrained: bool) -> None:
        super().__init__()
        self.name = name
        self.pretrained = pretrained
        self.body: Any = _body_for(name)(name, size)
        self.measure(size)
        self.fc = last_layer(self.width, classes)
        if pretrained:  # a random classifier's first gradients would disturb the features
            for parameter in self.fc.parameters():
                nn.init.zeros_(parameter)

    def stages(self) -> Sequence[Stage]:
        return [partial(self.body.stage, k) for k in range(len(self.body.stages))]

    def pretrained_part(self) -> tuple[nn.Module, Sequence[str]]:
        classifier = self.body.model.pretrained_cfg.get("classifier") or "head"  # a distilled DeiT has two
        return self.body.model, [classifier] if isinstance(classifier, str) else classifier

    def convert(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """timm renames CLIP's weights, and resamples position embeddings for this image size."""
        its_filter = getattr(inspect.getmodule(self.body.model), "checkpoint_filter_fn", None)
        return its_filter(weights, self.body.model) if its_filter else weights

    def resample(self, weights: dict[str, Tensor], converted: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some models, such as FlexiViT, have their own way to resample. Only timm's loader knows which."""
        resized = [key for key in converted if key in weights and weights[key].shape != converted[key].shape]
        was_renamed = not converted.keys() <= weights.keys()  # then a shape may differ for another reason
        if not resized or was_renamed:
            return converted
        source = {"state_dict": converted | {key: weights[key] for key in resized}, "num_classes": 0}
        with torch.random.fork_rng(devices=[]):
            loaded = timm.create_model(self.name, pretrained=True, pretrained_cfg_overlay=source, **self.body.options)
        return converted | {key: loaded.state_dict()[key] for key in resized}

    def blocks(self) -> list[nn.Module]:
        return [block for stage in self.body.stages for block in stage]

    def will_only_be_pooled(self) -> None:
        self.body.only_pools = True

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

    def __init__(self, name: str, size: int, **options: Any) -> None:
        super().__init__()
        self.size = size
        self.only_pools = False  # see Network.will_only_be_pooled
        self.options = {"num_classes": 0, **options}
        model: Any = timm.create_model(name, **self.options)
        self.model = model
        self.mean = nn.Buffer(torch.tensor(model.pretrained_cfg["mean"]).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(model.pretrained_cfg["std"]).view(3, 1, 1))

    def normalise(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def resize(self, x: Tensor) -> Tensor:
        return x if x.shape[2:] == (self.size, self.size) else F.interpolate(x, self.size, mode="bilinear")


class InOnePiece(Body):
    """Its one stage only prepares the image, so the style that a small M_domain reads is that of the colours."""

    def __init__(self, name: str, size: int) -> None:
        record = outline(name).pretrained_cfg
        super().__init__(name, record["input_size"][1] if record.get("fixed_input_size") else size)
        self.stages: list[list[nn.Module]] = [[]]

    def stage(self, k: int, x: Tensor) -> Tensor:
        return self.normalise(self.resize(x))

    def pool(self, x: Tensor) -> Tensor:
        features = self.model(x)
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise Error("this model gives no row of features for an image; give another --backbone")
        return features


class Convolutional(Body):
    """The stages are the model's own."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__(name, size)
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
        size = patch_size * max(1, round(size / patch_size))
        super().__init__(name, size, img_size=size)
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
            tokens = self._through(block, tokens)
        return _to_column(tokens)

    def _embed_patches(self, x: Tensor) -> Tensor:
        patches = self.model.patch_embed(self.normalise(self.resize(x)))
        return self.model.norm_pre(self._with_positions(patches))

    def _with_positions(self, patches: Tensor) -> Tensor:
        return self.model._pos_embed(patches)  # it adds the class token too

    def _through(self, block: Any, tokens: Tensor) -> Tensor:
        is_plain_last_block = block is self.stages[-1][-1] and type(block) is Block
        if not (self.only_pools and is_plain_last_block and self.model.global_pool == "token"):
            return block(tokens)
        # Pooling reads the class token alone, so the other tokens can skip the last MLP.
        token = (tokens + block.ls1(block.attn(block.norm1(tokens))))[:, :1]
        return token + block.ls2(block.mlp(block.norm2(token)))

    def pool(self, x: Tensor) -> Tensor:
        tokens = self.model.norm(_to_tokens(x))
        return self.model.forward_head(tokens, pre_logits=True)

    def patch_grid(self, tokens: Tensor) -> Tensor:
        """From (B, tokens, C) to (B, C, rows, columns), without the class token."""
        patches = tokens[:, self.model.num_prefix_tokens :]
        return patches.transpose(1, 2).unflatten(2, self.model.patch_embed.grid_size)


class RotaryTransformer(Transformer):
    """Such as DINOv3 and EVA-02. Each block rotates the tokens by angles that depend on their positions alone."""

    def _with_positions(self, patches: Tensor) -> Tensor:
        tokens, _ = self.model._pos_embed(patches)
        return tokens

    def _through(self, block: Any, tokens: Tensor) -> Tensor:
        m = self.model
        if m.rope is None:
            return block(tokens)
        has_own_grid = not m.dynamic_img_size and hasattr(m.rope, "feat_shape")
        angles = m.rope.get_embed() if has_own_grid else m.rope.get_embed(shape=m.patch_embed.grid_size)
        if getattr(m, "rope_mixed", False):  # then each block has its own
            angles = angles[list(m.blocks).index(block)]
        return block(tokens, rope=angles)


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
