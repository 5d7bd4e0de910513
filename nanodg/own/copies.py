"""Finds the images that look alike, as a photo does when it is saved again, in another format, or at another size.

A look is 32 random projections of a thumbnail, so the distance between two looks is about that between the images.
Two images look alike if that distance is small beside their contrast. The frames of a fixed camera do too, so a
likeness is only a suspicion: units.py and look_alikes.py say what follows from it.
"""

import base64
import hashlib
import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 16  # of the thumbnail
VALUES = 3 * SIDE**2
PROJECTIONS = 32
SEARCHED = 6  # neighbours are found by the first projections alone, which keeps the search close to linear
NEIGHBOURS = 32
TOLERANCE = 0.2  # of an image's contrast; small JPEG copies of line drawings need this much
# A hash gives the same signs in every version of NumPy, and runs keep their looks.
_BITS = np.frombuffer(hashlib.shake_256(b"look").digest(VALUES * PROJECTIONS), np.uint8) % 2
SIGNS = (2.0 * _BITS - 1).reshape(VALUES, PROJECTIONS)
BRIGHTER = (SIGNS.sum(0) / np.linalg.norm(SIGNS.sum(0))).astype(np.float32)  # how a brighter image's look differs


def look(image: Image.Image) -> str:
    """An RGB image's contrast and projections, as text. They are too few to show the image."""
    thumbnail = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR), float)
    contrast = math.sqrt(thumbnail.var((0, 1)).mean())
    projections = (thumbnail.ravel() - 128) @ SIGNS / math.sqrt(VALUES * PROJECTIONS)
    return base64.b64encode(np.array([contrast, *projections], "<f2").tobytes()).decode()


def _read(looks: Sequence[str]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The contrasts (N,) and the projections (N, PROJECTIONS)."""
    content = b"".join(base64.b64decode(text) for text in looks)
    numbers = np.frombuffer(content, "<f2").reshape(len(looks), 1 + PROJECTIONS).astype(np.float32)
    contrasts = numbers[:, 0]
    points = numbers[:, 1:]
    # Brightness is taken out, since JPEG greys a drawing's paper by more than its thin lines weigh in a thumbnail.
    brightness = points @ BRIGHTER
    return contrasts, points - brightness[:, None] * BRIGHTER


def originals(looks: Mapping[str, str]) -> dict[str, str]:
    """`looks` has each image's look by its key. Returns for each key the first key among the image's look-alikes."""
    from scipy.cluster.hierarchy import DisjointSet
    from scipy.spatial import KDTree

    keys = sorted(looks)
    contrasts, points = _read([looks[key] for key in keys])
    searched = points[:, :SEARCHED]
    ranks = range(1, min(NEIGHBOURS + 1, len(keys)) + 1)  # each finds itself too
    _, neighbours = KDTree(searched).query(searched, ranks, eps=1)  # approximate, which seldom misses a near one
    photos = DisjointSet(range(len(keys)))
    for column in neighbours.T:
        distances = np.linalg.norm(points[column] - points, axis=1)
        for i in np.flatnonzero(distances < TOLERANCE * contrasts):
            photos.merge(int(i), int(column[i]))
    first: dict[int, str] = {}
    return {key: first.setdefault(photos[i], key) for i, key in enumerate(keys)}


def nearest(looks: Sequence[str], others: Sequence[str]) -> list[int]:
    """For each look, the position of the nearest among the others."""
    _, points = _read(looks)
    _, other_points = _read(others)
    return [int(np.linalg.norm(other_points - point, axis=1).argmin()) for point in points]
