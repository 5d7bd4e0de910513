"""A sheet of sample images by domain and class, with their counts, as the model gets them before augmentation."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nanodg import console
from nanodg.reports import plots
from nanodg.training import batches

TILES_ACROSS = 12
ROWS_PER_PAGE = 15
MAX_PAGES = 20
TILE_INCHES = 1.2
CAPTION = 0.32  # the room above a tile, in tiles


class Cell(NamedTuple):
    domain: str
    label: str
    members: list[tuple[batches.Split, int]]  # each image's split, and its index there


def draw(splits: batches.Splits, path: Path, most_pages: int = MAX_PAGES) -> list[Path]:
    """A row shows one class in each domain, or several classes if they fit. Returns the file of each page."""
    domains = [name for name, _, _ in splits.sizes]
    cells = _cells(splits, domains)
    tiles = 1 if len(cells) > 4 * ROWS_PER_PAGE else min(6, max(1, TILES_ACROSS // len(domains)))
    across = TILES_ACROSS // tiles
    if len(domains) <= across:
        across = min(across // len(domains) * len(domains), len(cells))
    else:  # the domains cannot have a column each, so gaps would only waste room
        cells = [cell for cell in cells if cell.members]
    per_page = across * ROWS_PER_PAGE
    pages = math.ceil(len(cells) / per_page)
    path.parent.mkdir(parents=True, exist_ok=True)
    for earlier in path.parent.glob(f"{path.stem}-page*.png"):
        earlier.unlink()
    written = []
    for page in range(min(pages, most_pages)):
        title = f"{splits.name} at {splits.train.size} pixels, by class and domain"
        if pages > 1:
            title += f" (page {page + 1} of {pages})"
        written.append(path if page == 0 else path.with_stem(f"{path.stem}-page{page + 1}"))
        _page(written[-1], title, cells[page * per_page : (page + 1) * per_page], across, tiles)
    if pages > most_pages > 1:
        console.say(f"the samples stop after {most_pages} pages of {pages}")
    return written


def _cells(splits: batches.Splits, domains: list[str]) -> list[Cell]:
    """Class by class, one for each domain."""
    not_target = [name for name in domains if name not in splits.target_names]
    parts = [(splits.train, splits.domains), (splits.validation, not_target), (splits.test, not_target)]
    target = splits.target or splits.unlabelled
    if target:
        parts.append((target, splits.target_names))
    members = defaultdict(list)
    for split, names in parts:
        for i, (m, j) in enumerate(zip(split.array_of.tolist(), split.y.tolist(), strict=True)):
            members[names[m], j].append((split, i))
    labels = dict(enumerate(splits.classes))
    if target and target is splits.unlabelled:
        labels[-1] = "no label"
    return [Cell(domain, label, members[domain, j]) for j, label in labels.items() for domain in domains]


def _page(path: Path, title: str, cells: list[Cell], across: int, tiles: int) -> None:
    cell_width = tiles + 0.12
    cell_height = 1 + CAPTION
    width = max(across * cell_width, 5)
    height = math.ceil(len(cells) / across) * cell_height
    with plots.figure(path, width * TILE_INCHES, height * TILE_INCHES + 0.4, title) as figure:
        axes = figure.subplots()
        for k, cell in enumerate(cells):
            row, column = divmod(k, across)
            _draw_cell(axes, cell, column * cell_width, row * cell_height + CAPTION, tiles)
        axes.set(xlim=(0, width), ylim=(height, 0))
        axes.set_axis_off()


def _draw_cell(axes: Any, cell: Cell, left: float, top: float, tiles: int) -> None:
    caption = f"{plots.short(cell.label, 18 * tiles)}\n{plots.short(cell.domain, 12 * tiles)}: {len(cell.members):,}"
    axes.text(left, top - 0.02, caption, fontsize=8, va="bottom", in_layout=False)
    chosen = np.random.default_rng(0).permutation(len(cell.members))[:tiles]  # neighbours in a folder may be alike
    for place, k in enumerate(chosen):
        split, i = cell.members[k]
        x = batches.to_images(split.read(np.array([i])), split.size)[0]
        extent = (left + place, left + place + 0.97, top + 0.97, top)
        axes.imshow(x.permute(1, 2, 0).clamp(0, 1).numpy(), extent=extent, in_layout=False)
