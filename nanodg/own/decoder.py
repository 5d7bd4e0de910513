"""Decodes a user's own images. They may have more than 8 bits, and each gets a look that finds its near-duplicates."""

from collections import defaultdict
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from nanodg.datasets import decoding, table
from nanodg.own import copies, deep, pixel_ranges
from nanodg.own.pixel_ranges import Extent, Scaling
from nanodg.runs import old_runs, opening

CODE = b"".join(
    Path(str(path)).read_bytes() for path in (__file__, deep.__file__, pixel_ranges.__file__, copies.__file__)
)


class Decoder(decoding.Decoder):
    """A picture's `notes` are its look and, if it has more than 8 bits, the extent of its values."""

    def __init__(self, size: int, scaling: Scaling = "each") -> None:
        super().__init__(size)
        self.scaling = scaling
        self.key = (size, scaling)
        self.code += CODE
        self.names_problems = scaling == "each"  # images are always decoded so first, and one report is enough

    def decode(self, item: Any) -> decoding.Picture:
        """`item` is a file's path, a PIL image or an array."""
        if isinstance(item, str):
            return super().decode(item)
        if isinstance(item, np.ndarray) and item.dtype != np.uint8:
            has_alpha = item.ndim == 3 and item.shape[2] == 4
            return self.to_square(deep.Deep(item[:, :, :3], item[:, :, 3]) if has_alpha else deep.Deep(item))
        return self.to_square(Image.fromarray(item) if isinstance(item, np.ndarray) else item)

    def load(self, content: bytes) -> Image.Image | deep.Deep:
        try:
            image = decoding.open_image(BytesIO(content))
        except UnidentifiedImageError:
            if not deep.may_be_deep_tiff(content):
                raise
            return deep.read(content, None)
        if deep.is_deep(image, content) and not self._is_left_to_pillow(image):
            return deep.read(content, image)
        return super().load(content)

    def _is_left_to_pillow(self, image: ImageFile.ImageFile) -> bool:
        if self.scaling == "type":  # of such colours Pillow keeps the high byte, which is that scaling
            return deep.has_16_bit_colours(image)
        return self.scaling == "each, with Pillow" and deep.pillow_gives_8_bits(image)

    def to_square(self, image: Image.Image | deep.Deep) -> decoding.Picture:
        if isinstance(image, Image.Image) and image.mode[0] in "IF":  # Pillow would clip these at 255
            image = deep.Deep(np.asarray(decoding.upright(image)))
        extent = None
        problem = ""
        if isinstance(image, deep.Deep):
            extent = pixel_ranges.extent(image.values)
            problem = image.problem
            image = self._to_8_bits(image)
        image = decoding.upright_on_white(image)
        return decoding.Picture(self.resized(image), problem=problem, notes=(copies.look(image), extent))

    def _to_8_bits(self, source: deep.Deep) -> Image.Image:
        image = Image.fromarray(pixel_ranges.to_bytes(source.values, self.scaling))
        if source.alpha is not None:
            image.putalpha(Image.fromarray(pixel_ranges.to_bytes(source.alpha, "each")))
        image.getexif()[ExifTags.Base.Orientation] = source.orientation
        return image


def extent(notes: Sequence[Any]) -> Extent | None:
    """None unless the image has more than 8 bits."""
    return Extent(*notes[1]) if notes and notes[1] else None


def extents(images: table.Decoded) -> dict[str, list[Extent]]:
    """Those of the images with more than 8 bits, by domain."""
    found = defaultdict(list)
    for row, notes in zip(images.rows, images.notes, strict=True):
        its_extent = extent(notes)
        if its_extent:
            found[row.domain].append(its_extent)
    return found


def looks(images: table.Decoded) -> dict[str, str]:
    """Each image's look, by the hash of its pixels."""
    return {row.content: notes[0] for row, notes in zip(images.rows, images.notes, strict=True)}


def scaling_for(run: opening.FinishedRun, sites: pixel_ranges.Sites) -> Scaling:
    """How new images with more than 8 bits become bytes. It stops if the run's range does not suit a site."""
    saved = run.config.get("pixel_range")
    if saved:
        may_clip = bool(run.settings.pixel_range) or old_runs.clipped_its_own_images(run.config)
        return pixel_ranges.for_new_images(sites, pixel_ranges.Range(*saved), may_clip)
    scaling = pixel_ranges.from_flag(run.settings.pixel_range or ["each"])
    if scaling == "each" and old_runs.read_some_deep_images_as_8_bits(run.config):
        return "each, with Pillow"
    return scaling
