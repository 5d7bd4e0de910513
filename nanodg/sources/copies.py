"""Finds the copies of a photo by its appearance: saved again, in another format, or at another size.

A look is 32 random projections of a thumbnail, so the distance between two looks is about that between the images.
Two images are copies if that distance is small beside their contrast, and also beside the distance to their other
neighbours. The frames of a fixed camera are close too, but they are all about equally close to one another.
"""

import base64
import hashlib
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 16  # of the thumbnail
VALUES = 3 * SIDE**2
PROJECTIONS = 32
SEARCHED = 6  # neighbours are found by the first projections alone, which keeps the search close to linear
NEIGHBOURS = 32  # a photo with half as many different copies is taken for a scene
TOLERANCE = 0.1  # of an image's contrast
ISOLATION = 3.0  # a copy is this many times nearer than the median neighbour
# A hash gives the same signs in every version of NumPy, and runs keep their looks.
_BITS = np.frombuffer(hashlib.shake_256(b"look").digest(VALUES * PROJECTIONS), np.uint8) % 2
SIGNS = (2.0 * _BITS - 1).reshape(VALUES, PROJECTIONS)


def look(image: Image.Image) -> str:
    """An RGB image's contrast and projections, as text. They are too few to show the image."""
    thumbnail = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR), float)
    contrast = math.sqrt(thumbnail.var((0, 1)).mean())
    projections = (thumbnail.ravel() - 128) @ SIGNS / math.sqrt(VALUES * PROJECTIONS)
    return base64.b64encode(np.array([contrast, *projections], "<f2").tobytes()).decode()


def originals(looks: Mapping[str, str]) -> dict[str, str]:
    """`looks` has each image's look by its key. Returns for each key the first key among the image's copies."""
    from scipy.cluster.hierarchy import DisjointSet

    keys = sorted(looks)
    photos = DisjointSet(range(len(keys)))
    if len(keys) > 1:
        numbers = np.frombuffer(b"".join(base64.b64decode(looks[key]) for key in keys), "<f2")
        numbers = numbers.reshape(len(keys), 1 + PROJECTIONS).astype(np.float32)
        for a, b in _pairs(numbers[:, 0], numbers[:, 1:]):
            photos.merge(a, b)
    first: dict[int, str] = {}
    return {key: first.setdefault(photos[i], key) for i, key in enumerate(keys)}


def _pairs(contrasts: NDArray[np.float32], points: NDArray[np.float32]) -> list[tuple[int, int]]:
    from scipy.spatial import KDTree

    searched = points[:, :SEARCHED]
    count = min(NEIGHBOURS + 1, len(points))  # each finds itself too
    _, neighbours = KDTree(searched).query(searched, count, eps=1)  # approximate, which never misses a near one
    distances = np.stack([np.linalg.norm(points[column] - points, axis=1) for column in neighbours.T], 1)
    is_copy = distances < TOLERANCE * contrasts[:, None]
    if len(points) > NEIGHBOURS:
        is_copy &= ISOLATION * distances < np.median(distances, 1, keepdims=True)
    is_copy &= neighbours != np.arange(len(points))[:, None]
    return [(int(a), int(neighbours[a, k])) for a, k in np.argwhere(is_copy)]
