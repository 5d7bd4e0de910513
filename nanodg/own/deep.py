"""Images with more than 8 bits a value. Pillow keeps only the high byte of most, so other libraries read them."""

import re
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from nanodg import Error

TIFF_STARTS = (b"II*\0", b"MM\0*")
BIG_TIFF_STARTS = (b"II+\0", b"MM\0+")


class Deep(NamedTuple):
    values: NDArray[Any]  # (H, W) or (H, W, 3)
    alpha: NDArray[Any] | None = None
    orientation: int = 1  # as EXIF numbers it
    problem: str = ""


def is_deep(image: ImageFile.ImageFile, content: bytes) -> bool:
    """Whether it needs this file. Pillow is right on grey PNG, PGM and JPEG 2000 files of any depth."""
    if image.format == "TIFF":
        return _has_many_bits(image.getexif())
    if image.mode[0] in "IF":
        return False
    if image.format == "PNG":
        return content[24] > 8  # the header's bit depth
    if image.format == "PPM":
        arguments: Any = image.tile[0].args  # they end with the largest value, unless that is 255
        return image.mode == "RGB" and isinstance(arguments, tuple) and arguments[-1] > 255
    if image.format == "JPEG2000":
        header = content.index(b"\xff\x4f\xff\x51")
        bits = content[header + 42] % 128 + 1  # the byte holds a sign bit, and the depth less one
        return bits > 8
    return False


def may_be_deep_tiff(content: bytes) -> bool:
    """For a file that Pillow cannot open. Its tags tell one with many bits from a damaged one."""
    if not content.startswith(TIFF_STARTS):
        return content.startswith(BIG_TIFF_STARTS)  # Pillow cannot read the tags of all of those
    tags = Image.Exif()
    tags.load_from_fp(BytesIO(content))
    return _has_many_bits(tags)


def _has_many_bits(tags: Image.Exif) -> bool:
    return bool(np.max(tags.get(ExifTags.Base.BitsPerSample, 1)) > 8)


def has_16_bit_colours(image: ImageFile.ImageFile) -> bool:
    """As Pillow sees it."""
    return any(re.search("RGBA?;16[BLN]", str(tile.args)) for tile in image.tile)


def pillow_gives_8_bits(image: ImageFile.ImageFile) -> bool:
    return image.mode[0] not in "IF" and not has_16_bit_colours(image)


def read(content: bytes, image: ImageFile.ImageFile | None) -> Deep:
    """`image` is the file as Pillow has opened it. There are TIFF files that it cannot open."""
    try:
        import imagecodecs
        import netpbmfile
        import tifffile
    except ImportError as error:
        raise Error('needs a library for images with more than 8 bits; run pip install -e ".[deep]"') from error
    if image is None or image.format == "TIFF":
        with tifffile.TiffFile(BytesIO(content)) as file:
            return _from_tiff(file.pages.first)
    decoders = {"PNG": imagecodecs.png_decode, "JPEG2000": imagecodecs.jpeg2k_decode}
    values = netpbmfile.imread(BytesIO(content)) if image.format == "PPM" else decoders[str(image.format)](content)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    bands = values.shape[2]
    colours = values[:, :, :3] if bands > 2 else values[:, :, 0]
    alpha = values[:, :, -1] if bands in (2, 4) else None
    return Deep(colours, alpha, orientation)


def _from_tiff(page: Any) -> Deep:
    if page.imagewidth * page.imagelength > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
        raise Image.DecompressionBombError
    kind = getattr(page.photometric, "name", "unknown")
    colours = 3 if kind == "RGB" else 1
    extras = [getattr(extra, "name", "") for extra in page.extrasamples]
    has_alpha = extras[:1] in (["UNASSALPHA"], ["ASSOCALPHA"])
    unused = page.samplesperpixel - colours - has_alpha
    can_invert = kind == "MINISWHITE" and page.dtype.kind == "u"
    is_plain = page.axes in ("YX", "YXS", "SYX") and page.dtype.kind in "uif"
    if not is_plain or not (kind in ("RGB", "MINISBLACK") or can_invert) or (unused and colours == 1):
        raise Error(f"is a {kind} TIFF with {page.samplesperpixel} bands of {page.dtype}; save it as grey or RGB")
    bands = page.asarray().reshape(page.shaped)[:, 0]  # (planes, H, W, bands in a plane)
    bands = np.concatenate(list(bands), axis=2)
    values = bands[:, :, :3] if colours == 3 else bands[:, :, 0]
    alpha = bands[:, :, colours] if has_alpha else None
    top = 2**page.bitspersample - 1 if page.dtype.kind == "u" else 1
    if extras[:1] == ["ASSOCALPHA"]:  # its values were multiplied by their opacity
        opacity = np.maximum(bands[:, :, colours] / top, 1e-6)
        values = (values / (opacity[:, :, None] if colours == 3 else opacity)).clip(max=top).astype(page.dtype)
    if can_invert:
        values = top - values
    problem = "has more bands than red, green and blue, and only those are used" if unused else ""
    return Deep(values, alpha, int(page.tags.valueof("Orientation", 1)), problem)
