"""Splits whose images are replaced by a fixed network's features, which are stored as images of one pixel.

Under --preset frozen, each domain's features are cached beside its decoded images, and are deleted with them.
"""

import copy
import hashlib
import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nanodg import Error, console, files, networks
from nanodg.backbones import frozen, weights
from nanodg.sources.table import Domain
from nanodg.training import batches, devices

Features = NDArray[np.float32]  # (N, 1, 1, channels)
Embed = Callable[[Tensor], Tensor]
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


def load_trunk(spec: TrunkSpec) -> frozen.Trunk:
    with torch.random.fork_rng(devices=[]):  # a run's random numbers must not depend on whether the cache is warm
        network = networks.backbone(spec.backbone, spec.image_size, 0, pretrained=True)
    weights.load(network, spec.weights)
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
    result = _with_arrays(split, [features] * len(split.arrays))
    result.rows = np.arange(len(split))
    return result


def use_cached(model: nn.Module, splits: batches.Splits, spec: TrunkSpec, device: torch.device) -> None:
    """Replaces the images of every split by the trunk's output, and fits the model's standardisation to it."""
    readers = frozen.readers(model)
    channels = readers[0].trunk.features + readers[0].trunk.style
    for name in "train", "validation", "test", "target", "unlabelled":
        split = getattr(splits, name)
        if split is not None:
            arrays = [_cached(pixels, channels, spec, device) for pixels in split.arrays]
            setattr(splits, name, _with_arrays(split, arrays))
    sample = np.random.default_rng(0).permutation(len(splits.train))[:STANDARDISE_ON]
    x = batches.to_images(splits.train.read(sample), size=1)
    for reader in readers:
        reader.fit(x)


def _with_arrays(split: batches.Split, arrays: list[Features]) -> batches.Split:
    result = copy.copy(split)
    result.arrays = arrays
    result.size = 1
    result.resident = None
    return result


def _cached(pixels: Any, channels: int, spec: TrunkSpec, device: torch.device) -> Features:
    """The features of all of one domain's images. `pixels` maps a file whose name changes when an image does."""
    decoded = Path(pixels.filename)
    path = decoded.with_name(f"{decoded.stem}-{spec.key()}.features")
    image_bytes = 4 * channels
    if path.exists() and path.stat().st_size != len(pixels) * image_bytes:
        path.unlink(missing_ok=True)
    files.make_once(path, lambda part: _complete(part, pixels, image_bytes, spec, device))
    return np.memmap(path, np.float32, "r", shape=(len(pixels), 1, 1, channels))


def _complete(part: Path, pixels: Any, image_bytes: int, spec: TrunkSpec, device: torch.device) -> Path:
    """Writes the features that the file lacks. So a pass that was killed goes on after its last whole batch."""
    everyone = np.arange(len(pixels))
    split = batches.Split([Domain(pixels, everyone, everyone)], [everyone], spec.image_size, numbers=[-1])
    batch_size = batches.scoring_batch_size(spec.image_size, device)
    files.need_space(part.parent, len(pixels) * image_bytes, "caching the features")
    trunk = shared_trunk(spec, device)
    with part.open("ab") as file:
        done = file.tell() // (batch_size * image_bytes) * batch_size
        file.truncate(done * image_bytes)
        for features in extract(trunk, split, everyone[done:], device):
            if not np.isfinite(features).all():
                raise Error(f"{spec.backbone}'s features are not finite; check --weights, or give --precision float32")
            file.write(features.tobytes())
        file.flush()
        os.fsync(file.fileno())
    return part
