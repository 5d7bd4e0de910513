"""From 16-bit, 32-bit and floating-point values to bytes.

One range serves a whole dataset, so cold stays below hot: the sources' lowest value is black, and their highest is
white. Where that would erase contrast or clip what may be signal, the command stops and shows the choices.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanodg import Error
from nanodg.console import Ask, Offer

Limits = tuple[float, float]  # the values of black and of white
Scaling = Limits | Literal["each", "type", "each, with Pillow"]  # from --pixel-range; see old_runs.py for the last
NARROW = 1 / 8  # values in less than this share of the range keep under 32 grey levels
MARGIN = 1 / 4  # of the range; a value further outside it may be a signal that the sources lack


class Extent(NamedTuple):
    """The finite values of one image."""

    lowest: float
    low: float  # nine pixels in ten lie between low and high
    high: float
    highest: float


Sites = Mapping[str, Sequence[Extent]]


class Range(NamedTuple):
    low: float  # becomes black
    high: float  # becomes white
    dim: float  # a tenth of the sources' images have no value above this


def extent(values: NDArray[Any]) -> Extent:
    finite = values[np.isfinite(values)].astype(np.float32)
    if not len(finite):
        return Extent(0.0, 0.0, 0.0, 0.0)
    return Extent(*np.quantile(finite, [0, 0.05, 0.95, 1]).tolist())


# Scaling one image


def to_bytes(values: NDArray[Any], scaling: Scaling) -> NDArray[np.uint8]:
    if scaling == "type":
        low, high = _range_of_its_type(values)
    elif isinstance(scaling, str):
        low, high = _smallest_usual_range(values)
    else:
        low, high = scaling
    values = np.nan_to_num(values.astype(np.float32), nan=low, posinf=high, neginf=low)
    return ((values - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8)


def _range_of_its_type(values: NDArray[Any]) -> Limits:
    """0 to 65,535 for 16 bits. Other types have no one range, so they get the first of 1, 255 and 65,535 that fits."""
    highest = values.max()
    if values.dtype.itemsize == 2 or highest > 255:
        return 0.0, 65535.0
    return 0.0, 255.0 if highest > 1 else 1.0


def _smallest_usual_range(values: NDArray[Any]) -> Limits:
    """Such as 12 bits. The most extreme pixel in a thousand has no say."""
    finite = np.sort(values[np.isfinite(values)].astype(np.float32))
    outliers = min(math.ceil(len(finite) / 1000) + 2, len(finite) // 4)  # a pixel may have three values
    lowest = float(finite[outliers]) if len(finite) else 0.0
    highest = float(finite[-1 - outliers]) if len(finite) else 0.0
    bottom = -(2.0 ** math.ceil(math.log2(-lowest))) if lowest < 0 else 0.0
    if values.dtype.kind != "f":
        bits = next(bits for bits in range(8, 66, 2) if highest < 2**bits)  # cameras have 8, 10, 12, 14 or 16
        return bottom, 2.0**bits - 1
    if 16 < highest <= 255:
        return bottom, 255.0
    if 1 / 16 < highest <= 1.25 or highest <= 0:  # resizing can overshoot 1
        return bottom, 1.0
    return bottom, 2.0 ** math.ceil(math.log2(highest))


# Choosing the range


def from_flag(words: Sequence[Any]) -> Scaling:
    """--pixel-range"""
    if list(words) in (["each"], ["type"]):
        return words[0]
    try:
        low, high = (float(word) for word in words)
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise Error("--pixel-range takes the values of black and of white, such as 0 4095, or each, or type")
    return low, high


def for_training(sites: Sites, targets: Sequence[str], flag: Sequence[str]) -> Range | None:
    """A run's range. It is None if no one range serves all images. The target has no say in it."""
    sources = [image for site in sites if site not in targets for image in sites[site]]
    scaling = from_flag(flag) if flag else None
    if not sources or isinstance(scaling, str):
        return None
    low, high = scaling or _span(sources)
    found = Range(low, high, dim=float(np.quantile([image.highest for image in sources], 0.1)))
    if not flag:
        _check_contrast(sources, found)
        for site, images in sites.items():
            _check_site(site, images, found._replace(dim=found.high), may_clip=False)
    return found


def for_new_images(sites: Sites, known: Range, may_clip: bool) -> Limits:
    """A run's range, if it suits each new site."""
    for site, images in sites.items():
        _check_site(site, images, known, may_clip)
    return known.low, known.high


def _span(images: Sequence[Extent]) -> Limits:
    lowest = min(image.lowest for image in images)
    highest = max(image.highest for image in images)
    return lowest, highest if highest > lowest else lowest + 1


def _check_contrast(sources: Sequence[Extent], found: Range) -> None:
    """A few extreme pixels may be faults of the sensor, or the very thing to find. Only the user knows."""
    low = float(np.quantile([image.low for image in sources], 0.05, method="higher"))
    high = float(np.quantile([image.high for image in sources], 0.95, method="lower"))
    width = high - low
    if 0 < width < NARROW * (found.high - found.low):
        usual = (max(low - width, found.low), min(high + width, found.high))
        offers = [_offer("If the extreme values are faults", usual), _offer("If they are the signal", found[:2])]
        raise Ask(
            f"the images have values from {found.low:g} to {found.high:g}, "
            f"but nearly all lie from {low:g} to {high:g}, and the whole range would flatten those.",
            offers,
        )


def _check_site(site: str, images: Sequence[Extent], known: Range, may_clip: bool) -> None:
    lowest = min(image.lowest for image in images)
    highest = max(image.highest for image in images)
    width = known.high - known.low
    is_black = highest - known.low < min(NARROW * width, (known.dim - known.low) / 4)  # and darker than dim sources
    is_white = lowest > known.high
    is_clipped = lowest < known.low - MARGIN * width or highest > known.high + MARGIN * width
    if not (is_black or is_white or (is_clipped and not may_clip)):
        return
    offers = [_offer("To keep the sources' range, and clip what lies outside it", known[:2])]
    if lowest < known.low or highest > known.high:
        offers.append(_offer("For a range that holds both", (min(lowest, known.low), max(highest, known.high))))
    each = Offer("If the sites' cameras differ in depth, scale each image by itself", {"--pixel-range": ["each"]})
    raise Ask(
        f"{site} has values from {lowest:g} to {highest:g}, far from the sources' {known.low:g} to {known.high:g}.",
        [each, *offers] if is_black else [*offers, each],
    )


def _offer(meaning: str, limits: Limits) -> Offer:
    # Without an exponent, since argparse would take -1e-05 for a flag.
    words = [np.format_float_positional(np.float32(value), trim="-") for value in limits]
    return Offer(meaning, {"--pixel-range": words})
