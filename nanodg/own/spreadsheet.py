"""Reads a label file's cells, in the forms that spreadsheets save."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nanodg import Error, console
from nanodg.datasets import decoding, names

SUFFIXES = (".csv", ".tsv", ".txt")
SEPARATORS = ",;\t| "
MAX_BYTES = 2**30
MAX_TITLE_ROWS = 100
LISTED_IMAGE = re.compile(r"[^,;|\t]+\.\w+\s+\d+")  # <path> <class number>, as DomainNet lists images


class Line(NamedTuple):
    number: int
    cells: list[str]


class Sheet(NamedTuple):
    file: Path
    header: list[str]
    lines: list[Line]  # each has a cell for every column, or more

    def column(self, k: int) -> list[str]:
        return [line.cells[k] for line in self.lines]


class Header(NamedTuple):
    """A row that may be the header."""

    has_known_name: bool
    width: int
    separator: str
    line: Line


def read(file: Path, encoding: str | None, known_names: Collection[str]) -> Sheet:
    """`known_names` are names that a header may have."""
    usual_limit = csv.field_size_limit(MAX_BYTES)  # a cell may hold a report or a mask
    try:
        return _read(file, encoding, known_names)
    finally:
        csv.field_size_limit(usual_limit)


def _read(file: Path, encoding: str | None, known_names: Collection[str]) -> Sheet:
    text = _text(file, encoding)
    filled = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if not filled:
        raise Error(f"{file} is empty; add a header such as path,class,domain, and a row for each image")
    if all(LISTED_IMAGE.fullmatch(line) for _, line in filled):
        return Sheet(file, ["path", "class"], [Line(number, line.rsplit(maxsplit=1)) for number, line in filled])
    candidates = _headers(file, text, known_names)
    header = max(candidates, key=lambda candidate: (candidate.has_known_name, candidate.width))
    if any(decoding.has_image_suffix(cell) for cell in header.line.cells):
        problem = f"{file} has no header, since line {header.line.number} names an image"
        raise Error(f"{problem}; add a header row, such as path,class,domain")
    below = [line for line in _lines(file, text, header.separator, strict=True) if line.number > header.line.number]
    lines = [_padded(line, header.line) for line in below if _holds_data(line, header.line)]
    if not lines:
        raise Error(f"{file} has a header and no rows; add a row for each image")
    return Sheet(file, header.line.cells, lines)


def _text(file: Path, encoding: str | None) -> str:
    import ftfy

    if file.suffix.lower() not in SUFFIXES:
        raise Error(f"{file} is not a folder or a CSV file; save a spreadsheet as CSV, and unpack an archive")
    if file.stat().st_size > MAX_BYTES:
        raise Error(f"{file} is past the limit of 1 GB; list fewer images")
    if encoding:
        try:
            return file.read_bytes().decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise Error(f"cannot read {file} as {encoding}: {error}; give another encoding=NAME") from error
    try:
        text, encoding = ftfy.guess_bytes(file.read_bytes())  # Unicode, or else a Western code page
    except UnicodeError as error:
        raise Error(f"{file} starts as UTF-16, but is cut short or damaged; save it again") from error
    if not encoding.startswith("utf"):
        remedy = "give --columns encoding=NAME, such as cp1250, gbk or shift_jis"
        if re.search("[\x80-\x9f]", text):  # these bytes mean nothing there
            raise Error(f"{file} is not Unicode, nor Windows-1252; {remedy}")
        name = encoding.removeprefix("sloppy-")
        console.say(f"{file} is not Unicode, so it is read as {name}; if names look wrong, {remedy}")
    return text.removeprefix("\ufeff")


def _headers(file: Path, text: str, known_names: Collection[str]) -> Iterator[Header]:
    """The first rows, with each separator."""
    for separator in SEPARATORS:
        rows = 1 if separator == " " else MAX_TITLE_ROWS
        for line in islice(_lines(file, text[: 2**16], separator, strict=False), rows):
            has_known_name = any(names.plain(cell) in known_names for cell in line.cells)
            width = 0 if separator == " " else len(line.cells)  # a title has many words too
            yield Header(has_known_name, width, separator, line)


def _lines(file: Path, text: str, separator: str, strict: bool) -> Iterator[Line]:
    raw_lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(raw_lines, delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if strict and reader.line_num > number:  # a cell spans lines, so its quotation marks must be in order
                list(csv.reader(raw_lines[number - 1 : reader.line_num], reader.dialect, strict=True))
            yield Line(number, [cell.strip("\0").strip() for cell in cells])
            number = reader.line_num + 1
    except csv.Error as error:
        raise Error(f"{file}, line {number}: {error}; look for a quotation mark that is not closed") from error


def _holds_data(line: Line, header: Line) -> bool:
    """The header comes again where two files were joined."""
    text = "".join(line.cells).lower().strip("\ufeff")
    return text not in ("", "".join(header.cells).lower())


def _padded(line: Line, header: Line) -> Line:
    return Line(line.number, line.cells + [""] * (len(header.cells) - len(line.cells)))


def value(cell: str) -> str:
    """1.0 is 1. An id keeps its leading zeros."""
    whole = cell.endswith("0") and re.fullmatch(r"(-?(?:0|[1-9]\d*))(\.0+|,00?)?([eE]\+00)?", cell)
    return whole[1] if whole else cell
