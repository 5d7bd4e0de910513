"""The style that all figures share, and a run's curves.png."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np

from nanodg.reports import tables

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers differ too, for when they run out.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
MARKERS = "osD^vP*X<>h"
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
}
Rows = Sequence[dict[str, Any]]


def colour(k: int) -> str:
    return COLOURS[k % len(COLOURS)]


def marker(k: int) -> str:
    return MARKERS[k % len(MARKERS)]


def short(name: str, limit: int = 24) -> str:
    """A user's name for something, cut to fit on an axis."""
    name = name.encode(errors="replace").decode()  # a file name need not be valid Unicode
    if len(name) > limit:
        name = name[: limit - 1] + "…"
    if name.startswith("_"):  # a legend would hide it
        name = " " + name
    return name


@contextmanager
def figure(
    to: Path | IO[bytes], width: float, height: float, title: str | None = None, layout: Any = "constrained"
) -> Iterator[Any]:
    """A figure that is saved when the block ends. It needs no screen, and a $ in a name stays a $."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        result = Figure((width, height), layout=layout)
        if title:
            result.suptitle(short(title, 200), fontsize=11)
        yield result
        result.savefig(to, dpi=110)


def curves(result: dict[str, Any], rows: Rows) -> bytes:
    """A PNG of the losses and accuracies. Each pair of terms NAME_accuracy and NAME_chance is a discriminator."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    discriminators = [name.removesuffix("_chance") for name in names if name.endswith("_chance")]
    rates = ("_accuracy", "_accuracies", "_chance")
    not_losses = [name for name in names if name.endswith(rates) or name.startswith(("setting_", "site_"))]
    losses = [name for name in names if name != "step" and name not in not_losses]
    count = 3 if discriminators else 2
    title = f"{tables.method_name(result['method'])} on {result['dataset']}, {result['target'] or 'nothing'} held out"
    png = BytesIO()
    with figure(png, 4.2 * count, 3.4, title, layout=None) as drawing:  # an automatic layout draws it all twice
        drawing.subplots_adjust(left=0.16 / count, right=0.99, bottom=0.13, top=0.84, wspace=0.24)
        panels = drawing.subplots(1, count)
        for k, name in enumerate(losses):
            _line(panels[0], rows, name, k, name.replace("_", " "))
        panels[0].set(title="Losses", ylabel="mean since the last point")
        _line(panels[1], rows, "validation_accuracy", 0, "source validation")
        _line(panels[1], rows, "target_accuracy", 1, "target (never used)")
        panels[1].axvline(result["selected_step"], color="grey", linestyle=":", label="selected")
        panels[1].set(title="Accuracy", ylabel="%")
        for k, name in enumerate(discriminators):
            _discriminator_lines(panels[2], rows, name, k)
        for axes in panels:
            axes.set_xlabel("step")
            axes.locator_params(nbins=5)
            handles, _ = axes.get_legend_handles_labels()
            if handles:
                axes.legend(fontsize=8)
    return png.getvalue()


def _series(rows: Rows, name: str) -> np.ma.MaskedArray[Any, Any]:
    """(rows, discriminators): a term's values, masked where it has none."""
    values = [np.array(row.get(name), float) for row in rows]  # None becomes NaN
    count = max(value.size for value in values)
    return np.ma.masked_invalid([np.broadcast_to(value, count) for value in values])


def _line(axes: Any, rows: Rows, name: str, k: int, label: str) -> None:
    steps = [row["step"] for row in rows]
    values = _series(rows, name)
    if values.count():
        axes.plot(steps, values.mean(1), color=colour(k), marker=marker(k), ms=3, label=label)


def _discriminator_lines(axes: Any, rows: Rows, name: str, k: int) -> None:
    steps = [row["step"] for row in rows]
    accuracy = _series(rows, f"{name}_accuracy")
    count = accuracy.shape[1]
    label = name
    if count > 1:
        axes.plot(steps, accuracy, color=colour(k), linewidth=0.5, alpha=min(0.4, 10 / count))
        label += " (thin: each class)"
    _line(axes, rows, f"{name}_accuracy", k, label)
    chance = _series(rows, f"{name}_chance").mean(1)
    axes.plot(steps, chance, color=colour(k), linestyle=(3 * k, (3, 3)), label=f"{name}: chance")
    axes.set(title="Discriminators beside chance", ylabel="accuracy (%)", ylim=(0, 102))
