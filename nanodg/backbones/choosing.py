"""From --backbone and --weights to one backbone's full name. It imports timm only for the names that need it."""

from pathlib import Path

DIGIT_NETS = ("digits-small", "digits-dense", "digits-pooled", "digits-monteiro", "digits-li")
RESNETS = ("resnet18", "resnet50", "resnet101")
ALEXNETS = ("alexnet", "alexnet-fc6")
OWN_BACKBONES = (*RESNETS, *ALEXNETS, *DIGIT_NETS)  # any other is timm's
DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
CLIP_BASE = "vit_base_patch32_clip_quickgelu_224.openai"
NEXT_LARGER = {
    "resnet18": "resnet50",
    "resnet50": "resnet101",
    "resnet101": "resnet152",
    DINOV2_SMALL: "vit_base_patch14_dinov2.lvd142m",
    CLIP_BASE: "vit_large_patch14_clip_quickgelu_224.openai",
}


def from_flags(backbone: str | None, weights: str | None) -> dict[str, str]:
    """timm's full name of a model is <architecture>.<weights>. Given to either flag, it decides both."""
    name = backbone and backbone.removeprefix("timm/")
    if weights and weights.startswith("timm/") and not Path(weights).is_file():
        named = weights.removeprefix("timm/")
        if name is None or name == named.partition(".")[0]:
            name = named
    if name is None:
        return {}
    architecture, _, tag = name.partition(".")
    if architecture in RESNETS and tag:
        return {"backbone": architecture, "weights": weights or f"timm/{name}"}
    if name in OWN_BACKBONES:
        return {"backbone": name}
    from nanodg.backbones import timm_models

    timm_models.outline(name)  # so that a model that cannot be used is refused before the data is read
    return {"backbone": timm_models.full_name(name)}


def default_weights(backbone: str, preset: str) -> str:
    if backbone in DIGIT_NETS:
        return "none"
    if backbone in ALEXNETS:
        return "torchvision"
    if backbone in (*RESNETS, "resnet152"):  # tv_in1k are torchvision's weights, which the papers used
        return f"timm/{backbone}.tv_in1k" if preset == "paper" else f"timm/{backbone}.a1_in1k"
    return f"timm/{backbone}"


def is_transformer_or_convnext(backbone: str) -> bool:
    if backbone in (*OWN_BACKBONES, DINOV2_SMALL, CLIP_BASE):
        return backbone not in OWN_BACKBONES
    from nanodg.backbones import timm_models

    return isinstance(timm_models.outline(backbone), timm_models.TRANSFORMER_OR_CONVNEXT)
