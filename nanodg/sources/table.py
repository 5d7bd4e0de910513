"""The one table that every source of images is read into: a benchmark, a folder or a CSV file."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanodg import Error, console, files
from nanodg.sources import names
from nanodg.sources.cache import Cached

NO_DOMAIN = "all"  # the one domain of data that has none
TRAIN, VALIDATION, TEST = range(3)


class Domain(NamedTuple):
    """One domain's images, split."""

    images: NDArray[Any]  # (N, H, W, C): bytes, or floats in [0, 1]
    labels: NDArray[np.int64]
    parts: NDArray[np.int64]  # TRAIN, VALIDATION or TEST for each image, or -1 to leave it out


class Row(NamedTuple):
    path: str  # relative to the table's root, or absolute
    domain: str
    label: str  # the name of its class
    name: str  # it decides the split, so it is the same in every layout and on every machine
    split: str = ""  # "train", "validation" or "test", if the data has a split of its own
    group: str = ""  # images of one patient, object or video
    digest: str = ""  # of the file, once it is decoded
    content: str = ""  # a hash of the pixels, once it is decoded


@dataclass
class Table:
    name: str
    source: Path  # the folder or the CSV file
    root: Path
    rows: list[Row]
    empty_classes: list[str] = field(default_factory=list)  # class folders without an image

    @property
    def domains(self) -> list[str]:
        return list(dict.fromkeys(row.domain for row in self.rows))

    def exclude(self, excluded: Collection[str]) -> None:
        kept = set(names.without(self.domains, excluded))
        self.rows = [row for row in self.rows if row.domain in kept]


@dataclass
class Decoded:
    """A table's readable images."""

    rows: list[Row]
    places: list[int]  # each row's position in its domain's pixels
    pixels: dict[str, NDArray[np.uint8]]  # for each domain, (files, size, size, 3)
    classes: list[str]
    empty_classes: list[str]

    def fingerprint(self) -> str:
        """A hash of the images' names, contents, labels and given splits. Their folder does not count."""
        lines = defaultdict(list)
        for row in self.rows:
            line: tuple[str, ...] = (names.fold(row.label), names.fold(row.name), row.split, row.digest)
            if row.group:
                line += (row.group,)
            lines[row.domain].append(line)
        digest = hashlib.sha256()
        for domain, domain_lines in lines.items():
            digest.update(ascii((domain, sorted(domain_lines))).encode())
        return digest.hexdigest()[:16]


def decode(table: Table, size: int, cache_folder: Path) -> Decoded:
    """Decodes the images, or finds them in the cache. Unreadable files are dropped, so they change no split."""
    by_domain = defaultdict(list)
    for row in table.rows:
        by_domain[row.domain].append(row)
    caches = {}
    for domain, rows in by_domain.items():
        paths = [os.path.join(table.root, row.path) for row in rows]
        caches[domain] = Cached(table.root, domain, paths, size, cache_folder)
    cache_folder.mkdir(parents=True, exist_ok=True)
    needed = sum(cache.missing_bytes() for cache in caches.values())
    files.need_space(cache_folder, needed, "decoding the images")
    if needed > 0:
        size_text = f"{needed / 1e9:.1f} GB" if needed >= 1e8 else f"{needed / 1e6:.1f} MB"
        console.say(f"decoding the images once, into {size_text} of cache in {cache_folder}")

    readable = []
    places = []
    pixels = {}
    for domain, rows in by_domain.items():
        pixels[domain], hashes = caches[domain].open()
        if not any(digest for digest, _ in hashes):
            raise Error(f"no image of {domain} in {table.source} can be read; replace them, or give --exclude {domain}")
        for place, (digest, content) in enumerate(hashes):
            if digest:
                readable.append(rows[place]._replace(digest=digest, content=content))
                places.append(place)

    spelling = _class_spellings(readable)
    readable = [row._replace(label=spelling[row.label]) for row in readable]
    classes = sorted(set(spelling.values()), key=lambda label: (names.plain(label), label))
    with_images = {names.key(label) for label in classes}
    listed = {*table.empty_classes, *(row.label for row in table.rows)}
    empty = sorted(label for label in listed if names.key(label) not in with_images)
    return Decoded(readable, places, pixels, classes, empty)


def _class_spellings(rows: list[Row]) -> dict[str, str]:
    """The class that each label stands for.

    Labels that differ in letter case or separators are one class, unless two of them stand side by side in a domain.
    """
    places: dict[str, dict[str, set[tuple[str, str]]]] = defaultdict(lambda: defaultdict(set))
    labels = {}
    for label, domain, split in sorted({(row.label, row.domain, row.split) for row in rows}):
        labels[label] = unicodedata.normalize("NFC", label)
        places[names.key(label)][labels[label]].add((domain, split))
    spelling = {}
    for variants in places.values():
        uses = [place for variant_places in variants.values() for place in variant_places]
        side_by_side = len(uses) > len(set(uses))
        for variant in variants:
            spelling[variant] = variant if side_by_side else max(variants)
        listing = " and ".join(repr(variant) for variant in variants)
        if side_by_side:
            console.say(f"{listing} are separate classes, because one domain has more than one of them")
        elif len(variants) > 1:
            console.say(f"{listing} are taken for one class")
    return {label: spelling[normalised] for label, normalised in labels.items()}
