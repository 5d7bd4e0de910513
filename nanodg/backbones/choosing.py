"""From --backbone and --weights to one backbone's full name. It imports timm only for the names that need it."""

from pathlib import Path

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
    """timm's full name of a model is <architecture>.<weights>. Given to either flag, it decides both."""
    flags = {}
    name = backbone and backbone.removeprefix("timm/")
    if weights and is_timms(weights):
        named = weights.removeprefix("timm/")
        flags["weights"] = default_weights(named, preset) if named in RESNETS else f"timm/{_full_name(named)}"
        named = flags["weights"].removeprefix("timm/")
        if name is None or name == named.partition(".")[0]:
            name = named
    if name is None or name in OWN_BACKBONES or name.endswith(".py"):
        return flags | ({"backbone": name} if name else {})
    full_name = _full_name(name)
    architecture = full_name.partition(".")[0]
    if architecture in RESNETS and ".ra4_" not in full_name:  # those weights lack ImageNet's normalisation
        return {"backbone": architecture, "weights": weights or f"timm/{full_name}"} | flags
    from nanodg.backbones import timm_models

    timm_models.outline(full_name)  # so that a model that cannot be used is refused before the data is read
    is_unnamed = name == architecture and weights not in (None, "none")  # the file may say how to normalise
    return flags | {"backbone": name if is_unnamed and len(timm_models.normalisations(name)) > 1 else full_name}


def is_timms(weights: str) -> bool:
    return weights.startswith("timm/") and not Path(weights).exists()


def _full_name(name: str) -> str:
    if name in (DINOV2_SMALL, CLIP_BASE) or name in [f"{resnet}.{tag}" for resnet in RESNETS for tag in RESNET_TAGS]:
        return name
    from nanodg.backbones import timm_models

    return timm_models.full_name(name)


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
