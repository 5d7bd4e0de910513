"""The two papers' accuracies on the held-out domain, from published.csv. None of these was measured here.

A row has the number of images that its target was scored on, and its selection rule: "validation", "oracle", or "last"
where all source images are trained on. Of Li et al.'s Tables 1 and 2, the other targets' rows were not at hand.
"""

import csv
import re
from pathlib import Path
from typing import Any

with Path(__file__).with_suffix(".csv").open(encoding="utf-8", newline="") as file:
    ROWS = list(csv.DictReader(file))

WEB_NOTE = (
    "The backbone was pretrained on web images, which may be like the target's. The target is new only to the "
    "fine-tuning, so these figures do not compare with those of ImageNet backbones."
)


def is_web_pretrained(result: dict[str, Any]) -> bool:
    """Whether the weights have seen more than ImageNet. After the dot, timm's names say what they were trained on."""
    weights = result["settings"].get("weights", "none")
    name = weights if weights.startswith("timm/") else result["backbone"]
    if weights == "none" or "." not in name:
        return False
    is_imagenet = re.search(r"in\d+k|\.(dino|mae|fcmae|py)$", name)
    began_elsewhere = re.search("clip|laion|openai|ig1b|jft|yfcc|lvd|webli", name)
    return not is_imagenet or bool(began_elsewhere)


def comparable(result: dict[str, Any]) -> list[dict[str, str]]:
    """The rows that may stand beside a run: those with its method, its target images and its selection rule.

    Every run has an oracle figure too, so an oracle's row is always among them.
    """
    if "exclude" in result["settings"] or "prior_shift" in result["settings"] or is_web_pretrained(result):
        return []
    if "held_out_together" in result:  # it had fewer sources
        return []
    selection = "last" if result["validation_accuracy"] is None else "validation"
    ours = [result["dataset"], result["target"], str(result["n_target"]), result["method"]]
    same_images = [row for row in ROWS if [row["dataset"], row["target"], row["images"], row["method"]] == ours]
    return [row for row in same_images if row["selection"] in (selection, "oracle")]


def has(dataset: str, method: str) -> bool:
    """Whether one of the papers reports this method on this dataset."""
    return any((row["dataset"], row["method"]) == (dataset, method) for row in ROWS)
