"""Reads a label file's cells in the forms that spreadsheets save, and finds which column holds what."""

import csv
import io
import re
import shlex
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import chardet

from nanodg import Error, console
from nanodg.sources import names

SUFFIXES = (".csv", ".tsv", ".txt")
SEPARATORS = ",;\t| "
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]  # what spreadsheets write
GARBLED = re.compile(r"[^\0-~]{3}|(?<![A-Za-z])[^\0-~]{2}(?![A-Za-z])")  # no Western word is made of accents alone
MAX_BYTES = 2**30
MAX_TITLE_ROWS = 100
Record = tuple[int, list[str]]  # a line number, and that row's cells
# For each role: nanoDG's own names, and then those that count if the file has none of the earlier ones.
USUAL = {
    "path": ["path", "filename filepath file image imagepath imagename imageid img imgpath imgfilename", "id"],
    "class": ["class label", "classname category diagnosis target labels y"],
    "domain": ["domain", "site hospital center centre camera scanner"],
    "split": ["split", "subset partition set"],
    "group": ["group", "groupid patient patientid subject subjectid"],
}
OTHER_KEYS = ("folder", "train", "validation", "test")  # of --columns: where the images are, and a split's values


def read(file: Path, given: dict[str, str]) -> list[Record]:
    """The header, and the rows below it. It is the widest row that names the path's column, by any separator."""
    text = _text(file)
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if lines and all(re.fullmatch(r"[^,;|\t]+\.\w+\s+\d+", line) for _, line in lines):  # as DomainNet lists images
        return [(0, ["path", "class"]), *((number, line.rsplit(maxsplit=1)) for number, line in lines)]
    known = {names.plain(given.get("path", "path")), *" ".join(USUAL["path"]).split()} - {""}
    best = (-1, 0, ",", 0)
    for separator in SEPARATORS:
        for line, cells in islice(_records(file, text[: 2**16], separator, strict=False), MAX_TITLE_ROWS):
            merit = not known.isdisjoint(map(names.plain, cells)), 0 if separator == " " else len(cells)
            if merit > best[:2] and (separator != " " or line == 1):
                best = (*merit, separator, line)
    *_, separator, header_line = best
    return [(line, cells) for line, cells in _records(file, text, separator, strict=True) if line >= header_line]


def _text(file: Path) -> str:
    if file.suffix.lower() not in SUFFIXES:
        raise Error(f"{file} is not a folder or a CSV file; save a spreadsheet as CSV, and unpack an archive")
    if file.stat().st_size > MAX_BYTES:
        raise Error(f"{file} is past the limit of 1 GB; list fewer images")
    content = file.read_bytes()
    name = chardet.detect(content, max_bytes=MAX_BYTES, include_encodings=ENCODINGS, no_match_encoding=None)["encoding"]
    text = content.decode(name) if name else ""
    if not name or (not name.lower().startswith("utf") and GARBLED.search(text)):
        raise Error(f"{file} is not Unicode, and its encoding cannot be told; save it as CSV UTF-8")
    return text


def _records(file: Path, text: str, separator: str, strict: bool) -> Iterator[Record]:
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if strict and reader.line_num > line:  # a cell spans lines, so its quotation marks must be in order
                list(csv.reader(lines[line - 1 : reader.line_num], reader.dialect, strict=True))
            yield line, [cell.strip("\0").strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise Error(f"{file}, line {line}: {error}; look for a quotation mark that is not closed") from error


def parse_flag(words: Collection[str]) -> dict[str, str]:
    """--columns"""
    pairs = [word.partition("=") for word in words]
    for key, equals, _ in pairs:
        if not equals or key not in (*USUAL, *OTHER_KEYS):
            raise Error(f"--columns {key}: give ROLE=NAME, where ROLE is one of {console.join([*USUAL, *OTHER_KEYS])}")
    return {key: value for key, _, value in pairs}


def choose_columns(file: Path, header: list[str], given: dict[str, str], saved: dict[str, str]) -> dict[str, list[int]]:
    """The positions of each role's columns. Only one-hot classes have several. `saved` is a trained run's flag."""
    chosen = {}
    for role in USUAL:
        name = given.get(role, saved.get(role, ""))
        parts = [name] if role != "class" or names.match(name, header) else name.split("+")
        found = [names.match(part, header) for part in parts if part]
        if found and None not in found:
            chosen[role] = [header.index(str(column)) for column in found]
        elif given.get(role):
            raise missing(file, header, f"column {name!r}")
    left_out = [*given, *(role for role in ("split", "group") if saved.get(role) == "")]
    for role in [role for role in USUAL if role not in chosen and role not in left_out]:
        free = [k for k in range(len(header)) if not any(k in taken for taken in chosen.values())]
        fitting = [[k for k in free if names.plain(header[k]) in words.split()] for words in USUAL[role]]
        best = next((positions for positions in fitting if positions), [])
        if len(best) > 1:
            flags = " or ".join("--columns " + shlex.quote(f"{role}={header[k]}") for k in best)
            raise Error(f"{file} has {len(best)} columns for the {role}; give {flags}")
        if best:
            chosen[role] = best
    return chosen


def missing(file: Path, header: list[str], what: str) -> Error:
    listing = console.join((repr(name[:60]) for name in header), 40)
    return Error(f"{file} has no {what}. Its header has {listing}; give --columns path=NAME class=NAME domain=NAME")
