"""The splits of a dataset of image files, such as PACS."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from nanodg import Error, console, data, settings
from nanodg.datasets import benchmarks, catalogue, decoding, names, splitting, table
from nanodg.training import dataset_base
from nanodg.training.batches import Index, Splits


class ImageFiles(dataset_base.Dataset):
    """What the benchmarks and a user's own images have in common."""

    def decode(self, listed: table.Table, decoder: decoding.Decoder) -> table.Decoded:
        images = table.decode(listed, decoder, settings.cache_folder(self.settings))
        if len(images.classes) < 2:
            raise Error(f"{listed.source} has readable images of only one class, {images.classes[0]!r}; add more")
        return images

    @property
    def split_seed(self) -> int | None:
        """The same images are always held out, except in a search."""
        return None if self.settings.draw is None else self.settings.seed

    def with_prior_shift(self, rows: list[table.Row], sides: list[str]) -> list[str]:
        s = self.settings
        return splitting.shift_priors(rows, sides, s.prior_shift, s.seed) if s.prior_shift else sides

    def from_sides(self, images: table.Decoded, sides: list[str], target: str | None, name: str) -> Splits:
        domains = image_domains(images, sides)
        splits = self.assemble(domains, target, name, images.classes, images.fingerprint())
        splits.assignments = list(zip(images.rows, sides, strict=True))
        in_target = self.held_out(target)
        rows = [_to_adapt_to(images, sides, name) for name in in_target]
        splits.unlabelled = self.unlabelled([domains[name] for name in in_target], rows)
        return splits


class Benchmark(ImageFiles):
    """PACS, VLCS, OfficeHome or DomainNet."""

    def __init__(self, s: settings.Shared) -> None:
        super().__init__(s, names.without(catalogue.BENCHMARKS[s.dataset].images, s.exclude))

    @cached_property
    def listed(self) -> table.Table:
        console.say(f"listing the images of {self.settings.dataset}")
        return benchmarks.read(settings.request(self.settings))

    @cached_property
    def images(self) -> table.Decoded:
        return self.decode(self.listed, decoding.Decoder(self.settings.image_size))

    @cached_property
    def is_incomplete(self) -> bool:
        differences = benchmarks.differences(self.settings.dataset, self.images.rows, len(self.images.classes))
        for difference in differences:
            console.say(difference)
        return bool(differences)

    def make_splits(self, target: str | None, saved_sides: Mapping[str, str]) -> Splits:
        s = self.settings
        rows = self.images.rows
        sides = as_saved(rows, saved_sides)
        if sides is None:
            sides = splitting.split(rows, self.held_out(target), s.validation, s.test, s.balances, self.split_seed)
            sides = self.with_prior_shift(rows, sides)
        splits = self.from_sides(self.images, sides, target, self.listed.name)
        splits.differs_from_benchmark = self.is_incomplete
        return splits


def image_domains(images: table.Decoded, sides: list[str]) -> dict[str, data.Domain]:
    """`sides` has each row's side of the split. A target's images are its test part."""
    part_of = {
        "train": data.TRAIN,
        "validation": data.VALIDATION,
        "test": data.TEST,
        "target": data.TEST,
        "dropped": -1,
    }
    number_of = {name: j for j, name in enumerate(images.classes)} | {table.NO_CLASS: -1}
    labels = {name: np.full(len(x), -1) for name, x in images.pixels.items()}
    parts = {name: np.full(len(x), -1) for name, x in images.pixels.items()}
    contents = {name: np.full(len(x), "", object) for name, x in images.pixels.items()}
    for row, place, side in zip(images.rows, images.places, sides, strict=True):
        labels[row.domain][place] = number_of[row.label]
        parts[row.domain][place] = part_of[side]
        contents[row.domain][place] = row.content
    return {name: data.Domain(x, labels[name], parts[name], contents[name]) for name, x in images.pixels.items()}


def as_saved(rows: Sequence[table.Row], saved_sides: Mapping[str, str]) -> list[str] | None:
    """Each row's side in a finished run, if that has them all. The folder above the images may have moved."""
    if not saved_sides:
        return None
    side_of = dict(zip(_below_top(list(saved_sides)), saved_sides.values(), strict=True))
    paths = _below_top([row.path for row in rows])
    if all(path in side_of for path in paths):
        return [side_of[path] for path in paths]
    console.say("the images' paths have changed since this run, so some that it trained on may now count as held out")
    return None


def _below_top(paths: list[str]) -> list[str]:
    top = os.path.commonprefix(paths).rfind("/") + 1
    return [path[top:] for path in paths]


def _to_adapt_to(images: table.Decoded, sides: list[str], target: str) -> Index:
    """The target's images that are not scored, if it has any, as in DomainNet. Otherwise, those that are."""
    own = [i for i, row in enumerate(images.rows) if row.domain == target]
    chosen = [i for i in own if sides[i] == "dropped"] or own
    chosen.sort(key=lambda i: images.rows[i].digest)  # the order of the files would give away their classes
    return np.array([images.places[i] for i in chosen])
