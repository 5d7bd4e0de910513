"""Domains, splits, and batches of (image, class, domain) on the device.

As a script, fetches a dataset and its weights ahead, for machines without internet:

    python data.py --dataset pacs
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nanodg import _augment, _catalogue, _console, _devices, _digits, _domains, _weights, settings, sources

_Index = NDArray[np.int64]
_RESIDENT_BYTES = 2**28  # of a split that is copied out of the cache; on CUDA, a quarter of the free memory


class Batch(NamedTuple):
    x: Tensor  # (B, 3, size, size), in [0, 1]
    y: Tensor  # (B,) classes
    d: Tensor  # (B,) source domains; -1 for the target


class _Split:
    """Some rows of each domain's images. Small splits move to the device; large ones stream from the cache."""

    def __init__(self, domains: Sequence[_digits.Domain], rows: Sequence[_Index], size: int, source: bool) -> None:
        self.size, self.arrays = size, [domain.images for domain in domains]
        self.rows = np.concatenate(rows)
        self.array = np.repeat(np.arange(len(rows)), [len(r) for r in rows])
        self.y = np.concatenate([domain.labels[r] for domain, r in zip(domains, rows, strict=True)])
        self.d = self.array if source else np.full(len(self), -1)
        self.resident: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def _read(self, index: _Index, pin: bool = False) -> Tensor:
        first = self.arrays[0]
        pixels = np.empty((len(index), *first.shape[1:]), first.dtype)
        for m, array in enumerate(self.arrays):
            here = self.array[index] == m
            pixels[here] = array[self.rows[index[here]]]
        return torch.from_numpy(pixels).pin_memory() if pin else torch.from_numpy(pixels)

    def _pixels(self, indices: Iterable[_Index], device: torch.device) -> Iterator[tuple[_Index, Tensor]]:
        cuda = device.type == "cuda"
        room = torch.cuda.mem_get_info(device)[0] // 4 if cuda else _RESIDENT_BYTES
        if self.resident is None and len(self) * self.arrays[0][:1].nbytes <= room:
            first = self._read(np.arange(1))
            resident = first.new_empty((len(self), *first.shape[1:]), device=device)
            for start in range(0, len(self), 512):  # in parts, so that the host never holds it all
                resident[start : start + 512] = self._read(np.arange(start, min(start + 512, len(self))))
            self.resident = resident
        if self.resident is not None:
            for index in indices:
                yield index, self.resident.index_select(0, _devices.send(torch.from_numpy(index), device))
            return
        # A thread reads the next batch, into pinned memory for CUDA, while this one is in use.
        with ThreadPoolExecutor(1, initializer=(lambda: torch.cuda.set_device(device)) if cuda else None) as pool:
            jobs = ((index, pool.submit(self._read, index, cuda)) for index in indices)
            ahead = next(jobs, None)
            while ahead:
                (index, job), ahead = ahead, next(jobs, None)
                yield index, job.result().to(device, non_blocking=cuda)

    def batches(
        self, indices: Iterable[_Index], device: torch.device, augment: Callable[[Tensor], Tensor] | None = None
    ) -> Iterator[Batch]:
        for index, pixels in self._pixels(indices, device):
            y, d = _devices.send(torch.from_numpy(np.stack([self.y[index], self.d[index]])), device)
            yield Batch(_images(pixels, self.size, augment), y, d)


class _Embedded(_Split):
    """A split with fixed features in place of its images."""

    def __init__(self, split: _Split, embed: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self.size, self.rows, self.y, self.d = split.size, split.rows, split.y, split.d
        self.x = torch.cat([embed(x).cpu() for x, _, _ in _some(split, np.arange(len(split)), device)])

    def batches(self, indices: Iterable[_Index], device: torch.device, augment: object = None) -> Iterator[Batch]:
        for index in indices:
            yield Batch(*(torch.as_tensor(part[index], device=device) for part in (self.x, self.y, self.d)))


def _images(pixels: Tensor, size: int, augment: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """(B, H, W, C) as stored to (B, 3, size, size) as the networks take them."""
    x = pixels.permute(0, 3, 1, 2)
    x = x.float().div_(255) if x.dtype == torch.uint8 else x
    x = x if x.shape[3] == size else F.interpolate(x, size=size, mode="bilinear", antialias=size < x.shape[3])
    return (augment(x) if augment else x).expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


@dataclass(frozen=True)
class _Data:
    name: str
    fingerprint: str
    classes: list[str]
    domains: list[str]  # the sources
    held_out: str | None
    train: _Split
    validation: _Split
    test: _Split  # source images that neither train nor select
    target: _Split | None
    unlabelled: _Split | None  # what an adaptation method may see of the target

    @property
    def counts(self) -> Tensor:
        """(source domains, classes): the number of training images."""
        cells = np.bincount(
            self.train.d * len(self.classes) + self.train.y, None, len(self.domains) * len(self.classes)
        )
        return torch.from_numpy(cells).view(len(self.domains), -1)

    def embedded(self, embed: Callable[[Tensor], Tensor], device: torch.device) -> "_Data":
        """The same, with features for the splits that every evaluation scores."""
        target = self.target and _Embedded(self.target, embed, device)
        return replace(self, validation=_Embedded(self.validation, embed, device), target=target)


def _name(s: settings.Shared) -> str:
    """A folder goes by its last part, and is never mistaken for a benchmark."""
    known = [*settings._FAMILIES, *_catalogue.BENCHMARKS]
    name = Path(s.dataset).expanduser().resolve().name
    return s.dataset if s.dataset in known else f"{name}/" if name in known else name


def _domain_names(s: settings.Shared) -> list[str]:
    if s.dataset in _catalogue.BENCHMARKS:
        return sources._kept(s, _catalogue.BENCHMARKS[s.dataset].images)
    return list(sources._folders(s)) if s.family == "images" else sources._kept(s, _digits.DOMAINS[s.family])


def _targets(s: settings.Shared, names: list[str]) -> list[str | None]:
    """The domains to hold out in turn. None holds out nothing."""
    if s.target is None:
        return ["clean"] if s.family == "transformed" and "clean" in names else [*names] if len(names) > 1 else [None]
    if s.target.lower() == "none" and s.target not in names:
        return [None]
    if s.target in s.exclude:
        raise _console.Error(f"{s.target} is both --target and --exclude; hold out another domain")
    return [sources._choose("--target", s.target, names)]


def _scan(s: settings.Shared) -> tuple[list[str], dict[str, sources._Folder]]:
    """The domains that are not excluded, and their files if they have any."""
    if s.family != "images":
        return _domain_names(s), {}
    if s.dataset in _catalogue.BENCHMARKS:
        _targets(s, _domain_names(s))  # a wrong name should cost no download
    _console.say(f"listing the images of {s.dataset}")
    folders = sources._folders(s)
    return list(folders), folders


def _load(s: settings.Shared, scan: tuple[list[str], dict[str, sources._Folder]] | None = None) -> _Data:
    """The splits for the one target that `s` names."""
    every, folders = scan or _scan(s)
    target = _targets(s, every)[0]
    names = [name for name in every if name != target and (name != "clean" or s.family == "images")]
    if not names:
        raise _console.Error("no source domain is left to train on; give --target none, or --exclude less")
    if s.family == "images":
        domains, classes, fingerprint, digests = _domains.load(s, folders, target)
    else:
        (domains, fingerprint), classes, digests = _digits.load(s, names, target), list("0123456789"), []

    def part(members: list[str], number: int) -> _Split:
        rows = [np.flatnonzero(domains[name].parts == number) for name in members]
        return _Split([domains[name] for name in members], rows, s.image_size, members is names)

    train, validation, test = (part(names, number) for number in (_digits.TRAIN, _digits.VALIDATION, _digits.TEST))
    scored = unlabelled = None
    if target is not None:
        scored, spare = part([target], _digits.TEST), part([target], _digits.TRAIN)
        rows = (spare if len(spare) else scored).rows  # DomainNet has target images to spare
        if digests:  # by content, because the order of the files would tell their classes
            rows = np.array(sorted(rows, key=lambda row: digests[row]))
        unlabelled = _Split([domains[target]], [rows], s.image_size, False)
        unlabelled.y = unlabelled.d
    return _Data(_name(s), fingerprint, classes, names, target, train, validation, test, scored, unlabelled)


def _order(split: _Split, s: settings.Shared, balanced: bool = False) -> Callable[[int], _Index]:
    """The images of each step's batch: a function of the step and the seed alone, so there is no state to save.

    Batches run through one shuffled epoch after another. Balanced ones take from each domain in turn.
    """
    groups = [np.flatnonzero(split.d == m) for m in np.unique(split.d)] if balanced else [np.arange(len(split))]
    batches = -(-len(split) // s.batch_size)

    @lru_cache(2 * len(groups) + 2)
    def shuffled(n: int, *key: int) -> _Index:
        return np.random.default_rng([s.seed, 2, *key]).permutation(n)

    def indices(step: int) -> _Index:
        fixed = s.fixed_batches and not balanced
        batch = shuffled(batches, 1, step // batches)[step % batches] if fixed else step
        position, group = np.divmod(batch * s.batch_size + np.arange(s.batch_size), len(groups))
        index = np.empty(s.batch_size, np.int64)
        for m, members in enumerate(groups):
            epoch, place = np.divmod(position, len(members))
            for e in np.unique(epoch[group == m]).tolist():
                here = (group == m) & (epoch == e)
                index[here] = members[shuffled(len(members), 0, m, e)[place[here]]]
        return index

    return indices


def _training(split: _Split, s: settings.Shared, steps: range, device: torch.device, balanced: bool) -> Iterator[Batch]:
    """This process's share of each batch, augmented as it would be in the whole batch."""
    order, rank, world = _order(split, s, balanced), _devices.rank(), _devices.world()

    def augment(x: Tensor) -> Tensor:
        u = torch.rand(s.batch_size, _augment.DRAWS + _augment.TEXTURE_DRAWS * ("texture" in s.augment), device=device)
        return _augment.apply(x, s.augment, u.tensor_split(world)[rank])

    return split.batches((np.array_split(order(step), world)[rank] for step in steps), device, augment)


def _in_order(split: _Split, device: torch.device) -> Iterator[Batch]:
    """Every image once, over all processes."""
    return _some(split, np.array_split(np.arange(len(split)), _devices.world())[_devices.rank()], device)


def _some(split: _Split, rows: _Index, device: torch.device) -> Iterator[Batch]:
    size = _scoring_size(split.size, device)
    return split.batches((rows[start : start + size] for start in range(0, len(rows), size)), device)


def _scoring_size(image_size: int, device: torch.device) -> int:
    return max(
        1, min(1024 if device.type == "cuda" else 256, 2 ** (23 if device.type == "cuda" else 21) // image_size**2)
    )


def _main(argv: Sequence[str] | None = None) -> None:
    from nanodg import _store  # a method's own preset names its weights

    parser = settings._parser(settings.Shared, list(_store.methods()), __doc__)
    flags: dict[str, Any] = {"method": "conditional"} | vars(parser.parse_args(argv))
    module = _store.module(_store.methods()[flags["method"]])
    s = settings._resolve(module.Settings, module.preset, flags)
    if s.dataset == "domainnet":
        sources._download_domainnet(s)
    data = _load(settings._restore(module.Settings, vars(s) | {"target": s.target or "none"}))
    splits = f"{len(data.train):,} training, {len(data.validation):,} validation and {len(data.test):,} test images"
    print(f"{data.name}: {splits} of {len(data.classes)} classes in {_console.some(data.domains)}")
    for network in _weights.backbones(module.build(s, len(data.classes), len(data.domains)), str(s.weights)):
        print(f"{s.weights}: {_weights.locate(str(s.weights), network._name)}")
        break


if __name__ == "__main__":
    with _console.command():
        _main()
