"""Images that look like those of the other side: of the target, or of a finished run.

They may be copies, or new frames of a fixed camera. Only the user knows, so only the user can drop many.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageDraw

from nanodg import files
from nanodg.console import Ask, Offer
from nanodg.datasets import copies, decoding
from nanodg.datasets.table import Row

A_FEW = 2  # images
SHARE_OF_A_SIDE = 0.03
SHARE_OF_A_CLASS = 0.25
PAIRS_SHOWN = 8
TILE = 192  # pixels
CAPTION = 16


def among(ours: Sequence[Row], theirs: Sequence[Row]) -> list[Row]:
    """Those of our images that look like one of theirs, without being identical to one."""
    photos = {row.photo for row in theirs}
    contents = {row.content for row in theirs}
    return [row for row in ours if row.photo in photos and row.content not in contents]


def are_many(ours: Sequence[Row], theirs: Sequence[Row]) -> bool:
    alike = among(ours, theirs)
    if len(alike) > max(A_FEW, SHARE_OF_A_SIDE * min(len(ours), len(theirs))):
        return True
    sizes = Counter(row.label for row in ours)
    losses = Counter(row.label for row in alike)
    return any(lost > max(A_FEW, SHARE_OF_A_CLASS * sizes[label]) for label, lost in losses.items())


def question(ours: Sequence[Row], theirs: Sequence[Row], root: Path, what: str, cache: Path) -> Ask:
    """`what` says which images look like which. The rows' paths start at `root`, and one of theirs may have none."""
    alike = among(ours, theirs)
    shown = alike[:: max(1, len(alike) // PAIRS_SHOWN)][:PAIRS_SHOWN]
    partners = [theirs[k] for k in copies.nearest([row.look for row in shown], [row.look for row in theirs])]
    content = _picture([shown, partners], root)
    path = files.cache_part(cache, "pictures") / f"look-alikes-{zlib.crc32(content):08x}.png"
    files.make_once(path, lambda part: _written(part, content))
    offers = [
        Offer("If they are copies, leave them out", {"--look-alikes": ["drop"]}),
        Offer("If they are different images, such as a fixed camera's, keep them", {"--look-alikes": ["keep"]}),
    ]
    return Ask(f"{len(alike):,} of the {len(ours):,} {what}. {path} shows some pairs, one above the other.", offers)


def _written(path: Path, content: bytes) -> Path:
    path.write_bytes(content)
    return path


def _picture(lines: list[list[Row]], root: Path) -> bytes:
    sheet = Image.new("RGB", (len(lines[0]) * (TILE + 4), len(lines) * (TILE + CAPTION)), "white")
    for line, rows in enumerate(lines):
        for place, row in enumerate(rows):
            left = place * (TILE + 4)
            top = line * (TILE + CAPTION)
            pixels = decoding.decode_file(str(root / row.path), TILE).pixels if row.path else None
            caption = "the file is gone" if pixels is None else ascii(row.path)[1:-1][-32:]
            ImageDraw.Draw(sheet).text((left, top + 2), caption, fill="black")
            if pixels is not None:
                sheet.paste(Image.fromarray(pixels), (left, top + CAPTION))
    png = BytesIO()
    sheet.save(png, "PNG")
    return png.getvalue()
