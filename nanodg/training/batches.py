"""From stored images to batches on the device: which images each step gets, and how they are read."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from nanodg import console, networks, settings
from nanodg.sources import pixel_ranges, table
from nanodg.sources.table import Domain
from nanodg.training import augment, contexts, devices, distributed

Index = NDArray[np.int64]
Transform = Callable[[Tensor], Tensor]
MAX_PAIR_REPEATS = 30  # --balance-domains draws an image at most this many times as often as its class alone would
PREFETCH = 2  # batches
RESIDENT_BYTES = 2**28  # a larger split streams from the cache; on CUDA, the limit is a quarter of the free memory


class Batch(NamedTuple):
    x: Tensor  # (B, 3, size, size), in [0, 1]
    y: Tensor  # (B,) classes
    d: Tensor  # (B,) source domains; -1 for a domain that is not trained on


class Split:
    """Some rows of each domain's images. A small split is copied to the device, and a large one streams."""

    def __init__(self, domains: Sequence[Domain], rows: Sequence[Index], size: int, numbers: Sequence[int]) -> None:
        """`numbers` has each domain's d: its place among the sources, or -1 if it is not one."""
        self.size = size  # of the images in a batch
        self.arrays = [domain.images for domain in domains]
        # Image i of the split is arrays[array_of[i]][rows[i]].
        self.rows = np.concatenate(rows)
        self.array_of = np.repeat(np.arange(len(rows)), [len(chosen) for chosen in rows])
        self.y = np.concatenate([domain.labels[chosen] for domain, chosen in zip(domains, rows, strict=True)])
        self.d = np.array(numbers, np.int64)[self.array_of]
        self.resident: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def pairs(self) -> Index:
        """For each image, a number for its pair of domain and class."""
        return self.y * len(self.arrays) + self.array_of

    def batches(self, indices: Iterable[Index], device: torch.device, transform: Transform | None) -> Iterator[Batch]:
        """One batch for each array of indices."""
        room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else RESIDENT_BYTES
        if self.resident is None and len(self) * self.arrays[0][:1].nbytes <= room:
            self.resident = self._copy_to(device)
        for index, pixels in self._pixels(indices, device):
            y, d = devices.send(torch.from_numpy(np.stack([self.y[index], self.d[index]])), device)
            yield Batch(to_images(pixels, self.size, transform), y, d)

    def _pixels(self, indices: Iterable[Index], device: torch.device) -> Iterator[tuple[Index, Tensor]]:
        """Each batch's indices, and its stored images on the device."""
        if self.resident is not None:
            for index in indices:
                yield index, self.resident.index_select(0, devices.send(torch.from_numpy(index), device))
            return
        with ThreadPoolExecutor(1) as reader:  # it reads the next batches from the disk while this one trains
            ahead: deque[tuple[Index, Future[NDArray[Any]]]] = deque()
            for index in indices:
                ahead.append((index, reader.submit(self._stored, index)))
                if len(ahead) > PREFETCH:
                    yield _arrived(*ahead.popleft(), device)
            while ahead:
                yield _arrived(*ahead.popleft(), device)

    def read(self, index: Index) -> Tensor:
        """These images as they are stored, (B, H, W, C)."""
        return torch.from_numpy(self._stored(index))

    def _stored(self, index: Index) -> NDArray[Any]:
        pixels = np.empty((len(index), *self.arrays[0].shape[1:]), self.arrays[0].dtype)
        for m, array in enumerate(self.arrays):
            in_this_array = self.array_of[index] == m
            pixels[in_this_array] = array[self.rows[index[in_this_array]]]
        return pixels

    def _copy_to(self, device: torch.device) -> Tensor:
        example = self.read(np.arange(1))
        resident = example.new_empty((len(self), *example.shape[1:]), device=device)
        for start in range(0, len(self), 512):  # in parts, so that the host never holds it all
            stop = min(start + 512, len(self))
            resident[start:stop] = self.read(np.arange(start, stop))
        return resident


def _arrived(index: Index, reading: Future[NDArray[Any]], device: torch.device) -> tuple[Index, Tensor]:
    return index, devices.send(torch.from_numpy(reading.result()), device)


@dataclass
class Splits:
    """The data of one run. Only the labels of `train` are trained on, and only `validation` selects a checkpoint."""

    name: str
    fingerprint: str  # a hash of the images and labels
    classes: list[str]
    domains: list[str]  # the sources
    held_out: str | None  # the target's name
    all_targets: list[str | None]  # the targets of a full row of results
    train: Split
    validation: Split
    test: Split  # source images that give the in-domain accuracy
    target: Split | None = None
    unlabelled: Split | None = None  # what an adaptation method may see of the target
    sizes: list[tuple[str, str, list[int]]] = field(default_factory=list)  # each domain, its role and its three parts
    assignments: list[tuple[table.Row, str]] = field(default_factory=list)  # each file, and its side of the split
    bad_rows: list[table.Row] = field(default_factory=list)  # those that --skip-bad-rows has left out
    pixel_range: pixel_ranges.Range | None = None

    @property
    def counts(self) -> Tensor:
        """(source domains, classes): the number of training images."""
        return self.count(np.arange(len(self.train)))

    def count(self, rows: Index) -> Tensor:
        counts = np.zeros((len(self.domains), len(self.classes)), np.int64)
        np.add.at(counts, (self.train.d[rows], self.train.y[rows]), 1)
        return torch.from_numpy(counts)


def to_images(pixels: Tensor, size: int, transform: Transform | None = None) -> Tensor:
    """From (B, H, W, C) as stored, to (B, 3, size, size) in [0, 1] as the networks take them."""
    x = pixels.permute(0, 3, 1, 2)
    if x.dtype == torch.uint8:
        x = x.float().div_(255)
    if x.shape[3] != size:
        x = F.interpolate(x, size=size, mode="bilinear", antialias=size < x.shape[3])
    if transform:
        x = transform(x)
    if x.shape[1] == 1:  # grey
        x = x.expand(-1, 3, -1, -1)
    return x.contiguous(memory_format=devices.layout(x.device))


def epoch_of(split: Split, s: settings.Shared) -> Index:
    """The indices of one epoch's images, before shuffling. Balancing repeats some of them."""
    repeats = np.ones(len(split), np.int64)
    is_labelled = split.y.min() >= 0  # unlabelled images have the class -1
    if s.balance_classes and is_labelled:
        repeats = class_repeats(split.y)
    if s.balance_domains and is_labelled:
        repeats = np.minimum(pair_repeats(split.pairs), MAX_PAIR_REPEATS * repeats)
    return np.repeat(np.arange(len(split)), repeats)


def class_repeats(y: Index) -> Index:
    """A class is repeated up to the size of the largest, but not past twice the mean size, which keeps epochs short."""
    sizes = np.bincount(y)
    goal = min(sizes.max(), 2 * sizes[sizes > 0].mean())
    return np.maximum(1, np.round(goal / sizes[y])).astype(np.int64)


def pair_repeats(pairs: Index) -> Index:
    """Each pair of domain and class is repeated up to the size of the largest. Then the domain tells no class."""
    sizes = np.bincount(pairs)
    return np.round(sizes.max() / sizes[pairs]).astype(np.int64)


@lru_cache(64)
def _shuffled(n: int, seed: int, *stream: int) -> Index:
    return np.random.default_rng([seed, 2, *stream]).permutation(n)


def _draw(pool: Index, draws: Index, seed: int, stream: int) -> Index:
    """Training runs through the pool in one shuffled epoch after another. These are its draws of these numbers."""
    epochs = draws // len(pool)
    places = draws % len(pool)
    index = np.empty_like(draws)
    for epoch in np.unique(epochs).tolist():
        shuffled = _shuffled(len(pool), seed, 0, stream, epoch)
        index[epochs == epoch] = pool[shuffled[places[epochs == epoch]]]
    return index


def pooled_batch(pool: Index, s: settings.Shared, step: int) -> Index:
    """The indices of a step's images. They depend on the seed alone, so there is no state to save."""
    if s.fixed_batches:  # every epoch repeats the batches of the first, in another order
        per_epoch = math.ceil(len(pool) / s.batch_size)
        step = _shuffled(per_epoch, s.seed, 1, step // per_epoch)[step % per_epoch]
    return _draw(pool, step * s.batch_size + np.arange(s.batch_size), s.seed, 0)


def balanced_batch(pools: list[Index], s: settings.Shared, step: int) -> Index:
    """It takes an image from each domain's pool in turn. Each domain has its own epochs."""
    draws = step * s.batch_size + np.arange(s.batch_size)
    index = np.empty_like(draws)
    for m, pool in enumerate(pools):
        its_turn = draws % len(pools) == m
        index[its_turn] = _draw(pool, draws[its_turn] // len(pools), s.seed, m)
    return index


def order(split: Split, s: settings.Shared, balanced: bool = False) -> Callable[[int], Index]:
    """Returns a function from a step to its batch's indices."""
    pool = epoch_of(split, s)
    if balanced:
        return partial(balanced_batch, [pool[split.d[pool] == m] for m in np.unique(split.d)], s)
    return partial(pooled_batch, pool, s)


def for_training(
    split: Split, s: settings.Shared, steps: range, device: torch.device, balanced: bool = False
) -> Iterator[Batch]:
    """This process's share of each step's batch, augmented."""
    rank = distributed.rank()
    world_size = distributed.world_size()
    indices_of = order(split, s, balanced)

    def transform(x: Tensor) -> Tensor:
        # Every process draws for the whole batch, so the number of processes changes no image.
        draws = torch.rand(s.batch_size, augment.draws_per_image(s.augment), device=device)
        return augment.apply(x, s.augment, draws.tensor_split(world_size)[rank])

    shares = (np.array_split(indices_of(step), world_size)[rank] for step in steps)
    return split.batches(shares, device, transform)


def for_scoring(split: Split, rows: Index, device: torch.device) -> Iterator[Batch]:
    """These images of the split, in order and without augmentation."""
    size = scoring_batch_size(split.size, device)
    indices = (rows[start : start + size] for start in range(0, len(rows), size))
    return split.batches(indices, device, None)


def scoring_batch_size(image_size: int, device: torch.device) -> int:
    most_images = 1024 if device.type == "cuda" else 256
    most_pixels = 2**23 if device.type == "cuda" else 2**21
    return max(1, min(most_images, most_pixels // image_size**2))


def outputs(
    model: nn.Module, split: Split, rows: Index, device: torch.device
) -> Iterator[tuple[Batch, networks.Output]]:
    """Runs the model on these images of the split, a batch at a time."""
    means = {}  # for a model that needs a context: each domain's mean z over all of its images in the split
    if networks.needs(model) == "context":
        for m in np.unique(split.d).tolist():
            in_domain = for_scoring(split, np.flatnonzero(split.d == m), device)
            means[m] = contexts.mean_z(model, (batch.x for batch in in_domain))
    with console.progress("scoring", len(rows), unit="image") as bar:
        for batch in for_scoring(split, rows, device):
            if not means:
                yield batch, model(batch.x, batch.d)
            else:
                z = torch.stack([means[m] for m in batch.d.tolist()])
                yield batch, model(batch.x, z=z.to(device))
            bar.update(len(batch.x))
