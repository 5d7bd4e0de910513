"""From an image file to an upright RGB square on white."""

import errno
import hashlib
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from nanodg import Error, console, files

MAX_PIXELS = 178_956_970  # Pillow's own limit
MAX_BYTES = 2**31
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")  # not EPS, which runs a program
FORMAT_NAMES = "JPEG, PNG, WebP, BMP, TIFF, GIF, PNM, JPEG 2000 or AVIF"
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
CODE = Path(__file__).read_bytes()
Pixels = NDArray[np.uint8]


class Picture(NamedTuple):
    pixels: Pixels | None  # (size, size, 3), or None if there is no image
    digest: str = ""  # of the file
    problem: str = ""
    notes: Sequence[Any] = ()  # what a subclass of Decoder has found out


def open_image(file: str | BytesIO) -> ImageFile.ImageFile:
    image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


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
        with warnings.catch_warnings(action="ignore"), open_image(entry.path):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


class Decoder:
    """Decodes image files with 8 bits a channel."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.key: object = size  # the cache keeps one copy of the images for each key
        self.code = CODE  # an edit to the decoding changes the pixels too
        self.names_problems = True

    def decode_all(self, items: Sequence[Any]) -> Iterator[Picture]:
        """Each image in turn. Pillow releases the interpreter's lock, so the threads run at once."""
        with ThreadPoolExecutor(min(files.cpus(), 16)) as pool:
            for start in range(0, len(items), 256):
                with warnings.catch_warnings(action="ignore"):
                    chunk = list(pool.map(self.decode, items[start : start + 256]))
                yield from chunk

    def decode(self, path: str) -> Picture:
        too_large = f"{path} is past the limit of {MAX_PIXELS:,} pixels or 2 GB; shrink or move it"
        try:
            if os.path.getsize(path) > MAX_BYTES:
                raise Error(too_large)
            content = Path(path).read_bytes()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP, errno.EACCES):  # it may pass, so it must not be cached
                raise Error(f"cannot read {path}: {error.strerror}; check its disk, and run again") from error
            return Picture(None, problem="unreadable, skipped")
        if not content:
            return Picture(None, problem="empty, skipped")
        try:
            return self._decode_content(content)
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

    def _decode_content(self, content: bytes) -> Picture:
        problem = ""
        try:
            image = self.load(content)
        except OSError as error:
            is_jpeg = content.startswith(b"\xff\xd8")
            if not is_jpeg or "truncated" not in str(error):
                raise
            # An end marker does for this one file what LOAD_TRUNCATED_IMAGES would do for the whole process.
            image = self.load(content + b"\xff\xd9")
            problem = "truncated, used as far as it decodes"
        if _has_more_pages(content):
            problem = "has several pages or frames, and only the first is used"
        picture = self.to_square(image)
        return picture._replace(digest=hashlib.sha256(content).hexdigest()[:24], problem=problem or picture.problem)

    def load(self, content: bytes) -> Any:
        image = open_image(BytesIO(content))
        image.draft(None, (2 * self.size, 2 * self.size))  # a large JPEG decodes faster at a reduced scale
        image.load()
        return image

    def to_square(self, image: Any) -> Picture:
        return Picture(self.resized(upright_on_white(image)))

    def resized(self, image: Image.Image) -> Pixels:
        return np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR))


def _has_more_pages(content: bytes) -> bool:
    if content.startswith(b"\xff\xd8"):  # a phone's JPEG may hold a preview too
        return False
    with suppress(Exception):  # a damaged second page is no reason to lose the first
        return bool(getattr(open_image(BytesIO(content)), "is_animated", False))
    return False


def upright(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # damaged metadata is no reason to lose the pixels
        return ImageOps.exif_transpose(image)
    return image


def upright_on_white(image: Image.Image) -> Image.Image:
    image = upright(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
