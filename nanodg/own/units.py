"""Which images belong together: those that stay on one side of a split, and those that are one trial.

A group and identical pixels are known, so they always join images. A likeness and neighbouring names are only
suspicions. They join images unless that would make a unit too large to hold out, so a wrong one costs nothing.
"""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from nanodg.datasets import names
from nanodg.datasets.splitting import rank, sharing
from nanodg.datasets.table import Row

Unit = list[int]  # positions in the table
Counts = Counter[Hashable]
SMALL_FAMILY = 8  # images; numbering alone makes families of ten
MOST_COPIES = 20  # a larger set of different images that look alike is a scene, and not one photo


class Units:
    """Some rows of a table. At first, those with the same group or the same pixels are a unit."""

    def __init__(self, rows: Sequence[Row], chosen: Iterable[int]) -> None:
        self.rows = rows
        self.chosen = sorted(chosen, key=lambda i: rank(rows[i]))
        self.unit_of = {i: [i] for i in self.chosen}
        self.class_sizes = self._classes(self.chosen)
        self.sizes = self._sites_and_pairs(self.chosen)
        for members in sharing(self.chosen, lambda i: rows[i].content):
            self.join(members)
        for members in sharing(self.chosen, lambda i: rows[i].group):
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
            if len(parts) == 1 or not _fits(self._classes(members), sizes, _subject_limit):
                continue
            joined = self._classes(i for unit in parts for i in unit)
            largest_part = max(parts, key=len)
            grown = Counter({label: joined[label] for label in joined - self._classes(largest_part)})
            if _fits(grown, sizes, lambda size: max(_subject_limit(size), size // 3)):  # they may link whole groups
                self.join(members)

    def join_neighbours(self) -> None:
        """Images that have no group are joined into blocks of neighbours by name, within each domain."""
        without_group = []
        for unit in self.in_order():
            is_small = _fits(self._sites_and_pairs(unit), self.sizes, _family_limit)
            if is_small:  # a blank frame in every folder would join them all
                without_group += [i for i in unit if not self.rows[i].group]
        for members in sharing(without_group, lambda i: (self.rows[i].domain, self.rows[i].split)):
            name_of = dict(zip(members, _names_without_class([self.rows[i] for i in members]), strict=True))
            members.sort(key=lambda i: name_of[i])
            self._cut(members, [name_of[i] for i in members])

    def _cut(self, members: Unit, sorted_names: list[str]) -> None:
        """Cuts the list where two neighbours share the shortest beginning, until each part is small enough."""
        neighbours = zip(sorted_names, sorted_names[1:], strict=False)
        shared = np.array([len(os.path.commonprefix(both)) for both in neighbours])
        parts = [(0, len(members), 0)]  # start, stop, and what the names share at the cut that made the part
        while parts:
            start, stop, shared_at_cut = parts.pop()
            if stop - start < 2:
                continue
            inside = shared[start : stop - 1]
            stem, _ = os.path.splitext(sorted_names[start])
            if self._is_small(members[start:stop], stem[shared_at_cut : inside.min()]):
                self.join(members[start:stop])
                continue
            places = start + 1 + np.flatnonzero(inside == inside.min())
            cut = int(places[np.abs(places - (start + stop) / 2).argmin()])  # of equal places, the middle one
            parts += [(start, cut, inside.min()), (cut, stop, inside.min())]

    def _is_small(self, block: Unit, own_text: str) -> bool:
        """`own_text` is what these names share, and their neighbours do not. The more it says, the more may join."""
        joined = [i for unit in self.of(block) for i in unit]
        counts = self._sites_and_pairs(joined)
        if not own_text:
            return _fits(counts, self.sizes, _block_limit)
        if own_text.isalnum():  # the 12 of 120.png to 129.png
            return _fits(counts, self.sizes, _family_limit)
        # It ends a word, as the 12_ of patient12_left.png does.
        return _fits(counts, self.sizes, _half) and _fits(self._classes(joined), self.class_sizes, _subject_limit)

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


def _family_limit(size: int) -> int:
    """A tenth, which is all that a side takes. A small family may be half."""
    return max(size // 10, min(SMALL_FAMILY, _half(size)))


def _subject_limit(size: int) -> int:
    """For what seems to be one patient or photo: a fifth, which is all that is held out. A small one may be half."""
    return max(size // 5, min(MOST_COPIES, _half(size)))


def _half(size: int) -> int:
    return (size + 1) // 2


def _names_without_class(rows: Sequence[Row]) -> list[str]:
    """A label file's paths may have class folders too. Without those, one patient's images meet across classes."""
    paths = [names.fold(row.name).split("/") for row in rows]
    labels = [names.fold(row.label) for row in rows]
    if all(label in parts[:-1] for label, parts in zip(labels, paths, strict=True)):
        for label, parts in zip(labels, paths, strict=True):
            parts.remove(label)
    return ["/".join(parts) for parts in paths]


def trials(rows: Sequence[Row], photo_of: Mapping[str, str], by_looks: bool) -> NDArray[np.int64]:
    """A number for each image. The copies and versions of a photo share one, and so do the images of a group."""
    everyone = range(len(rows))
    units = Units([row._replace(content="") for row in rows], everyone)
    related = sharing(everyone, lambda i: rows[i].content) + sharing(everyone, lambda i: _original(rows[i]))
    if by_looks:
        alike = sharing(everyone, lambda i: photo_of[rows[i].content])
        related += [members for members in alike if len({rows[i].content for i in members}) <= MOST_COPIES]
    for members in related:
        if not in_many_groups([rows[i] for i in members]):
            units.join(members)
    return np.array([units.unit_of[i][0] for i in everyone])


def _original(row: Row) -> str:
    """Roboflow names the augmented versions of a photo <photo>.rf.<hash>.jpg."""
    photo, is_version, _ = row.name.partition(".rf.")
    return f"{row.domain}/{row.label}/{photo}" if is_version else ""


def in_many_groups(copies: Sequence[Row]) -> bool:
    """A blank frame or a test card is in three groups or more, and is no sign that they are related."""
    return len({row.group for row in copies} - {""}) > 2
