"""The two papers' accuracies on the held-out domain. None of these was measured here."""

import re
from typing import Any, NamedTuple

# The number of images that each target is scored on. DomainNet's are those of its official test lists.
TARGET_SIZES = {
    "mnist": {"clean": 10_000},
    "rotated-mnist": {"90": 10_000},
    "pacs": {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929},
    "vlcs": {"Caltech101": 1415, "SUN09": 3282},
    "domainnet": {
        "clipart": 14_604,
        "infograph": 15_582,
        "painting": 21_850,
        "quickdraw": 51_750,
        "real": 52_041,
        "sketch": 20_916,
    },
}


class Table(NamedTuple):
    name: str
    dataset: str
    selection: str  # "validation", "oracle", or "last" where all source images are trained on
    rows: dict[str, tuple[float, ...]]  # each method's accuracies, in the order of TARGET_SIZES

    def accuracy(self, method: str, target: str) -> float:
        position = list(TARGET_SIZES[self.dataset]).index(target)
        return self.rows[method][position]


TABLES = [
    Table(
        "Monteiro et al., Table 1: their notebook's networks, no augmentation, the last weights",
        "mnist",
        "last",
        {"unconditional": (92.51,), "adversarial": (88.49,), "self-modulated": (92.94,), "conditional": (93.66,)},
    ),
    Table(
        "Monteiro et al., Table 5: ResNet-50, selected on source validation accuracy (no baseline has this rule)",
        "pacs",
        "validation",
        {"conditional": (80.65, 75.80, 95.34, 71.76)},
    ),
    Table(
        "Monteiro et al., Tables 3, 7 and 9: ResNet-50 (deep: ResNet-101), selected on the target",
        "pacs",
        "oracle",
        {
            "conditional": (86.28, 80.29, 96.75, 77.34),
            "unconditional": (85.40, 77.28, 95.23, 74.58),
            "wide": (85.98, 78.37, 95.53, 74.31),
            "deep": (84.81, 79.47, 95.09, 76.67),
            "adversarial": (74.74, 74.64, 92.67, 78.65),
            "irm": (81.73, 76.53, 95.07, 77.76),
            "self-modulated": (85.63, 80.21, 96.42, 78.80),
            "no-scale": (84.79, 78.68, 96.50, 75.96),
            "no-offset": (85.09, 78.68, 95.86, 77.46),
        },
    ),
    Table(
        "Monteiro et al., Table 6: ResNet-50, selected on source validation accuracy (no baseline has this rule)",
        "domainnet",
        "validation",
        {"conditional": (57.56, 22.30, 49.51, 12.35, 56.32, 49.89)},
    ),
    Table(
        "Monteiro et al., Tables 4 and 8: ResNet-50 (deep: ResNet-101), selected on the target",
        "domainnet",
        "oracle",
        {
            "conditional": (58.37, 23.25, 50.06, 13.32, 57.25, 50.52),
            "unconditional": (52.47, 19.64, 44.12, 11.67, 51.94, 44.40),
            "wide": (54.12, 18.96, 44.88, 12.16, 52.03, 45.51),
            "deep": (54.70, 21.05, 45.54, 12.71, 51.62, 46.83),
            "self-modulated": (58.35, 22.86, 50.31, 12.87, 57.69, 50.01),
        },
    ),
    # Of Li et al.'s Tables 1 and 2, the other targets' rows were not at hand.
    Table(
        "Li et al., Table 1: their digit network, without validation data",
        "rotated-mnist",
        "last",
        {
            "svm": (77.62,),
            "kda": (72.81,),
            "undo-bias": (69.39,),
            "dica": (72.05,),
            "sca": (73.43,),
            "mtae": (78.34,),
            "deep-all": (79.56,),
            "deep-domain": (82.95,),
            "deep-conditional": (80.08,),
            "deep-normalized": (83.99,),
            "ciddg": (84.00,),
        },
    ),
    Table(
        "Li et al., Table 2: AlexNet, with 30% of the sources for validation",
        "vlcs",
        "validation",
        {
            "svm": (70.04, 47.94),
            "kda": (61.48, 38.52),
            "undo-bias": (73.71, 46.77),
            "dica": (68.69, 37.66),
            "sca": (58.94, 47.62),
            "mtae": (75.75, 50.33),
            "deep-all": (85.73, 59.33),
            "deep-domain": (86.58, 60.29),
            "deep-conditional": (87.47, 61.51),
            "deep-normalized": (86.38, 61.87),
            "ciddg": (88.83, 62.10),
        },
    ),
    Table(
        "Li et al., Table 3: AlexNet, without validation data",
        "pacs",
        "last",
        {
            "deep-all": (57.55, 67.04, 77.98, 58.52),
            "deep-domain": (60.75, 68.63, 80.39, 60.76),
            "deep-conditional": (62.30, 69.58, 80.72, 64.45),
            "deep-normalized": (59.17, 67.86, 77.45, 60.92),
            "ciddg": (62.70, 69.73, 78.65, 64.45),
        },
    ),
]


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
    is_imagenet = re.search(r"in\d+k|\.(dino|mae|fcmae)$", name)
    began_elsewhere = re.search("clip|laion|openai|ig1b|jft|yfcc|lvd|webli", name)
    return not is_imagenet or bool(began_elsewhere)


def comparable(result: dict[str, Any]) -> list[Table]:
    """The tables that may stand beside a run: those with its method, its target images and its selection rule.

    Every run has an oracle figure too, so an oracle's table is always among them.
    """
    if "exclude" in result["settings"] or "prior_shift" in result["settings"] or is_web_pretrained(result):
        return []
    if TARGET_SIZES.get(result["dataset"], {}).get(result["target"]) != result["n_target"]:
        return []
    selection = "last" if result["validation_accuracy"] is None else "validation"
    return [
        table
        for table in TABLES
        if table.dataset == result["dataset"]
        and result["method"] in table.rows
        and table.selection in (selection, "oracle")
    ]
