"""From stored images to batches on the device."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from nanodg import Error, console, data, networks
from nanodg.training import contexts, devices

if TYPE_CHECKING:
    from nanodg.datasets.table import Row

Index = NDArray[np.int64]
Transform = Callable[[Tensor], Tensor]
PREFETCH = 2  # batches
RESIDENT_BYTES = 2**28  # a larger split streams from the cache; on CUDA, the limit is a quarter of the free memory


class Batch(NamedTuple):
    x: Tensor  # (B, 3, size, size), in [0, 1]
    y: Tensor  # (B,) classes
    d: Tensor  # (B,) source domains; -1 for a domain that is not trained on


class Split:
    """Some rows of each domain's images. A small split is copied to the device, and a large one streams."""

    def __init__(
        self, domains: Sequence[data.Domain], rows: Sequence[Index], size: int, numbers: Sequence[int]
    ) -> None:
        """`numbers` has each domain's d: its place among the sources, or -1 if it is not one."""
        self.size = size  # of the images in a batch
        self.arrays = [domain.images for domain in domains]
        # Image i of the split is arrays[array_of[i]][rows[i]].
        self.rows = np.concatenate(rows)
        self.array_of = np.repeat(np.arange(len(rows)), [len(chosen) for chosen in rows])
        self.y = np.concatenate([domain.labels[chosen] for domain, chosen in zip(domains, rows, strict=True)])
        self.d = np.array(numbers, np.int64)[self.array_of]
        hashes = [
            domain.contents[own] for domain, own in zip(domains, rows, strict=True) if domain.contents is not None
        ]
        self.contents = np.concatenate(hashes) if hashes else np.zeros(0)  # generated images have none
        self.resident: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def by_domain(self) -> list["Split"]:
        """A split for each of the domains that this one was made from."""
        if len(self.arrays) == 1:
            return [self]
        parts = []
        for m in range(len(self.arrays)):
            own = self.array_of == m
            part = copy.copy(self)
            part.rows = self.rows[own]
            part.array_of = self.array_of[own]
            part.y = self.y[own]
            part.d = self.d[own]
            part.resident = None
            parts.append(part)
        return parts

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


class Extras:
    """What a kind of dataset adds to a run's records. Digits and benchmarks add nothing, and nanodg/own has more."""

    def check(self) -> None:
        """For Splits.check."""

    def identity(self) -> list[object]:
        """For the name of the run's folder."""
        return []

    def notes(self) -> list[str]:
        """For summary.txt."""
        return []

    def config(self) -> dict[str, Any]:
        """For config.json."""
        return {"pixel_range": None}

    def other_rows(self) -> list[tuple["Row", str]]:
        """For split.csv."""
        return []

    def seen(self) -> dict[str, Any]:
        """For seen.json."""
        return {}

    def estimate(self, logits: NDArray[Any], y: NDArray[Any], is_scored: list[bool]) -> dict[str, Any] | None:
        """For result.json. `is_scored` says which of the dataset's files have these logits."""
        return None


@dataclass
class Splits:
    """The data of one run. Only the labels of `train` are trained on, and only `validation` selects a checkpoint."""

    name: str
    fingerprint: str  # a hash of the images and labels
    classes: list[str]
    domains: list[str]  # the sources
    held_out: str | None  # the target's name, or A+B for several
    all_targets: list[str | None]  # the targets of a full row of results
    train: Split
    validation: Split
    test: Split  # source images that give the in-domain accuracy
    target: Split | None = None
    target_names: list[str] = field(default_factory=list)  # its domains
    unlabelled: Split | None = None  # what an adaptation method may see of the target
    sizes: list[tuple[str, str, list[int]]] = field(default_factory=list)  # each domain, its role and its three parts
    assignments: list[tuple["Row", str]] = field(default_factory=list)  # each file, and its side of the split
    differs_from_benchmark: bool = False  # this copy has other numbers of images or classes
    extras: Extras = field(default_factory=Extras)

    def copy(self) -> "Splits":
        """A copy for one run, which may move its images to a device or replace them by features."""
        result = copy.copy(self)
        for name in "train", "validation", "test", "target", "unlabelled":
            setattr(result, name, copy.copy(getattr(self, name)))
        return result

    def untrained_classes(self) -> list[str]:
        return [name for j, name in enumerate(self.classes) if j not in self.train.y]

    def check(self) -> None:
        """Stops before training if the run would have nothing sound to report."""
        for name, target in self.targets().items():
            if not np.isin(target.y, self.train.y).any():
                examples = console.join((self.classes[j] for j in np.unique(target.y)), 3)
                raise Error(
                    f"no class of the target {name} is in any source, so its accuracy would be 0. It has {examples}. "
                    f"Give the classes the same names at every site, or --exclude {name}. nanoDG does no regression"
                )
        self.extras.check()

    def targets(self) -> dict[str, Split]:
        """The labelled images of each held-out domain."""
        return dict(zip(self.target_names, self.target.by_domain(), strict=True)) if self.target else {}

    @property
    def counts(self) -> Tensor:
        """(source domains, classes): the number of training images."""
        return self.count(np.ones(len(self.train)))

    def count(self, repeats: NDArray[np.float64]) -> Tensor:
        """The same, with each image repeated. It is rounded, but never down to 0."""
        counts = np.zeros((len(self.domains), len(self.classes)))
        np.add.at(counts, (self.train.d, self.train.y), repeats)
        return torch.from_numpy(np.maximum(counts.round(), counts > 0)).long()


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
