"""From an image file to an upright RGB square on white."""

import errno
import hashlib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from nanodg import Error, console
from nanodg.datasets import copies, pixel_ranges
from nanodg.datasets.pixel_ranges import Extent, Scaling

MAX_PIXELS = 178_956_970  # Pillow's own limit
MAX_BYTES = 2**31
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")  # not EPS, which runs a program
FORMAT_NAMES = "JPEG, PNG, WebP, BMP, TIFF, GIF, PNM, JPEG 2000 or AVIF"
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
Pixels = NDArray[np.uint8]
Item = str | Image.Image | NDArray[Any]  # a file's path, or an image in memory


class Picture(NamedTuple):
    pixels: Pixels | None  # (size, size, 3), or None if there is no image
    digest: str = ""  # of the file
    problem: str = ""
    extent: Extent | None = None  # of an image with more than 8 bits
    look: str = ""  # which its copies share


def _open(file: str | BytesIO) -> ImageFile.ImageFile:
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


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


def peek(path: Path) -> NDArray[Any] | None:
    """Some of an image's values as they are stored, or None if it cannot be read."""
    try:
        with warnings.catch_warnings(action="ignore"), _open(str(path)) as image:
            return np.asarray(image.resize((64, 64), Image.Resampling.NEAREST))
    except Exception:  # each decoder has its own errors, and `decode` names the file
        return None


def decode(items: Sequence[Item], size: int, scaling: Scaling = "each") -> Iterator[Picture]:
    """Each image in turn. Pillow releases the interpreter's lock, so the threads run at once."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for start in range(0, len(items), 256):
            with warnings.catch_warnings(action="ignore"):
                chunk = list(pool.map(partial(_decode, size=size, scaling=scaling), items[start : start + 256]))
            yield from chunk


def _decode(item: Item, size: int, scaling: Scaling) -> Picture:
    if isinstance(item, str):
        return decode_file(item, size, scaling)
    if isinstance(item, np.ndarray):
        item = Image.fromarray(item) if item.dtype == np.uint8 else _to_8_bits(item, scaling)
    return _to_square(item, size, scaling)


def decode_file(path: str, size: int, scaling: Scaling = "each") -> Picture:
    too_large = f"{path} is past the limit of {MAX_PIXELS:,} pixels or 2 GB; shrink or move it"
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise Error(too_large)
        content = Path(path).read_bytes()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP, errno.EACCES):  # it may pass, so the cache must not keep it
            raise Error(f"cannot read {path}: {error.strerror}; check its disk, and run again") from error
        return Picture(None, problem="unreadable, skipped")
    if not content:
        return Picture(None, problem="empty, skipped")
    try:
        return _decode_content(content, size, scaling)
    except Image.DecompressionBombError:
        raise Error(too_large) from None
    except Exception as error:  # each decoder has its own errors
        if console.is_out_of_memory(error):
            raise
        if isinstance(error, UnidentifiedImageError) and not has_image_suffix(path):
            return Picture(None, problem=f"skipped, because it is not {FORMAT_NAMES}")
        return Picture(None, problem="unreadable, skipped")


def _decode_content(content: bytes, size: int, scaling: Scaling) -> Picture:
    digest = hashlib.sha256(content).hexdigest()[:24]
    problem = ""
    try:
        image = _load(content, size, scaling)
    except OSError as error:
        is_jpeg = content.startswith(b"\xff\xd8")
        if not is_jpeg or "truncated" not in str(error):
            raise
        # An end marker does for this one file what LOAD_TRUNCATED_IMAGES would do for the whole process.
        image = _load(content + b"\xff\xd9", size, scaling)
        problem = "truncated, used as far as it decodes"
    if _has_more_pages(content):
        problem = "has several pages or frames, and only the first is used"
    return _to_square(image, size, scaling)._replace(digest=digest, problem=problem)


def _has_more_pages(content: bytes) -> bool:
    if content.startswith(b"\xff\xd8"):  # a phone's JPEG may hold a preview too
        return False
    with suppress(Exception):  # a damaged second page is no reason to lose the first
        return bool(getattr(_open(BytesIO(content)), "is_animated", False))
    return False


def _load(content: bytes, size: int, scaling: Scaling) -> Image.Image:
    image = _open(BytesIO(content))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    is_16_bit_colour = any(re.search("RGBA?;16[BLN]", str(tile.args)) for tile in image.tile)
    if is_16_bit_colour and scaling != "type":  # Pillow itself scales it by its type
        return _load_16_bit_colour(content, scaling)
    image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes several times faster at a reduced scale
    image.load()
    return image


def _load_16_bit_colour(content: bytes, scaling: Scaling) -> Image.Image:
    """Pillow keeps only each value's high byte. Told that the bytes are in the other order, it gives the low one."""
    other_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(mode: str) -> str:
        return mode[:-1] + other_order[mode[-1]]

    high = _open(BytesIO(content))
    low = _open(BytesIO(content))
    for k, tile in enumerate(low.tile):
        args: Any = tile.args
        low.tile[k] = tile._replace(args=swapped(args) if isinstance(args, str) else (swapped(args[0]), *args[1:]))
    values = 256 * np.asarray(high, np.uint16) + np.asarray(low)
    image = _to_8_bits(values[:, :, :3], scaling)
    if high.mode == "RGBA":
        image.putalpha(_to_8_bits(values[:, :, 3], "each"))
    image.info |= high.info  # it has the orientation
    return image


def _to_square(image: Image.Image, size: int, scaling: Scaling) -> Picture:
    with suppress(Exception):  # damaged metadata is no reason to lose the pixels
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow would clip these at 255
        image = _to_8_bits(np.asarray(image), scaling)
    extent = image.info.get("extent")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    square = image.resize((size, size), Image.Resampling.BILINEAR)
    return Picture(np.asarray(square), extent=extent, look=copies.look(image))


def _to_8_bits(values: NDArray[Any], scaling: Scaling) -> Image.Image:
    image = Image.fromarray(pixel_ranges.to_bytes(values, scaling))
    image.info["extent"] = pixel_ranges.extent(values)
    return image
