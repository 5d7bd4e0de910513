"""For a model that needs a context: the mean z over a set of one site's images stands for that site."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nanodg import Error, console

MIN_IMAGES = 16
ONE_CLASS = 0.9  # of the predictions


def mean_z(model: Any, images: Iterable[Tensor]) -> Tensor:
    """It adds in double precision, so the order of the images does not matter."""
    total = torch.zeros((), dtype=torch.float64)
    count = 0
    for x in images:
        total = total + model.own_z(x).cpu().double().sum(0)
        count += len(x)
    return (total / max(count, 1)).float()


def check_size(site: str, images: int) -> None:
    """The mean of a few images tells their classes, and not their site."""
    if images < MIN_IMAGES:
        problem = f"a context model needs {MIN_IMAGES} images of a site at once, and {site or 'this set'} has {images}"
        raise Error(f"{problem}; give more, or use --method conditional, which reads one image at a time")


def check_mix(site: str, predicted: Sequence[object]) -> None:
    """In training, a context is a mix of classes."""
    if predicted and max(Counter(predicted).values()) >= ONE_CLASS * len(predicted):
        console.say(
            f"nearly all images of {site or 'this set'} are given one class. A context model assumes that a set is a "
            "fair sample of its site, which may not hold here, so these answers may be wrong"
        )
