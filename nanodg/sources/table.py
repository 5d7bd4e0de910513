"""The one table that every source of images is read into, and its pixels, which are decoded once into a cache."""

import hashlib
import json
import math
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanodg import Error, console, files
from nanodg.sources import decoding, names, pixel_ranges
from nanodg.sources.pixel_ranges import Limits

NO_DOMAIN = "all"  # the one domain of data that has none
TRAIN, VALIDATION, TEST = range(3)
DECODER = b"".join(Path(str(module.__file__)).read_bytes() for module in (decoding, pixel_ranges))
Entry = list[Any]  # of an image: a hash of its file, if it is readable; of its pixels; its extremes; its problem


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
    extremes: Limits | None = None  # of its values, if they have more than 8 bits

    def group_hash(self) -> str:
        """A run's folder keeps this in place of a patient's name."""
        return hashlib.sha256(ascii(self.group).encode()).hexdigest()[:24]


@dataclass
class Table:
    name: str
    source: Path  # the folder or the CSV file
    root: Path
    rows: list[Row]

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

    def extremes(self) -> dict[str, list[Limits]]:
        """Those of the images with more than 8 bits, by domain."""
        found = defaultdict(list)
        for row in self.rows:
            if row.extremes:
                found[row.domain].append(row.extremes)
        return found


def decode(table: Table, size: int, cache_folder: Path, limits: Limits | None = None) -> Decoded:
    """Decodes the images, or finds them in the cache. Unreadable files are dropped, so they change no split."""
    by_domain = defaultdict(list)
    for row in table.rows:
        by_domain[row.domain].append(row)
    caches = {}
    for domain, rows in by_domain.items():
        paths = [os.path.join(table.root, row.path) for row in rows]
        caches[domain] = Cached(table.root.resolve() / domain, paths, size, limits, cache_folder)
    needed = sum(cache.missing_bytes() for cache in caches.values())
    files.need_space(cache_folder, needed, "decoding the images")
    if needed > 0:
        size_text = f"{needed / 1e9:.1f} GB" if needed >= 1e8 else f"{needed / 1e6:.1f} MB"
        console.say(f"decoding the images once, into {size_text} of cache in {cache_folder}")

    readable = []
    places = []
    pixels = {}
    for domain, rows in by_domain.items():
        pixels[domain], entries = caches[domain].open()
        if not any(digest for digest, *_ in entries):
            raise Error(f"no image of {domain} in {table.source} can be read; replace them, or give --exclude {domain}")
        for place, (digest, content, extremes, problem) in enumerate(entries):
            if problem and limits is None:  # the images are always decoded without limits first
                console.say(f"{table.root / rows[place].path}: {problem}")
            if digest:
                readable.append(rows[place]._replace(digest=digest, content=content, extremes=extremes))
                places.append(place)

    spelling = _class_spellings(readable)
    readable = [row._replace(label=spelling[row.label]) for row in readable]
    classes = sorted(set(spelling.values()), key=lambda label: (names.plain(label), label))
    return Decoded(readable, places, pixels, classes)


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


def _stamp(path: str | Path) -> list[int]:
    """Changes when a file does, even if it is replaced by a copy with the same size and time of modification."""
    try:
        stat = os.stat(path)
    except OSError:
        return []
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


class Cached:
    """One domain's images at one size: a file of raw pixels, and an index that is written last."""

    def __init__(self, place: Path, paths: Sequence[str], size: int, limits: Limits | None, cache: Path) -> None:
        self.domain = place.name
        self.paths = paths
        self.size = size
        self.limits = limits
        self.shape = (len(paths), size, size, 3)
        self.key = hashlib.sha256(ascii((str(place), size, limits)).encode()).hexdigest()[:12]
        stamps = hashlib.sha256(DECODER)  # an edit to the decoding changes the pixels too
        for path in paths:
            stamps.update(ascii((os.path.basename(path), _stamp(path))).encode())
        self.file = files.cache_part(cache, "decoded") / f"{self.key}-{stamps.hexdigest()[:20]}.rgb"

    def open(self) -> tuple[NDArray[np.uint8], list[Entry]]:
        """The memory-mapped images, and their entries."""
        entries = self._entries()
        if entries is None:
            with files.lock(self.file.with_name(self.key)):
                entries = self._entries() or self._build()  # another job may have built it meanwhile
        return np.memmap(self.file, np.uint8, "r", shape=self.shape), entries

    def missing_bytes(self) -> int:
        """How much more disk space `open` will take. It deletes the earlier builds."""
        return math.prod(self.shape) - sum(file.stat().st_size for file in self.file.parent.glob(f"{self.key}-*.rgb"))

    def _entries(self) -> list[Entry] | None:
        """None unless the pixels are as they were written."""
        with suppress(OSError, ValueError, TypeError):
            stamp, entries = json.loads(self.file.with_suffix(".json").read_bytes())
            if stamp == _stamp(self.file):
                return list(entries)
        return None

    def _build(self) -> list[Entry]:
        for earlier in self.file.parent.glob(f"{self.key}-*"):
            with suppress(OSError):
                earlier.unlink()
        entries = []
        blank = bytes(self.size**2 * 3)
        try:
            with self.file.open("wb") as file, console.progress(f"decoding {self.domain}", len(self.paths)) as bar:
                for image in decoding.decode(self.paths, self.size, self.limits):
                    pixels = blank if image.pixels is None else image.pixels.tobytes()
                    file.write(pixels)
                    content = hashlib.sha256(pixels).hexdigest()[:24]
                    entries.append([image.digest, content, image.extremes, image.problem])
                    bar.update()
                file.flush()
                os.fsync(file.fileno())
            self.file.with_suffix(".json").write_text(json.dumps([_stamp(self.file), entries]))
        except OSError as error:
            self.file.unlink(missing_ok=True)
            raise Error(f"cannot write {self.file}: {error.strerror}; fix that, or move --cache-dir") from error
        return entries
