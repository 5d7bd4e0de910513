"""Prints tables as Markdown or CSV. In both, a user's names stay text."""

import csv
import io
import re
from collections.abc import Sequence

from nanodg import console

PLAIN = ("unconditional", "deep-all")
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")  # a spreadsheet would run a cell that starts so


# Markdown


def escape_markdown(text: str) -> str:
    text = " ".join(text.split())
    special = r"[\\`*\[\]<>|&$~#]"
    underscore_at_edge_of_word = r"(?<![^\W_])_|_(?![^\W_])"  # inside a word, an underscore has no meaning
    return re.sub(f"{special}|{underscore_at_edge_of_word}", r"\\\g<0>", text)


def grid(rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table that also reads well in a terminal. The first row is the header."""
    escaped = [[escape_markdown(text) for text in row] for row in rows]
    widths = [max(3, *(len(text) for text in column)) for column in zip(*escaped, strict=True)]
    rule = [":".ljust(widths[0], "-")] + [":".rjust(width, "-") for width in widths[1:]]
    lines = []
    for row in [escaped[0], rule, *escaped[1:]]:
        cells = [text.rjust(width) for text, width in zip(row, widths, strict=True)]
        cells[0] = row[0].ljust(widths[0])
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def page(title: str, grids: Sequence[Sequence[Sequence[str]]], notes: Sequence[str], form: str = "markdown") -> str:
    """Every printed report: a title, some grids and their notes. As CSV, only the grids go to standard output."""
    if form == "markdown":
        return "\n\n".join([title, *(grid(rows) for rows in grids), "\n".join(notes)]).strip()
    for note in notes:
        console.say(note)
    return "\n\n".join(_csv_grid(rows) for rows in grids)


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


# CSV


def escape_csv(text: str) -> str:
    is_number = re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", text)
    return "'" + text if FORMULA.match(text) and not is_number else text


def escape_path(path: str) -> str:
    """A spreadsheet does not run ./=1+1.png, and it is still a path."""
    return "./" + path if FORMULA.match(path) else path


def _csv_grid(rows: Sequence[Sequence[str]]) -> str:
    """The first row and the first column hold names. The other cells hold values."""
    header, *body = rows
    lines = [csv_line([escape_csv(name) for name in header])]
    for name, *values in body:
        lines.append(csv_line([escape_csv(name), *(_csv_value(value) for value in values)]))
    return "\n".join(lines)


def _csv_value(text: str) -> str:
    return "" if text == "-" else escape_csv(text)


def csv_line(cells: Sequence[object]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(cells)  # with its default line ending, it quotes both \r and \n
    return line.getvalue().removesuffix("\r\n")


def method_name(method: str) -> str:
    """The two papers call the plain classifier `unconditional` and `deep-all`. Tables call it ERM."""
    return "ERM" if method in PLAIN else method
