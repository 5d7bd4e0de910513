"""From --backbone and --weights to one backbone's full name. It imports timm only for the names that need it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

DIGIT_NETS = ("digits-small", "digits-dense", "digits-pooled", "digits-monteiro", "digits-li", "digits-li-narrow")
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
RESNET_TAGS = ("a1_in1k", "tv_in1k")
ALEXNETS = ("alexnet", "alexnet-fc6")
OWN_BACKBONES = (*RESNETS, *ALEXNETS, *DIGIT_NETS)  # any other is timm's
DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
CLIP_BASE = "vit_base_patch32_clip_quickgelu_224.openai"
NEXT_LARGER = {
    "resnet18": "resnet50",
    "resnet34": "resnet50",
    "resnet50": "resnet101",
    "resnet101": "resnet152",
    DINOV2_SMALL: "vit_base_patch14_dinov2.lvd142m",
    CLIP_BASE: "vit_large_patch14_clip_quickgelu_224.openai",
}


def from_flags(backbone: str | None, weights: str | None, preset: str) -> dict[str, str]:
    """The values that these two flags stand for. timm's full name of a model is <architecture>.<weights>.

    --backbone          --weights               backbone                     weights
    resnet50            -                       resnet50                     -
    resnet50.tv_in1k    -                       resnet50                     timm/resnet50.tv_in1k
    convnext_tiny       -                       convnext_tiny.in12k_ft_in1k  -
    -                   timm/convnext_tiny      convnext_tiny.in12k_ft_in1k  timm/convnext_tiny.in12k_ft_in1k
    -                   mine.pth                -                            mine.pth
    """
    if backbone:
        backbone = backbone.removeprefix("timm/")
    config = run_config(weights) if weights and not backbone else None
    if config and not config["backbone"].endswith(".py"):  # a user's file runs only if the user names it
        backbone = config["backbone"]
    if weights and is_timms(weights):
        typed = weights.removeprefix("timm/")
        weights = default_weights(typed, preset)
        if backbone in (None, typed, _architecture(typed)):
            backbone = weights.removeprefix("timm/")
    if backbone and backbone not in OWN_BACKBONES and not backbone.endswith(".py"):
        backbone, weights = _from_timm(backbone, weights, preset)
    values = {"backbone": backbone, "weights": weights}
    return {name: value for name, value in values.items() if value}


def run_config(weights: str) -> dict[str, Any] | None:
    """If these weights are a run's model, that run's classes and backbone."""
    path = Path(weights).expanduser()
    with suppress(OSError, ValueError, KeyError, TypeError):  # other libraries write a config.json too
        if path.name == "model.safetensors":
            config = json.loads(path.with_name("config.json").read_bytes())
            return {"classes": list(config["classes"]), "backbone": str(config["settings"]["backbone"])}
    return None


def _architecture(name: str) -> str:
    return name.partition(".")[0]


def _from_timm(name: str, weights: str | None, preset: str) -> tuple[str, str | None]:
    full_name = _full_name(name)
    architecture = _architecture(full_name)
    if architecture in RESNETS and ".ra4_" not in full_name:  # those weights lack ImageNet's normalisation
        return architecture, weights or f"timm/{full_name}"
    from nanodg.backbones import timm_models

    if preset != "frozen":
        timm_models.need_stages(full_name)
    has_own_file = weights not in (None, "none")
    if has_own_file and name == architecture and len(timm_models.normalisations(name)) > 1:
        return name, weights  # the file may say how to normalise
    return full_name, weights


def is_timms(weights: str) -> bool:
    return weights.startswith("timm/") and not Path(weights).exists()


def _full_name(name: str) -> str:
    if name in (DINOV2_SMALL, CLIP_BASE) or name in [f"{resnet}.{tag}" for resnet in RESNETS for tag in RESNET_TAGS]:
        return name
    from nanodg.backbones import timm_models

    return timm_models.with_its_activation(timm_models.full_name(name))


def default_weights(backbone: str, preset: str) -> str:
    if backbone in DIGIT_NETS or backbone.endswith(".py"):
        return "none"
    if backbone in ALEXNETS:
        return "torchvision"
    if backbone in RESNETS:  # tv_in1k are torchvision's weights, which the papers used
        return f"timm/{backbone}.tv_in1k" if preset == "paper" else f"timm/{backbone}.a1_in1k"
    return f"timm/{_full_name(backbone)}"


def is_transformer_or_convnext(backbone: str) -> bool:
    if backbone in (*OWN_BACKBONES, DINOV2_SMALL, CLIP_BASE) or backbone.endswith(".py"):
        return backbone in (DINOV2_SMALL, CLIP_BASE)
    from nanodg.backbones import timm_models

    return isinstance(timm_models.outline(backbone), timm_models.TRANSFORMER_OR_CONVNEXT)
