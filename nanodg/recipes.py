"""The hyperparameters that every method shares under `quick`, `best` and `frozen`, as tables.

A method's own values, and its `paper` recipe, are at the end of its file. A value that no table gives keeps its
default in settings.py. `python conditional.py --dataset pacs --print-settings` shows where each one comes from.
"""

from typing import Any

from nanodg.backbones import choosing

Recipe = dict[str, Any]

# The digit sets. Each one in data.py names its recipe, and `best` is `quick`.
DIGITS: dict[str, Recipe] = {
    "transformed": {
        "backbone": "digits-small",
        "augment": ("jitter",),  # no flips, since mirroring is one of the domains
        "steps": 2400,
        "batch_size": 100,
        "validation": 0.05,
        "lr": 3e-3,
        "warmup": 0.1,
        "schedule": "cosine",
    },
    "rotated": {
        "backbone": "digits-pooled",
        "augment": ("crop", "shift"),
        "steps": 600,
        "batch_size": 64,
        "validation": 0.25,
        "lr": 1e-2,
        "head_lr": 0.1,  # for FiLM's M_domain, and a discriminator without its own optimiser
        "warmup": 0.1,
        "schedule": "cosine",
    },
    "dense": {
        "backbone": "digits-dense",
        "steps": 1000,
        "batch_size": 96,
        "validation": 0.05,
        "evaluations": 4,
        "lr": 3e-3,
        "warmup": 0.3,
        "schedule": "cosine",
    },
}

# Images, with a pretrained transformer or ConvNeXt. This is the default, on PACS and on your own images.
TRANSFORMER: Recipe = {
    "image_size": 126,
    "augment": ("crop", "flip", "colour", "grey"),
    "steps": 150,
    "freeze": 0.5,
    "lr": 2e-5,  # of the backbone
    "head_lr": 50.0,  # so the layers that are added to it learn at 1e-3
    "warmup": 0.15,
    "average": 2 / 3,
    "evaluations": 3,
    "oracle": False,  # scoring the target again and again would cost more than the training
}
TRANSFORMER_BEST = TRANSFORMER | dict(image_size=224, steps=100, freeze=2 / 3, lr=1e-5, head_lr=100.0, evaluations=2)

# Images, with any other backbone, or without pretrained weights
RESNET: Recipe = {
    "image_size": 128,
    "augment": ("crop", "flip", "colour", "grey"),
    "steps": 400,
    "lr": 3e-4,
    "head_lr": 10.0,
    "warmup": 0.1,
    "average": 2 / 3,
}
RESNET_BEST = RESNET | dict(image_size=192, augment=(*RESNET["augment"], "texture"), steps=700, evaluations=2)

# `frozen`: a head on the cached features of any pretrained backbone
FROZEN: Recipe = {
    "image_size": 224,
    "steps": 400,
    "min_epochs": 3.0,
    "batch_size": 96,
    "lr": 1e-3,
    "warmup": 0.1,
    "schedule": "cosine",
    "evaluations": 8,
    "oracle": False,
    "precision": "float32",  # 16 bits are faster on some machines, but their features differ from machine to machine
}
FROZEN_DINOV2 = FROZEN | {"image_size": 126}  # as under `quick`

# Every recipe on images gets this too, since a dataset may be far larger than PACS.
IMAGES: Recipe = {"min_epochs": 1.0}

# Your own classes may be rare, may be common at one site alone, and may be told apart by a direction or a colour.
OWN_DATA: Recipe = {"balance_classes": True, "balance_domains": True}
OWN_AUGMENTATIONS = ("crop",)  # of a recipe's augmentations, only these are kept

# The backbone on images, by preset. Weights that name no model, such as a file, are taken for a ResNet's.
BACKBONE = {
    "quick": choosing.DINOV2_SMALL,
    "frozen": choosing.DINOV2_SMALL,
    "best": choosing.CLIP_BASE,
    "paper": "resnet50",
}
BACKBONE_FOR_WEIGHTS = {"quick": "resnet18", "frozen": "resnet18", "best": "resnet50", "paper": "resnet50"}
