"""Prints a table of methods by targets as Markdown or CSV, or plots it. In each, a user's names stay text."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nanodg import console
from nanodg.reports import plots

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")  # a spreadsheet would run a cell that starts so
INTERVAL = "95% interval"
STANDARD_ERROR = "standard error"
IMAGES = "(images)"  # the label of a row


class Cell(NamedTuple):
    mean: float
    half_width: float | None  # of the interval
    seeds: int  # 0 for a value that no seed changes, such as chance


class Scores(NamedTuple):
    title: str
    columns: list[str]
    rows: dict[str, list[Cell | None]]
    notes: list[str]
    signed: bool = False  # the cells are differences
    images: list[int] | None = None  # in each column, if the intervals cover their number
    spread: str = INTERVAL  # what a cell's half-width is
    caption: str = ""  # these two are for LaTeX
    label: str = ""

    @property
    def legend(self) -> str:
        form = f"Mean ± {self.spread} (number of seeds)."
        if self.images:
            return f"{form} It covers the seeds and the number of images, and not another site."
        return f"{form} One seed gives no interval."


def cell_text(cell: Cell | None, signed: bool = False) -> str:
    if cell is None:
        return "-"
    text = f"{cell.mean:+.2f}" if signed else f"{cell.mean:.2f}"
    if cell.half_width is not None:
        text += f" ± {cell.half_width:.2f}"
    return f"{text} ({cell.seeds})" if cell.seeds else text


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


def markdown(table: Scores) -> str:
    rows = [["method", *table.columns]]
    for label, cells in table.rows.items():
        rows.append([label, *(cell_text(cell, table.signed) for cell in cells)])
    if table.images:
        rows.append([IMAGES, *(f"{count:,}" for count in table.images)])
    return page(escape_markdown(table.title), [rows], [escape_markdown(note) for note in [table.legend, *table.notes]])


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


def csv_table(table: Scores) -> str:
    parts = ("", " interval" if table.spread == INTERVAL else f" {table.spread}", " seeds")
    rows = [["method", *(name + part for name in table.columns for part in parts), "table"]]
    for label, cells in table.rows.items():
        numbers = [number for cell in cells for number in cell or (None, None, 0)]
        rows.append([label, *("" if number is None else str(round(number, 4)) for number in numbers), table.title])
    if table.images:
        rows.append([IMAGES, *(text for count in table.images for text in (str(count), "", "")), table.title])
    return page(table.title, [rows], table.notes, "csv")


# A plot


def plot(tables: Sequence[Scores], path: Path) -> None:
    """A panel for each table, with a point and its interval for each cell."""
    columns = max(len(table.columns) for table in tables)
    heights = [max(3, 1 + 0.25 * len(table.rows)) for table in tables]
    with plots.figure(path, 6 + 0.8 * columns, sum(heights)) as figure:
        panels = figure.subplots(len(tables), height_ratios=heights, squeeze=False)[:, 0]
        for axes, table in zip(panels, tables, strict=True):
            for k, (label, cells) in enumerate(table.rows.items()):
                points = [(x + 0.6 * ((k + 0.5) / len(table.rows) - 0.5), cell) for x, cell in enumerate(cells) if cell]
                style = dict(fmt=plots.marker(k), color=plots.colour(k), capsize=3, label=plots.short(label, 50))
                errors = [cell.half_width or 0 for _, cell in points]
                axes.errorbar([x for x, _ in points], [cell.mean for _, cell in points], errors, **style)
            axes.set_xticks(range(len(table.columns)), [plots.short(name) for name in table.columns])
            axes.set(title=plots.short(table.title, 90), ylabel=f"{'points' if table.signed else '%'} ± {table.spread}")
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
