"""A run's curves.png."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np

from nanodg.reports import plots

Rows = Sequence[dict[str, Any]]


def png(result: dict[str, Any], rows: Rows) -> bytes:
    """A PNG of the losses and accuracies. Each pair of terms NAME_accuracy and NAME_chance is a discriminator."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    discriminators = [name.removesuffix("_chance") for name in names if name.endswith("_chance")]
    not_losses = [name for name in names if name.endswith(("_accuracy", "_chance")) or name.startswith("setting_")]
    losses = [name for name in names if name != "step" and name not in not_losses]
    count = 3 if discriminators else 2
    title = f"{result['method']} on {result['dataset']}, {result['target'] or 'nothing'} held out"
    png = BytesIO()
    with plots.figure(png, 4.2 * count, 3.4, title) as figure:
        panels = figure.subplots(1, count)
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
            handles, _ = axes.get_legend_handles_labels()
            if handles:
                axes.legend(fontsize=8)
    return png.getvalue()


def _series(rows: Rows, name: str) -> np.ma.MaskedArray[Any, Any]:
    """(rows, heads): a term's values, masked where it has none."""
    values = [np.array(row.get(name), float) for row in rows]  # None becomes NaN
    heads = max(value.size for value in values)
    return np.ma.masked_invalid([np.broadcast_to(value, heads) for value in values])


def _line(axes: Any, rows: Rows, name: str, k: int, label: str) -> None:
    steps = [row["step"] for row in rows]
    values = _series(rows, name)
    if values.count():
        axes.plot(steps, values.mean(1), color=plots.colour(k), marker=plots.marker(k), ms=3, label=label)


def _discriminator_lines(axes: Any, rows: Rows, name: str, k: int) -> None:
    steps = [row["step"] for row in rows]
    accuracy = _series(rows, f"{name}_accuracy")
    heads = accuracy.shape[1]
    label = name
    if heads > 1:
        axes.plot(steps, accuracy, color=plots.colour(k), linewidth=0.5, alpha=min(0.4, 10 / heads))
        label += " (thin: each head)"
    _line(axes, rows, f"{name}_accuracy", k, label)
    chance = _series(rows, f"{name}_chance").mean(1)
    axes.plot(steps, chance, color=plots.colour(k), linestyle=(3 * k, (3, 3)), label=f"{name}: chance")
    axes.set(title="Discriminators beside chance", ylabel="accuracy (%)", ylim=(0, 102))
