"""What it takes to open the run folders of earlier releases, so that they predict as they did."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from nanodg import networks


def settings_of(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The run's settings. Runs of 0.1.0 and 0.2.0 lack some, and get values that read their data as they read it."""
    values = dict(config["settings"])
    if "pixel_range" not in values:
        split = folder / "split.csv"
        is_from_0_1 = "balance_classes" not in values
        values["pixel_range"] = ["type" if is_from_0_1 else "each"]
        values["shared_groups"] = split.exists() and b",dropped" not in split.read_bytes()
        values["columns"] = ["domain="] if config["domains"] == ["all"] else []
    return values


def clipped_its_own_images(config: dict[str, Any]) -> bool:
    """Before 0.4.0, the range of 16-bit images ignored their extreme pixels."""
    return "version" not in config


def resampled_bicubically(config: dict[str, Any]) -> bool:
    """Before 0.5.0, a frozen backbone's position embeddings were always resampled in that way."""
    return "training_version" not in config


def read_some_deep_images_as_8_bits(config: dict[str, Any]) -> bool:
    """Before 0.5.0, Pillow read the formats of which it keeps only the high byte, such as 16-bit PPM."""
    return "training_version" not in config


def restore_layer_norms(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Before 0.6.0, the M_domain of --domain-net shared had a layer norm where it now standardises."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, networks.Standardise) and f"{name}.weight" in tensors:
            model.set_submodule(name, nn.LayerNorm(len(layer.mean)))
