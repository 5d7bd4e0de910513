"""The one table that every source of images is read into, and its images once they are decoded."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanodg import Error, console, files
from nanodg.datasets import decoding, names
from nanodg.datasets.pixel_cache import Cached

NO_DOMAIN = "all"  # the one domain of data that has none
NO_CLASS = ""  # the label of an image in an unlabelled domain
PROBLEMS_SHOWN = 10  # files of each kind, in a domain


class Row(NamedTuple):
    path: str  # relative to the table's root, or absolute
    domain: str
    label: str  # the name of its class
    name: str  # it decides the split, so it is the same in every layout and on every machine
    split: str = ""  # "train", "validation" or "test", if the data has a split of its own
    group: str = ""  # images of one patient, object or video
    # These are known once it is decoded.
    digest: str = ""  # a hash of the file
    content: str = ""  # a hash of the pixels


@dataclass
class Table:
    name: str
    source: Path  # the folder or the CSV file
    root: Path
    rows: list[Row]
    bad_rows: list[Row] = field(default_factory=list)  # those that --skip-bad-rows has left out

    @property
    def domains(self) -> list[str]:
        return list(dict.fromkeys(row.domain for row in self.rows))

    @property
    def unlabelled_domains(self) -> list[str]:
        return list(dict.fromkeys(row.domain for row in self.rows if row.label == NO_CLASS))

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
    notes: list[Sequence[Any]]  # the decoder's, for each row

    def fingerprint(self) -> str:
        """A hash of the images' names, contents, labels and given splits. Their folder does not count."""
        lines = defaultdict(list)
        case_counts = len({names.fold(label) for label in self.classes}) < len(self.classes)
        for row in self.rows:
            label = row.label if case_counts else names.fold(row.label)
            line: tuple[str, ...] = (label, names.fold(row.name), row.split, row.digest)
            if row.group:
                line += (row.group,)
            lines[row.domain].append(line)
        digest = hashlib.sha256()
        for domain, domain_lines in lines.items():
            digest.update(ascii((domain, sorted(domain_lines))).encode())
        return digest.hexdigest()[:16]


def decode(table: Table, decoder: decoding.Decoder, cache_folder: Path) -> Decoded:
    """Decodes the images, or finds them in the cache. Unreadable files are dropped, so they change no split."""
    by_domain = defaultdict(list)
    for row in table.rows:
        by_domain[row.domain].append(row)
    caches = {}
    for domain, rows in by_domain.items():
        paths = [os.path.join(table.root, row.path) for row in rows]
        caches[domain] = Cached(table.source.resolve() / domain, paths, decoder, cache_folder)
    _announce(sum(cache.missing_bytes() for cache in caches.values()), cache_folder)

    readable = []
    places = []
    notes = []
    pixels = {}
    for domain, rows in by_domain.items():
        pixels[domain], all_facts = caches[domain].open()
        if not any(facts.digest for facts in all_facts):
            raise Error(f"no image of {domain} in {table.source} can be read; replace them, or give --exclude {domain}")
        problems = defaultdict(list)
        for place, (row, facts) in enumerate(zip(rows, all_facts, strict=True)):
            if facts.problem:
                problems[facts.problem].append(table.root / row.path)
            if facts.digest:
                readable.append(row._replace(digest=facts.digest, content=facts.content))
                notes.append(facts.notes)
                places.append(place)
        if decoder.names_problems:
            _name_problems(problems)

    spelling = _class_spellings(readable)
    readable = [row._replace(label=spelling[row.label]) for row in readable]
    classes = sorted(set(spelling.values()) - {NO_CLASS}, key=lambda label: (names.plain(label), label))
    return Decoded(readable, places, pixels, classes, notes)


def _announce(needed: int, cache_folder: Path) -> None:
    files.need_space(cache_folder, needed, "decoding the images")
    if needed > 0:
        size_text = f"{needed / 1e9:.1f} GB" if needed >= 1e8 else f"{needed / 1e6:.1f} MB"
        console.say(f"decoding the images once, into {size_text} of cache in {cache_folder}")


def _name_problems(paths_by_problem: dict[str, list[Path]]) -> None:
    for problem, paths in paths_by_problem.items():
        for path in paths[:PROBLEMS_SHOWN]:
            console.say(f"{path}: {problem}")
        if len(paths) > PROBLEMS_SHOWN:
            console.say(f"and {len(paths) - PROBLEMS_SHOWN:,} more: {problem}")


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
