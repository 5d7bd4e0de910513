"""Which images belong together: those that stay on one side of a split, and those that are one trial.

A group, identical pixels and the versions of a photo are known, so they always join images. A likeness and neighbouring
names are only suspicions. They join images unless that would make a unit too large to hold out.
"""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nanodg import settings
from nanodg.datasets.splitting import rank, sharing
from nanodg.datasets.table import Row
from nanodg.own import series

Unit = list[int]  # positions in the table
Counts = Counter[Hashable]
MOST_COPIES = 20  # a larger set of different images that look alike is a scene, and not one photo


class Units:
    """Some rows of a table. At first, those with the same pixels, group or original photo are a unit."""

    def __init__(self, rows: Sequence[Row], chosen: Iterable[int]) -> None:
        self.rows = rows
        self.chosen = sorted(chosen, key=lambda i: rank(rows[i]))
        self.unit_of = {i: [i] for i in self.chosen}
        self.class_sizes = self._classes(self.chosen)
        self.sizes = self._sites_and_pairs(self.chosen)
        for key in (lambda i: rows[i].content), (lambda i: rows[i].group), (lambda i: _original(rows[i])):
            for members in sharing(self.chosen, key):
                self.join(members)

    def of(self, members: Iterable[int]) -> list[Unit]:
        """The units that these rows are in, each once."""
        return list({self.unit_of[i][0]: self.unit_of[i] for i in members}.values())

    def join(self, members: Iterable[int]) -> None:
        largest, *others = sorted(self.of(members), key=len, reverse=True)
        for unit in others:
            largest += unit
            for i in unit:
                self.unit_of[i] = largest

    def in_order(self) -> list[Unit]:
        """The units, and the rows of each, by their rank."""
        return sharing(self.chosen, lambda i: self.unit_of[i][0])

    def join_look_alikes(self, photo_of: Mapping[str, str]) -> None:
        """The frames of one fixed camera may be a whole class. Those stay apart, or the class could not be split."""
        sizes = self.class_sizes
        for members in sharing(self.chosen, lambda i: photo_of[self.rows[i].content]):
            parts = self.of(members)
            if len(parts) == 1 or not _fits(self._classes(members), sizes, _photo_limit):
                continue
            joined = self._classes(i for unit in parts for i in unit)
            largest_part = max(parts, key=len)
            grown = Counter({label: joined[label] for label in joined - self._classes(largest_part)})
            if _fits(grown, sizes, lambda size: max(_photo_limit(size), size // 3)):  # they may link whole groups
                self.join(members)

    def join_series(self, found: series.Series) -> None:
        for members in sharing(found, lambda i: (self.rows[i].domain, found[i])):
            self.join(members)

    def join_neighbours(self, chosen: Iterable[int]) -> None:
        """These images are joined into small blocks of neighbours by name, within each domain."""
        for members in sharing(chosen, lambda i: (self.rows[i].domain, self.rows[i].split)):
            name_of = {i: series.name_without_class(self.rows[i]) for i in members}
            members.sort(key=lambda i: name_of[i])
            self._cut(members, [name_of[i] for i in members])

    def _cut(self, members: Unit, sorted_names: list[str]) -> None:
        """Cuts the list where two neighbours share the shortest beginning, until each part is small enough."""
        shared = np.array([len(os.path.commonprefix(both)) for both in pairwise(sorted_names)])
        parts = [(0, len(members))]
        while parts:
            start, stop = parts.pop()
            if stop - start < 2:
                continue
            joined = [i for unit in self.of(members[start:stop]) for i in unit]
            if _fits(self._sites_and_pairs(joined), self.sizes, _block_limit):
                self.join(joined)
                continue
            inside = shared[start : stop - 1]
            places = start + 1 + np.flatnonzero(inside == inside.min())
            cut = int(places[np.abs(places - (start + stop) / 2).argmin()])  # of equal places, the middle one
            parts += [(start, cut), (cut, stop)]

    def _classes(self, members: Iterable[int]) -> Counts:
        return Counter(self.rows[i].label for i in members)

    def _sites_and_pairs(self, members: Iterable[int]) -> Counts:
        chosen = [self.rows[i] for i in members]
        counts: Counts = Counter(row.domain for row in chosen)
        counts.update((row.domain, row.label) for row in chosen)
        return counts


def _fits(counts: Counts, sizes: Counts, limit: Callable[[int], int]) -> bool:
    return all(count <= limit(sizes[cell]) for cell, count in counts.items())


def _block_limit(size: int) -> int:
    """A twentieth, so that each side gets several blocks."""
    return max(size // 20, 1)


def _photo_limit(size: int) -> int:
    """For what seems to be one photo: a fifth, which is all that is held out. A few copies may be half."""
    return max(size // 5, min(MOST_COPIES, (size + 1) // 2))


def trials(rows: Sequence[Row], photo_of: Mapping[str, str], s: settings.Shared) -> NDArray[np.int64]:
    """(rows, 2): each image's trial and its cluster, as numbers.

    The copies and versions of a photo are one trial, and so is a group. A cluster also joins the images of a series.
    """
    everyone = range(len(rows))
    units = Units([row._replace(content="") for row in rows], everyone)
    related = sharing(everyone, lambda i: rows[i].content)
    if s.look_alikes != "keep":
        alike = sharing(everyone, lambda i: photo_of[rows[i].content])
        related += [members for members in alike if len({rows[i].content for i in members}) <= MOST_COPIES]
    for members in related:
        if not in_many_groups([rows[i] for i in members]):
            units.join(members)
    trial_of = [units.unit_of[i][0] for i in everyone]
    if s.series != "kinds":
        units.join_series(series.of(rows))
    cluster_of = [units.unit_of[i][0] for i in everyone]
    return np.stack([cluster_of if s.series == "groups" else trial_of, cluster_of], 1)


def _original(row: Row) -> str:
    """Roboflow names the augmented versions of a photo <photo>.rf.<hash>.jpg."""
    photo, is_version, _ = row.name.partition(".rf.")
    return f"{row.domain}/{row.label}/{photo}" if is_version else ""


def in_many_groups(copies: Sequence[Row]) -> bool:
    """A blank frame or a test card is in three groups or more, and is no sign that they are related."""
    return len({row.group for row in copies} - {""}) > 2
