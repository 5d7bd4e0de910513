"""A table of methods by targets, as Markdown, as CSV or as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanodg.reports import plots, tables

INTERVAL = "95% interval"
STANDARD_ERROR = "standard error"
IMAGES = "(images)"  # the label of a row


class Cell(NamedTuple):
    mean: float
    half_width: float | None  # of the interval, or its longer side
    seeds: int  # 0 for a value that no seed changes, such as chance
    bounds: tuple[float, float] | None = None  # of an interval that may be lopsided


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
    backbones: dict[str, str] | None = None  # of each row, if they differ

    @property
    def headings(self) -> list[str]:
        """Of the columns that name a row."""
        return ["method", "backbone"] if self.backbones else ["method"]

    def names(self, label: str) -> list[str]:
        """A row's cells in those columns. The backbone moves out of the label, into a column of its own."""
        if not self.backbones:
            return [label]
        backbone = self.backbones.get(label, "")
        return [label.replace(f" ({backbone})", "", 1).replace(f"({backbone}, ", "(", 1), backbone]

    @property
    def legend(self) -> str:
        if self.images:
            return "Mean, 95% interval (number of seeds). It covers other seeds and images, but not another site."
        seeds = {cell.seeds for cells in self.rows.values() for cell in cells if cell and cell.seeds}
        if seeds <= {1}:
            return "Each cell is one seed, which gives no interval."
        return f"Mean ± {self.spread} (number of seeds). It covers other seeds, but not other images or domains."


def cell_text(cell: Cell | None, signed: bool = False) -> str:
    if cell is None:
        return "-"
    text = f"{cell.mean:+.2f}" if signed else f"{cell.mean:.2f}"
    if cell.bounds:
        text += ", {:.0f} to {:.0f}".format(*cell.bounds)
    elif cell.half_width is not None:
        text += f" ± {cell.half_width:.2f}"
    return f"{text} ({cell.seeds})" if cell.seeds else text


def markdown(table: Scores) -> str:
    rows = [[*table.headings, *table.columns]]
    for label, cells in table.rows.items():
        rows.append([*table.names(label), *(cell_text(cell, table.signed) for cell in cells)])
    if table.images:
        rows.append([*table.names(IMAGES), *(f"{count:,}" for count in table.images)])
    return tables.page(
        tables.escape_markdown(table.title),
        [rows],
        [tables.escape_markdown(note) for note in [table.legend, *table.notes]],
    )


def csv_table(table: Scores) -> str:
    parts = ["", " interval" if table.spread == INTERVAL else f" {table.spread}", " seeds"]
    if table.images:
        parts += [" low", " high"]
    rows = [[*table.headings, *(name + part for name in table.columns for part in parts), "table"]]
    for label, cells in table.rows.items():
        numbers = [number for cell in cells for number in _numbers(cell)[: len(parts)]]
        texts = ["" if number is None else str(round(number, 4)) for number in numbers]
        rows.append([*table.names(label), *texts, table.title])
    if table.images:
        blanks = [""] * (len(parts) - 1)
        texts = [text for count in table.images for text in (str(count), *blanks)]
        rows.append([*table.names(IMAGES), *texts, table.title])
    return tables.page(table.title, [rows], table.notes, "csv")


def _numbers(cell: Cell | None) -> list[float | None]:
    if cell is None:
        return [None, None, 0, None, None]
    return [cell.mean, cell.half_width, cell.seeds, *(cell.bounds or (None, None))]


def plot(all_scores: Sequence[Scores], path: Path) -> None:
    """A panel for each table, with a point and its interval for each cell."""
    columns = max(len(table.columns) for table in all_scores)
    heights = [max(3, 1 + 0.25 * len(table.rows)) for table in all_scores]
    with plots.figure(path, 6 + 0.8 * columns, sum(heights)) as figure:
        panels = figure.subplots(len(all_scores), height_ratios=heights, squeeze=False)[:, 0]
        for axes, table in zip(panels, all_scores, strict=True):
            for k, (label, cells) in enumerate(table.rows.items()):
                points = [(x + 0.6 * ((k + 0.5) / len(table.rows) - 0.5), cell) for x, cell in enumerate(cells) if cell]
                style = dict(fmt=plots.marker(k), color=plots.colour(k), capsize=3, label=plots.short(label, 50))
                errors = np.array([_sides(cell) for _, cell in points]).reshape(-1, 2).T
                axes.errorbar([x for x, _ in points], [cell.mean for _, cell in points], errors, **style)
            axes.set_xticks(range(len(table.columns)), [plots.short(name) for name in table.columns])
            axes.set(title=plots.short(table.title, 90), ylabel=f"{'points' if table.signed else '%'} ± {table.spread}")
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _sides(cell: Cell) -> tuple[float, float]:
    """How far the interval reaches below the mean, and above it."""
    if cell.bounds:
        return max(cell.mean - cell.bounds[0], 0), max(cell.bounds[1] - cell.mean, 0)
    return cell.half_width or 0, cell.half_width or 0
