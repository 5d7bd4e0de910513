"""Reads a CSV file of images into a table, in the forms that spreadsheets save."""

import csv
import io
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from nanodg import Error, console
from nanodg.sources import names
from nanodg.sources.table import NO_DOMAIN, Row, Table

SUFFIXES = (".csv", ".tsv", ".txt")
COLUMNS = {"path": "path", "class": "class", "label": "class", "domain": "domain", "split": "split", "group": "group"}
NO_GROUP = {"-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown"}
SEPARATORS = ",;\t|"
MAX_BYTES = 2**30
MAX_TITLE_ROWS = 100
Record = tuple[int, list[str]]  # a line number, and that row's cells


def read(file: Path) -> Table:
    records = _records_from_header(file, _text(file))
    _, header = next(records)
    columns = _columns(file, header)
    find = _PathFinder(file.parent)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)  # of each domain
    rows: dict[str, tuple[int, Row]] = {}  # by path, with the line number
    for line, cells in records:
        if not any(cells) or [names.plain(cell) for cell in cells] == [names.plain(cell) for cell in header]:
            continue  # an empty row, or the header again where two files were joined
        where = f"{file}, line {line}"
        if any(cells[len(header) :]):
            raise Error(f"{where}: more cells than the header has; put quotes around a value that holds the separator")
        values = {name: cells[position] if position < len(cells) else "" for name, position in columns.items()}
        for name in "path", "class", "domain":
            if values.get(name) == "":
                raise Error(f"{where}: the {name} is empty; fill it in, or delete the row")
        path = find(values["path"])
        if path is None:
            raise Error(
                f"{where}: there is no file {values['path']!r}; give paths relative to {file.parent.absolute()}"
            )
        split = values.get("split", "")
        if split and not names.split_of(split):
            raise Error(f"{where}: unknown split {split!r}; give train, validation or test, or leave it empty")
        domain = unicodedata.normalize("NFC", values.get("domain", NO_DOMAIN))
        spellings[names.key(domain)][domain] += 1
        group = names.key(values.get("group", ""))
        if group in NO_GROUP:
            group = ""
        row = Row(path, names.key(domain), values["class"], path, names.split_of(split) or "", group)
        first_line, first = rows.setdefault(path, (line, row))
        if first != row:
            raise Error(f"{where}: {path} is on line {first_line} too, with other values; delete one of the two rows")
    if not rows:
        raise Error(f"{file} has a header and no rows; add a row for each image")
    domains = {}
    for key, counts in spellings.items():
        domains[key] = max(counts, key=lambda spelling: counts[spelling])  # the commonest
        if len(counts) > 1:
            console.say(f"{' and '.join(repr(spelling) for spelling in counts)} are taken for one domain")
    listed = [row._replace(domain=domains[row.domain]) for _, row in rows.values()]
    listed.sort(key=lambda row: (row.domain, row.path))  # the order of the rows must not change a run
    return Table(file.stem, file, file.parent, listed)


def _text(file: Path) -> str:
    import charset_normalizer

    if file.stat().st_size > MAX_BYTES:
        raise Error(f"{file} is past the limit of 1 GB; list fewer images")
    encodings = ["utf_8", "utf_16", "cp1252"]  # what spreadsheets write
    decoded = charset_normalizer.from_bytes(file.read_bytes(), cp_isolation=encodings, threshold=1).best()
    if decoded is None:
        raise Error(f"{file} is not text; save it as CSV UTF-8")
    return str(decoded)


def _records(file: Path, text: str, separator: str, check_quotes: bool) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            later_lines = [part for cell in cells for part in cell.splitlines()[1:]]
            if check_quotes and any(part.count(separator) >= max(len(cells) - 1, 1) for part in later_lines):
                raise csv.Error("a cell runs on into the rows below")
            yield line, [cell.strip("\0").strip() for cell in cells]
            line = reader.line_num + 1  # a quoted cell may span lines
    except csv.Error as error:
        raise Error(f"{file}, line {line}: {error}; look for a quotation mark that is not closed") from error


def _records_from_header(file: Path, text: str) -> Iterator[Record]:
    """The header is the first row that names the path and the class. The separator is the one that reveals it."""
    for separator in SEPARATORS:
        for count, (_, cells) in enumerate(islice(_records(file, text[: 2**16], separator, False), MAX_TITLE_ROWS)):
            if {"path", "class"} <= {COLUMNS.get(names.plain(cell)) for cell in cells}:
                return islice(_records(file, text, separator, True), count, None)
    first_line = text.strip().partition("\n")[0].strip()[:100]
    raise Error(f"{file} needs a header with the columns path, class (or label) and domain; it starts {first_line!r}")


def _columns(file: Path, header: list[str]) -> dict[str, int]:
    """The position of each column that is used."""
    columns: dict[str, int] = {}
    unused = []
    for position, cell in enumerate(header):
        name = COLUMNS.get(names.plain(cell))
        if name in columns:
            raise Error(f"{file} has two columns for the {name}, {header[columns[name]]!r} and {cell!r}; rename one")
        if name:
            columns[name] = position
        elif cell:
            unused.append(cell)
    if unused:
        console.say(f"{file}: not using {console.join(unused)}; only path, class, domain, split and group are read")
    return columns


class _PathFinder:
    """Finds a listed file, even if the list was typed on Windows, which has other slashes and ignores letter case."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.entries = cache(self._entries)

    def __call__(self, listed: str) -> str | None:
        path = os.path.normpath(listed.replace("\\", "/")).replace("\\", "/")
        if os.path.isfile(os.path.join(self.root, path)):
            return path
        found = ""
        for part in path.split("/"):
            matches = [".."] if part == ".." else self.entries(found).get(names.fold(part), [])
            if len(matches) != 1:
                return None
            found = f"{found}/{matches[0]}" if found else matches[0]
        return found if os.path.isfile(os.path.join(self.root, found)) else None

    def _entries(self, folder: str) -> dict[str, list[str]]:
        by_folded_name: dict[str, list[str]] = {}
        if (self.root / folder).is_dir():
            for name in os.listdir(self.root / folder):
                by_folded_name.setdefault(names.fold(name), []).append(name)
        return by_folded_name
