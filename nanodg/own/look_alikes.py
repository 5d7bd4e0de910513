"""Images that look like those of the other side: of the target, or of a finished run.

They may be copies, or new frames of a fixed camera. Only the user knows, so only the user can drop many.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageDraw

from nanodg import console, files
from nanodg.console import Ask, Offer
from nanodg.datasets.table import NO_CLASS, Row
from nanodg.own import copies, decoder

A_FEW = 2  # images
SHARE_OF_A_SIDE = 0.03
SHARE_OF_A_CLASS = 0.25
PAIRS_SHOWN = 8
TILE = 192  # pixels
CAPTION = 16


class Looks:
    """Which images look alike."""

    def __init__(self, look_of: Mapping[str, str], root: Path, cache: Path) -> None:
        """`look_of` has each image's look, by the hash of its pixels. The rows' paths start at `root`."""
        self.look_of = look_of
        self.photo_of = copies.originals(look_of)  # it is the same for the images that look alike
        self.root = root
        self.cache = cache

    def among(self, ours: Sequence[Row], theirs: Sequence[Row]) -> list[Row]:
        """Those of our images that look like one of theirs, without being identical to one."""
        contents = {row.content for row in theirs}
        photos = {self.photo_of[content] for content in contents}
        return [row for row in ours if self.photo_of[row.content] in photos and row.content not in contents]

    def are_many(self, ours: Sequence[Row], theirs: Sequence[Row]) -> bool:
        alike = self.among(ours, theirs)
        if len(alike) > max(A_FEW, SHARE_OF_A_SIDE * min(len(ours), len(theirs))):
            return True
        sizes = Counter(row.label for row in ours)
        losses = Counter(row.label for row in alike)
        return any(lost > max(A_FEW, SHARE_OF_A_CLASS * sizes[label]) for label, lost in losses.items())

    def ask_if_many(self, ours: Sequence[Row], theirs: Sequence[Row], what: str) -> None:
        """`what` says which images look like which. One of their rows may have no path."""
        if not self.are_many(ours, theirs):
            return
        alike = self.among(ours, theirs)
        shown = alike[:: max(1, len(alike) // PAIRS_SHOWN)][:PAIRS_SHOWN]
        nearest = copies.nearest(self._looks(shown), self._looks(theirs))
        content = _picture([shown, [theirs[k] for k in nearest]], self.root)
        path = files.cache_part(self.cache, "pictures") / f"look-alikes-{zlib.crc32(content):08x}.png"
        files.make_once(path, lambda part: _written(part, content))
        offers = [
            Offer("If they are copies, leave them out", {"--look-alikes": ["drop"]}),
            Offer("If they are different images, such as a fixed camera's, keep them", {"--look-alikes": ["keep"]}),
        ]
        raise Ask(f"{len(alike):,} of the {len(ours):,} {what}. {path} shows some pairs, one above the other.", offers)

    def _looks(self, rows: Sequence[Row]) -> list[str]:
        return [self.look_of[row.content] for row in rows]

    def name_those_whose_labels_differ(self, rows: Sequence[Row]) -> None:
        by_photo: dict[str, dict[str, str]] = defaultdict(dict)
        for row in rows:
            if row.label != NO_CLASS:
                by_photo[self.photo_of[row.content]].setdefault(row.label, f"{row.path} ({row.label})")
        clashes = [" and ".join(by_label.values()) for by_label in by_photo.values() if len(by_label) > 1]
        if clashes:
            console.say(f"{len(clashes):,} sets of look-alikes have different labels: {console.join(clashes, 5)}")


def _written(path: Path, content: bytes) -> Path:
    path.write_bytes(content)
    return path


def _picture(lines: list[list[Row]], root: Path) -> bytes:
    sheet = Image.new("RGB", (len(lines[0]) * (TILE + 4), len(lines) * (TILE + CAPTION)), "white")
    for line, rows in enumerate(lines):
        for place, row in enumerate(rows):
            left = place * (TILE + 4)
            top = line * (TILE + CAPTION)
            pixels = decoder.Decoder(TILE).decode(str(root / row.path)).pixels if row.path else None
            caption = "the file is gone" if pixels is None else ascii(row.path)[1:-1][-32:]
            ImageDraw.Draw(sheet).text((left, top + 2), caption, fill="black")
            if pixels is not None:
                sheet.paste(Image.fromarray(pixels), (left, top + CAPTION))
    png = BytesIO()
    sheet.save(png, "PNG")
    return png.getvalue()
