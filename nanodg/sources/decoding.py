"""From an image file to an upright RGB square on white."""

import errno
import hashlib
import math
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from nanodg import Error

MAX_PIXELS = 178_956_970  # Pillow's own limit
MAX_BYTES = 2**31
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")  # not EPS, which runs a program
FORMAT_NAMES = "JPEG, PNG, WebP, BMP, TIFF, GIF, PNM, JPEG 2000 or AVIF"
Pixels = NDArray[np.uint8]


class Decoded(NamedTuple):
    pixels: Pixels | None  # (size, size, 3), or None if there is no image
    digest: str = ""  # of the file
    problem: str = ""


@cache
def _suffixes() -> set[str]:
    return {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}


def _open(file: str | BytesIO) -> ImageFile.ImageFile:
    Image.init()
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _suffixes()


def is_image(entry: os.DirEntry[str]) -> bool:
    """By its suffix, or else by whether the decoder recognises its header."""
    is_broken_link = entry.is_symlink() and not os.path.exists(entry)
    if is_broken_link or not entry.is_file():
        return is_broken_link and has_image_suffix(entry.name)  # it is listed, so that it gets named as unreadable
    if has_image_suffix(entry.name):
        return True
    try:
        with warnings.catch_warnings(action="ignore"), _open(entry.path):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def decode(paths: Sequence[str], size: int) -> Iterator[Decoded]:
    """Each file in turn. Pillow releases the interpreter's lock, so the threads run at once."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for start in range(0, len(paths), 256):
            with warnings.catch_warnings(action="ignore"):
                chunk = list(pool.map(partial(decode_file, size=size), paths[start : start + 256]))
            yield from chunk


def decode_file(path: str, size: int) -> Decoded:
    too_large = f"{path} is past the limit of {MAX_PIXELS:,} pixels or 2 GB; shrink or move it"
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise Error(too_large)
        content = Path(path).read_bytes()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP, errno.EACCES):  # it may pass, so the cache must not keep it
            raise Error(f"cannot read {path}: {error.strerror}; check its disk, and run again") from error
        return Decoded(None, problem="unreadable, skipped")
    if not content:
        return Decoded(None, problem="empty, skipped")
    try:
        return _decode_content(content, size)
    except Image.DecompressionBombError:
        raise Error(too_large) from None
    except MemoryError:
        raise
    except Exception as error:  # each decoder has its own errors
        if isinstance(error, UnidentifiedImageError) and not has_image_suffix(path):
            return Decoded(None, problem=f"skipped, because it is not {FORMAT_NAMES}")
        return Decoded(None, problem="unreadable, skipped")


def _decode_content(content: bytes, size: int) -> Decoded:
    digest = hashlib.sha256(content).hexdigest()[:24]
    try:
        return Decoded(to_square(_load(content, size), size), digest)
    except OSError as error:
        is_jpeg = content.startswith(b"\xff\xd8")
        if not is_jpeg or "truncated" not in str(error):
            raise
    # An end marker does for this one file what LOAD_TRUNCATED_IMAGES would do for the whole process.
    image = _load(content + b"\xff\xd9", size)
    return Decoded(to_square(image, size), digest, "truncated, used as far as it decodes")


def _load(content: bytes, size: int) -> Image.Image:
    image = _open(BytesIO(content))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if any(re.search("RGBA?;16[BLN]", str(tile.args)) for tile in image.tile):
        return _load_16_bit_colour(content)
    image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes several times faster at a reduced scale
    image.load()
    return image


def _load_16_bit_colour(content: bytes) -> Image.Image:
    """Pillow keeps only each value's high byte. Told that the bytes are in the other order, it gives the low one."""
    other_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(mode: str) -> str:
        return mode[:-1] + other_order[mode[-1]]

    high = _open(BytesIO(content))
    low = _open(BytesIO(content))
    for k, tile in enumerate(low.tile):
        args: Any = tile.args
        low.tile[k] = tile._replace(args=swapped(args) if isinstance(args, str) else (swapped(args[0]), *args[1:]))
    values = 256 * np.asarray(high, np.int32) + np.asarray(low)
    image = Image.fromarray(to_bytes(values[:, :, :3]))
    if high.mode == "RGBA":
        image.putalpha(Image.fromarray(to_bytes(values[:, :, 3])))
    image.info = high.info  # it has the orientation
    return image


def to_square(image: Image.Image, size: int) -> Pixels:
    with suppress(Exception):  # damaged metadata is no reason to lose the pixels
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow would clip these at 255
        image = Image.fromarray(to_bytes(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


def to_bytes(values: NDArray[Any]) -> Pixels:
    """Scales 16-bit, 32-bit or floating-point values to 0 to 255, from the smallest usual range that holds them.

    The most extreme pixel in a thousand, and anything that is not finite, has no say in that range.
    """
    is_float = values.dtype.kind == "f"
    values = values.astype(np.float32)
    finite = np.sort(values[np.isfinite(values)])
    outliers = min(math.ceil(len(finite) / 1000) + 2, len(finite) // 4)  # a pixel may have three values
    lowest = float(finite[outliers]) if len(finite) else 0.0
    highest = float(finite[-1 - outliers]) if len(finite) else 0.0
    bottom = -_power_of_two(-lowest) if lowest < 0 else 0.0
    if not is_float:
        bits = next(bits for bits in range(8, 66, 2) if highest < 2**bits)  # cameras have 8, 10, 12, 14 or 16
        top = 2.0**bits - 1
    elif 16 < highest <= 255:
        top = 255.0
    elif 1 / 16 < highest <= 1.25 or highest <= 0:  # resizing can overshoot 1
        top = 1.0
    else:
        top = _power_of_two(highest)
    scaled = (np.nan_to_num(values, nan=bottom, posinf=top, neginf=bottom) - bottom) * (255 / (top - bottom))
    return scaled.round().clip(0, 255).astype(np.uint8)


def _power_of_two(value: float) -> float:
    """The smallest one that is at least `value`."""
    return 2.0 ** math.ceil(math.log2(value))
