"""Image files: finding them and decoding them."""

import errno
import hashlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from nanodg import Error

MAX_PIXELS = 178_956_970  # Pillow's own limit
MAX_BYTES = 2**31
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")  # not EPS, which runs a program
_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|tiff?|gif|p[bgp]m|jp2|avif|hei[cf])$", re.IGNORECASE)
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0", re.DOTALL)
_JUNK = {"__macosx", "thumbs.db", "@eadir", "$recycle.bin", "system volume information"}


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What is in a folder, by name, without what systems and file managers leave there."""
    with os.scandir(folder) as found:
        return sorted((e for e in found if e.name[0] != "." and e.name.lower() not in _JUNK), key=lambda e: e.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    if _SUFFIX.search(entry.name):
        return entry.is_file() or not os.path.exists(entry)  # a broken link is kept, to be named as unreadable
    with suppress(OSError):
        if entry.is_file():
            with open(entry, "rb") as file:
                return bool(_SIGNATURE.match(file.read(12)))
    return False


def walk(folder: str | Path, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The path of each image under a folder, as its parts. Links are followed, but not in circles."""
    real = os.path.realpath(folder)
    for entry in entries(folder) if real not in above else []:
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from ((entry.name, *parts) for parts in walk(entry.path, (*above, real)))
        elif _is_image(entry):
            yield (entry.name,)


def _pixels(content: bytes, size: int) -> NDArray[np.uint8]:
    Image.init()
    image: Image.Image = Image.open(BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes several times faster at a reduced scale
    image.load()
    with suppress(Exception):  # damaged metadata is no reason to lose the pixels
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":  # Pillow would clip these at 255
        values = np.asarray(image, dtype=np.float32)
        top = 65535 if image.mode.startswith("I;16") or values.max() > 255 else 255 if values.max() > 1 else 1
        image = Image.fromarray((values * (255 / top)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


class Decoded(NamedTuple):
    pixels: NDArray[np.uint8] | None  # (size, size, 3), or None if there is no image
    digest: str = ""  # of the file
    problem: str = ""


def _decode(path: str, size: int) -> Decoded:
    too_large = f"{path} is past the limit of {MAX_PIXELS:,} pixels or 2 GB; shrink or move it"
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise Error(too_large)
        content = Path(path).read_bytes()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP, errno.EACCES):  # it may pass, so the cache must not keep it
            raise Error(f"cannot read {path}: {error.strerror}; check its disk, and run again") from error
        return Decoded(None, problem="unreadable, skipped")
    digest = hashlib.sha256(content).hexdigest()[:24]
    try:
        try:
            return Decoded(_pixels(content, size), digest) if content else Decoded(None, problem="empty, skipped")
        except OSError as error:
            if "truncated" not in str(error) or not content.startswith(b"\xff\xd8"):
                raise
            # An end marker does for one file what LOAD_TRUNCATED_IMAGES does for the whole process.
            return Decoded(_pixels(content + b"\xff\xd9", size), digest, "truncated, used as far as it decodes")
    except Image.DecompressionBombError:
        raise Error(too_large) from None
    except MemoryError:
        raise
    except Exception:  # each decoder has its own errors
        return Decoded(None, problem="unreadable, skipped")


def decode(paths: Sequence[str], size: int) -> Iterator[Decoded]:
    """Each file in turn, as an upright RGB square on white. Pillow frees the interpreter, so threads run at once."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for start in range(0, len(paths), 256):
            with warnings.catch_warnings(action="ignore"):
                chunk = list(pool.map(partial(_decode, size=size), paths[start : start + 256]))
            yield from chunk
