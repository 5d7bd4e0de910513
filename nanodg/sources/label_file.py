"""Reads a label file, with a row for each image, into a table."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import cache
from pathlib import Path

from nanodg import Error, console
from nanodg.sources import images, names, spreadsheet
from nanodg.sources.table import NO_DOMAIN, Row, Table

NO_VALUE = re.compile(r"|#(N/A|NV|\w+[!?]|DIV/0!)|N/A|n/a|NaN|nan|<NA>|NULL|null")  # as spreadsheets and R write it
NO_GROUP = {"-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown"}
Entry = tuple[int, dict[str, str]]  # a line number, and that row's value for each role


def read(file: Path, flag: Collection[str] = (), saved_flag: Collection[str] = ()) -> Table:
    entries = read_entries(file, flag, saved_flag, needs_class=True)
    first_lines = {entry["class"]: line for line, entry in reversed(entries)}
    for label, line in first_lines.items():
        parts = re.split(r"\s*[;,|]\s*", label)
        if len(parts) > 1 and all(part in first_lines for part in parts):
            raise Error(f"{file}, line {line}: an image has one class, and this row has {label}; keep one")
    split_of = _splits(file, entries, spreadsheet.parse_flag([*saved_flag, *flag]))
    absolute = [os.path.dirname(entry["path"]) for _, entry in entries if os.path.isabs(entry["path"])]
    top = os.path.join(os.path.commonpath(absolute), "") if absolute else ""  # names leave it out, so data may move
    rows: dict[str, tuple[int, Row]] = {}  # by path, with the line number
    for line, entry in entries:
        path = entry["path"]
        group = entry.get("group", "")
        group = "" if NO_VALUE.fullmatch(group) or group.lower() in NO_GROUP else names.key(group)
        split = split_of[entry.get("split", "")]
        row = Row(path, entry["domain"], entry["class"], path.removeprefix(top), split, group)
        first_line, first = rows.setdefault(path, (line, row))
        if first != row:
            raise Error(f"{file}, line {line}: {path} is on line {first_line} too, with other values; delete one row")
    listed = [row for _, row in rows.values()]
    listed.sort(key=lambda row: (row.domain, row.path))  # the order of the rows must not change a run
    return Table(file.stem, file, file.parent, listed)


def read_entries(file: Path, flag: Collection[str], saved_flag: Collection[str], needs_class: bool) -> list[Entry]:
    """Each row in the file's order, with the path of its image from the file's folder."""
    given = spreadsheet.parse_flag(flag)
    saved = spreadsheet.parse_flag(saved_flag)
    found = spreadsheet.read(file, saved | given)
    header = found[0][1] if found else []
    title = "".join(header).lower()  # the header comes again where two files were joined
    records = [(line, cells) for line, cells in found if "".join(cells).lower().strip("\ufeff") not in ("", title)]
    for line, cells in records:
        if any(cells[len(header) :]):
            raise Error(f"{file}, line {line}: more cells than the header has; put quotes around a value with a comma")
        cells += [""] * (len(header) - len(cells))
    chosen = spreadsheet.choose_columns(file, header, given, saved)
    if "path" not in chosen:
        raise spreadsheet.missing(file, header, "column for the path")
    if not records:
        raise Error(f"{file} has a header and no rows; add a row for each image")
    if not needs_class:
        chosen.pop("class", None)
    elif "class" not in chosen:
        free = [k for k, name in enumerate(header) if name and [k] not in chosen.values()]
        values = {k: {_value(cells[k]) for _, cells in records} - {""} for k in free}
        chosen["class"] = [k for k in free if values[k] in ({"0"}, {"1"}, {"0", "1"})]  # the one-hot columns
        if len(chosen["class"]) < 2:
            raise spreadsheet.missing(file, header, "column for the class")
    taken = [f"{role} from {console.join(header[k] for k in positions)}" for role, positions in chosen.items()]
    unused = [name for k, name in enumerate(header) if name and not any(k in used for used in chosen.values())]
    console.say(f"{file}: {'; '.join(taken)}" + (f"; not using {console.join(unused)}" if unused else ""))

    entries = []
    for line, cells in records:
        entry = {role: _value(cells[positions[0]]) for role, positions in chosen.items()}
        if len(chosen.get("class", ())) > 1:
            marked = [header[k] for k in chosen["class"] if _value(cells[k]) == "1"]
            if len(marked) != 1:
                remedy = "correct it, or name the classes' columns with --columns class=A+B+C"
                raise Error(f"{file}, line {line}: an image has one class, and this row marks {len(marked)}; {remedy}")
            entry["class"] = marked[0]
        for role in "path", "class", "domain":
            if role in entry and (NO_VALUE.fullmatch(entry[role]) or (role, entry[role]) == ("class", "NA")):
                raise Error(f"{file}, line {line}: the {role} is {entry[role] or 'empty'}; fill it in, or drop the row")
        entries.append((line, entry))
    _join_domains(entries)
    _find_images(file, Path(given["folder"]).as_posix() if given.get("folder") else "", entries)
    return entries


def _value(cell: str) -> str:
    """1.0 is 1. An id keeps its leading zeros."""
    whole = cell.endswith("0") and re.fullmatch(r"(-?(?:0|[1-9]\d*))(\.0+|,00?)?([eE]\+00)?", cell)
    return whole[1] if whole else cell


def _splits(file: Path, entries: list[Entry], given: dict[str, str]) -> dict[str, str]:
    """The side that each value of the split column stands for."""
    sides = ("train", "validation", "test")
    counts = Counter(entry["split"] for _, entry in entries if entry.get("split"))
    named = {value: side for side in sides if side in given for value in given[side].split("+")}
    if not named and set(counts) == {"0", "1", "2"} and counts["0"] >= 2 * counts["1"]:  # folds would be of one size
        named = dict(zip("012", sides, strict=True))
        console.say(f"{file}: the splits are read as --columns train=0 validation=1 test=2")
    split_of = {value: named.get(value) or names.split_of(value) or "" for value in ["", *counts]}
    for line, entry in entries:
        if entry.get("split") and not split_of[entry["split"]]:
            remedy = "name the values, as in --columns train=0+1 validation=2 test=3, or give --columns split="
            raise Error(f"{file}, line {line}: unknown split {entry['split']!r}; {remedy}")
    return split_of


def _join_domains(entries: list[Entry]) -> None:
    """Gives each domain the commonest of its spellings."""
    spellings = defaultdict(list)
    for typed, _ in Counter(entry.setdefault("domain", NO_DOMAIN) for _, entry in entries).most_common():
        spellings[names.key(typed)].append(typed)
    for alike in spellings.values():
        if len(alike) > 1:
            console.say(f"{' and '.join(repr(typed) for typed in alike)} are taken for one domain")
    for _, entry in entries:
        entry["domain"] = unicodedata.normalize("NFC", spellings[names.key(entry["domain"])][0])


def _find_images(file: Path, folder: str, entries: list[Entry]) -> None:
    """A name is a path from the file's folder. Or else it is the end of one image's path in or below that folder.

    There it may lack its extension, and letter case does not count.
    """
    root = str(file.parent)

    @cache
    def by_name(start: str) -> dict[str, list[tuple[str, str]]]:
        """Each image's folded folder and its path, by its folded name with and without the extension."""
        index = defaultdict(list)
        found = images.walk(Path(root, start)).images if os.path.isdir(os.path.join(root, start)) else {}
        for parts, listed in found.items():
            place = posixpath.join(start, *parts, "")
            folded_place = names.fold(f"/{place}")
            for name in listed:
                for spelling in {names.fold(name), names.fold(name.rpartition(".")[0])}:
                    index[spelling].append((folded_place, place + name))
        return index

    missing = []
    for line, entry in entries:
        path = posixpath.normpath(posixpath.join(folder, entry["path"].replace("\\", "/")))
        fits = [path]
        if not os.path.isfile(os.path.join(root, path)):
            above, _, name = path.rpartition("/")
            start = above if os.path.isabs(path) else folder or "../" * path.count("../")
            end = names.fold(f"/{above.removeprefix(start.rstrip('/'))}/").replace("//", "/")
            fits = [fit for place, fit in by_name(start).get(names.fold(name), []) if place.endswith(end)]
        if len(fits) > 1:
            raise Error(f"{file}, line {line}: {path} fits {fits[0]} and {fits[1]}; choose with --columns folder=PATH")
        if not fits:
            missing.append(f"{path[:200]!r} (line {line})")
        entry["path"] = fits[0] if fits else ""
    if missing:
        count = f"{len(missing):,} of {len(entries):,} images are not in or below {Path(root, folder).absolute()}"
        raise Error(f"{file}: {count}: {console.join(missing, 5)}. Add them, or give --columns folder=PATH")


def among(listing: images.Listing) -> list[str]:
    """The files beside a folder's images that may label them: workbooks, and text whose lines mostly name an image."""
    found = [path for path in listing.other_files if path.lower().endswith((".xlsx", ".xls", ".ods"))]
    texts = [path for path in listing.other_files if path.lower().endswith((*spreadsheet.SUFFIXES, ".jsonl"))]
    known = {name.lower().encode(errors="replace") for listed in listing.images.values() for name in listed if texts}
    with_ids = known | {name.rpartition(b".")[0] for name in known}
    for path in filter(os.path.isfile, texts):
        with open(path, "rb") as file:
            lines = file.read(2**16).replace(b"\0", b"").lower().splitlines()
        wanted = known if path.lower().endswith(".txt") else with_ids  # in a text file, a bare number is no id
        naming = [line for line in lines if not wanted.isdisjoint(re.split(rb'[,;|\t"/\\]+| (?=\d+$)', line))]
        if len(naming) > max(1, len(lines) / 4) and b",confidence" not in lines[0]:  # that is nanoDG's own output
            found.append(path)
    return found
