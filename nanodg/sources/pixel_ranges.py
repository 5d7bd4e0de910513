"""From 16-bit, 32-bit and floating-point values to bytes. One range serves a whole dataset, so cold stays below hot."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanodg import Error

Limits = tuple[float, float]  # a lowest value and a highest
Sites = Mapping[str, Sequence[Limits]]  # the extremes of each site's images


class Range(NamedTuple):
    low: float  # becomes black
    high: float  # becomes white
    dim: float  # a tenth of the sources' images have no value above this


def extremes(values: NDArray[Any]) -> Limits:
    """The most extreme pixel in a thousand, and anything that is not finite, has no say."""
    finite = np.sort(values[np.isfinite(values)].astype(np.float32))
    if not len(finite):
        return 0.0, 0.0
    outliers = min(math.ceil(len(finite) / 1000) + 2, len(finite) // 4)  # a pixel may have three values
    return float(finite[outliers]), float(finite[-1 - outliers])


def to_bytes(values: NDArray[Any], limits: Limits | None) -> NDArray[np.uint8]:
    """Without limits, it takes the smallest usual range that holds this image."""
    low, high = limits or _usual_range(*extremes(values), is_float=values.dtype.kind == "f")
    values = np.nan_to_num(values.astype(np.float32), nan=low, posinf=high, neginf=low)
    return ((values - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8)


def _usual_range(lowest: float, highest: float, is_float: bool) -> Limits:
    bottom = -(2.0 ** math.ceil(math.log2(-lowest))) if lowest < 0 else 0.0
    if not is_float:
        bits = next(bits for bits in range(8, 66, 2) if highest < 2**bits)  # cameras have 8, 10, 12, 14 or 16
        return bottom, 2.0**bits - 1
    if 16 < highest <= 255:
        return bottom, 255.0
    if 1 / 16 < highest <= 1.25 or highest <= 0:  # resizing can overshoot 1
        return bottom, 1.0
    return bottom, 2.0 ** math.ceil(math.log2(highest))


def from_flag(words: Sequence[Any]) -> Limits | None:
    """--pixel-range. It is None for `each`."""
    if list(words) == ["each"]:
        return None
    try:
        low, high = (float(word) for word in words)
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise Error("--pixel-range takes the values of black and of white, such as 0 4095, or the word each")
    return low, high


def of_sources(sources: Sequence[Limits], flag: Sequence[str]) -> Range | None:
    """A run's range, from the extremes of each source image. It is None if every image is scaled by itself."""
    if not sources or (flag and from_flag(flag) is None):
        return None
    lows, highs = np.array(sources).T
    low, high = (flag and from_flag(flag)) or (float(lows.min()), float(highs.max()))
    return Range(low, high if high > low else low + 1, float(np.quantile(highs, 0.1)))


def for_new_images(sites: Sites, saved: Sequence[float] | None, flag: Sequence[Any]) -> Limits | None:
    """The flag's range, or else the one in the run's config.json."""
    if flag or not saved:
        return from_flag(flag or ["each"])
    check_sites(sites, Range(*saved))
    return saved[0], saved[1]


def check_sites(sites: Sites, known: Range) -> None:
    """Stops if a site would be nearly black, and darker than the sources' dim images, or if it would be white."""
    span = known.high - known.low
    darkest = min(span / 8, (known.dim - known.low) / 4)
    for site, images in sites.items():
        lows, highs = np.array(images).T
        is_black = highs.max() - known.low < darkest
        is_white = lows.min() > known.high or np.median(highs) > known.high + span
        if is_black or is_white:
            problem = f"{site} has values up to {highs.max():g}, far from the sources' {known.low:g} to {known.high:g}"
            raise Error(f"{problem}; give --pixel-range each to scale every image by itself, or --pixel-range LOW HIGH")
