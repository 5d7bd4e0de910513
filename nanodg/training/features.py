"""Splits whose images are replaced by a fixed network's features, which are stored as images of one pixel.

Under --preset frozen, features are cached by the pixels that they were made from. So an image is passed through a trunk
only once, whatever its file is called, and whichever dataset lists it.
"""

import copy
import hashlib
import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nanodg import Error, console, files, networks
from nanodg.backbones import frozen, weights
from nanodg.training import batches, devices

Features = NDArray[np.float32]  # (N, 1, 1, channels)
Embed = Callable[[Tensor], Tensor]
HASH = np.dtype("S24")  # of an image's pixels, as the table has it
STANDARDISE_ON = 10_000  # training images at most


class TrunkSpec(NamedTuple):
    """All that decides a trunk's output for an image."""

    backbone: str
    image_size: int
    weights: str  # the value of --weights
    sha256: str  # of that file
    dtype: torch.dtype
    code: str = ""  # a hash of the trunk's code

    def key(self) -> str:
        libraries = [version(name) for name in ("torch", "torchvision", "timm")]
        parts = (Path(self.backbone).name, self.image_size, self.sha256, self.dtype, self.code, libraries)
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def load_trunk(spec: TrunkSpec, always_bicubic: bool = False) -> frozen.Trunk:
    with torch.random.fork_rng(devices=[]):  # a run's random numbers must not depend on whether the cache is warm
        network = networks.backbone(spec.backbone, spec.image_size, 0, pretrained=True)
    weights.load(network, spec.weights, always_bicubic=always_bicubic)
    return frozen.Trunk(network, spec.dtype).eval()


@lru_cache(1)
def shared_trunk(spec: TrunkSpec, device: torch.device) -> frozen.Trunk:
    """The runs of one process load it once."""
    trunk = load_trunk(spec)
    devices.move(trunk, device)
    return trunk


def extract(embed: Embed, split: batches.Split, rows: batches.Index, device: torch.device) -> Iterator[Features]:
    """The features of these images of the split, a batch at a time."""
    with console.progress("extracting features", len(rows), unit="image") as bar:
        for batch in batches.for_scoring(split, rows, device):
            with torch.no_grad(), devices.tf32(False):
                features = embed(batch.x)
            yield features.reshape(len(features), 1, 1, -1).cpu().numpy()
            bar.update(len(features))


def in_memory(embed: Embed, split: batches.Split, device: torch.device) -> batches.Split:
    """The split, with features in place of its images."""
    features = np.concatenate(list(extract(embed, split, np.arange(len(split)), device)))
    return _with_features(split, features, np.arange(len(split)))


def use_cached(
    model: nn.Module, splits: batches.Splits, spec: TrunkSpec, cache_folder: Path, device: torch.device
) -> None:
    """Replaces the images of every split by the trunk's output, and fits the model's standardisation to it."""
    readers = frozen.readers(model)
    channels = readers[0].trunk.features + readers[0].trunk.style
    cache = Cache(cache_folder, spec, channels)
    for name in "train", "validation", "test", "target", "unlabelled":
        split = getattr(splits, name)
        if split is not None:
            rows = cache.rows_of(split, device)
            setattr(splits, name, _with_features(split, cache.features(), rows))
    sample = np.random.default_rng(0).permutation(len(splits.train))[:STANDARDISE_ON]
    x = batches.to_images(splits.train.read(sample), size=1)
    for reader in readers:
        reader.fit(x)


def _with_features(split: batches.Split, features: Features, rows: batches.Index) -> batches.Split:
    result = copy.copy(split)
    result.arrays = [features] * len(split.arrays)
    result.rows = rows
    result.size = 1
    result.resident = None
    return result


class Cache:
    """One trunk's features in one file, and the hashes of their images in another. Both only ever grow."""

    def __init__(self, cache_folder: Path, spec: TrunkSpec, channels: int) -> None:
        self.spec = spec
        self.channels = channels
        self.features_file = files.cache_part(cache_folder, "features") / f"{spec.key()}.features"
        self.hashes_file = self.features_file.with_suffix(".hashes")

    def _count(self) -> int:
        """The images that both files hold whole. So a pass that was killed goes on after its last batch."""
        if not self.features_file.exists() or not self.hashes_file.exists():
            return 0
        with_features = self.features_file.stat().st_size // (4 * self.channels)
        return min(with_features, self.hashes_file.stat().st_size // HASH.itemsize)

    def _row_of_each_hash(self) -> dict[bytes, int]:
        count = self._count()
        hashes = np.fromfile(self.hashes_file, HASH, count).tolist() if count else []
        return {content: row for row, content in enumerate(hashes)}

    def features(self) -> Features:
        return np.memmap(self.features_file, np.float32, "r", shape=(self._count(), 1, 1, self.channels))

    def rows_of(self, split: batches.Split, device: torch.device) -> batches.Index:
        """Where the features of the split's images are. Those that are missing are made first."""
        wanted = split.contents.astype(HASH).tolist()
        row_of = self._row_of_each_hash()
        if any(content not in row_of for content in wanted):
            with files.lock(self.features_file):
                row_of = self._row_of_each_hash()  # another job may have added some meanwhile
                missing = {content: i for i, content in enumerate(wanted) if content not in row_of}
                self._add(split, np.array(list(missing.values()), np.int64), device)
                row_of = self._row_of_each_hash()
        return np.array([row_of[content] for content in wanted], np.int64)

    def _add(self, split: batches.Split, rows: batches.Index, device: torch.device) -> None:
        files.need_space(self.features_file.parent, len(rows) * 4 * self.channels, "caching the features")
        trunk = shared_trunk(self.spec, device)
        count = self._count()
        with self.features_file.open("ab") as features_file, self.hashes_file.open("ab") as hashes_file:
            features_file.truncate(count * 4 * self.channels)
            hashes_file.truncate(count * HASH.itemsize)
            done = 0
            for features in extract(trunk, split, rows, device):
                if not np.isfinite(features).all():
                    remedy = "check --weights, or give --precision float32"
                    raise Error(f"{self.spec.backbone}'s features are not finite; {remedy}")
                features_file.write(features.tobytes())
                features_file.flush()
                os.fsync(features_file.fileno())  # a hash must never reach the disk before its features
                batch = rows[done : done + len(features)]
                hashes_file.write(split.contents[batch].astype(HASH).tobytes())
                hashes_file.flush()
                done += len(features)
