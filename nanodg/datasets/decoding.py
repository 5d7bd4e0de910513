"""From an image file to an upright RGB square on white."""

import errno
import hashlib
import os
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
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from nanodg import Error, console, files
from nanodg.datasets import copies, deep, pixel_ranges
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
    with ThreadPoolExecutor(min(files.cpus(), 16)) as pool:
        for start in range(0, len(items), 256):
            with warnings.catch_warnings(action="ignore"):
                chunk = list(pool.map(partial(_decode, size=size, scaling=scaling), items[start : start + 256]))
            yield from chunk


def _decode(item: Item, size: int, scaling: Scaling) -> Picture:
    if isinstance(item, str):
        return decode_file(item, size, scaling)
    if isinstance(item, np.ndarray) and item.dtype != np.uint8:
        has_alpha = item.ndim == 3 and item.shape[2] == 4
        return _to_square(deep.Deep(item[:, :, :3], item[:, :, 3]) if has_alpha else deep.Deep(item), size, scaling)
    return _to_square(Image.fromarray(item) if isinstance(item, np.ndarray) else item, size, scaling)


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
    except Error as error:
        raise Error(f"{path} {error}") from error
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
    if isinstance(image, deep.Deep):
        problem = image.problem
    if _has_more_pages(content):
        problem = "has several pages or frames, and only the first is used"
    return _to_square(image, size, scaling)._replace(digest=digest, problem=problem)


def _has_more_pages(content: bytes) -> bool:
    if content.startswith(b"\xff\xd8"):  # a phone's JPEG may hold a preview too
        return False
    with suppress(Exception):  # a damaged second page is no reason to lose the first
        return bool(getattr(_open(BytesIO(content)), "is_animated", False))
    return False


def _load(content: bytes, size: int, scaling: Scaling) -> Image.Image | deep.Deep:
    try:
        image = _open(BytesIO(content))
    except UnidentifiedImageError:
        if not deep.may_be_deep_tiff(content):
            raise
        return deep.read(content, None)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if deep.is_deep(image, content) and not _is_left_to_pillow(image, scaling):
        return deep.read(content, image)
    image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes several times faster at a reduced scale
    image.load()
    return image


def _is_left_to_pillow(image: ImageFile.ImageFile, scaling: Scaling) -> bool:
    if scaling == "type":  # of such colours Pillow keeps the high byte, which is that scaling
        return deep.has_16_bit_colours(image)
    return scaling == "each before 0.5" and deep.had_8_bits_before_0_5(image)


def _to_square(image: Image.Image | deep.Deep, size: int, scaling: Scaling) -> Picture:
    if isinstance(image, Image.Image) and image.mode[0] in "IF":  # Pillow would clip these at 255
        image = deep.Deep(np.asarray(_upright(image)))
    extent = None
    if isinstance(image, deep.Deep):
        extent = pixel_ranges.extent(image.values)
        image = _to_8_bits(image, scaling)
    image = _upright(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    square = image.resize((size, size), Image.Resampling.BILINEAR)
    return Picture(np.asarray(square), extent=extent, look=copies.look(image))


def _upright(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # damaged metadata is no reason to lose the pixels
        return ImageOps.exif_transpose(image)
    return image


def _to_8_bits(source: deep.Deep, scaling: Scaling) -> Image.Image:
    image = Image.fromarray(pixel_ranges.to_bytes(source.values, scaling))
    if source.alpha is not None:
        image.putalpha(Image.fromarray(pixel_ranges.to_bytes(source.alpha, "each")))
    image.getexif()[ExifTags.Base.Orientation] = source.orientation
    return image
