"""What is shown of one run: its closing table, and curves.png."""

import statistics
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from nanodg import plots, published, runs, tables

Rows = Sequence[dict[str, Any]]


def summary(folders: Sequence[Path]) -> str:
    """The runs of one command: one method, with each of its targets."""
    results = [runs.read_json(folder / "result.json") for folder in folders]
    first = results[0]
    own_data = first.get("own_data")
    keys = {"in-domain": "in_domain_accuracy", "target": "target_accuracy", "oracle": "oracle_target_accuracy"}
    if not first["settings"].get("oracle", True):
        del keys["oracle"]
    if own_data:
        keys = {
            "in-domain": "in_domain_accuracy",
            "in-domain, balanced": "balanced_in_domain_accuracy",
            "target": "target_accuracy",
            "target, balanced": "balanced_target_accuracy",
        }
    if first["domain_accuracy"] is not None:
        keys["names the domain"] = "domain_accuracy"
    columns = {heading: [result[key] for result in results] for heading, key in keys.items()}

    rule = "the last weights" if first["validation_accuracy"] is None else "selected on source validation data"
    if first["sees_target"]:
        rule += "; this method saw the target's images, without labels"
    notes = [f"target: {rule}"]
    if own_data:
        notes.append("balanced: the mean over the classes of each one's accuracy")
    if "oracle" in keys:
        notes.append("oracle: the best over training, selected on the target, so not a fair result")
    if published.is_web_pretrained(first):
        notes.append(published.WEB_NOTE)
    for k, result in enumerate(results):
        for table in published.comparable(result):
            heading = "published oracle" if table.selection == "oracle" else "published"
            if heading not in columns:
                columns[heading] = [None] * len(results)
                notes.append(f"{heading}: {table.name}")
            columns[heading][k] = table.accuracy(result["method"], result["target"])
    if first["preset"] != "paper" and not own_data:
        notes.append("--preset paper runs the published set-up")

    rows = [["held out", *columns]]
    for k, result in enumerate(results):
        rows.append([result["target"] or "none", *(_percent(values[k]) for values in columns.values())])
    if len(results) > 1:
        means = [None if None in values else statistics.fmean(values) for values in columns.values()]
        rows.append(["mean", *(_percent(mean) for mean in means)])
    title = f"{first['method']} on {first['dataset']}, preset {first['preset']}, seed {first['seed']}: accuracy (%)"
    curve_files = [f"curves: {folder / 'curves.png'}" for folder in folders]
    return "\n".join([title, "", tables.grid(rows), "", *notes, *curve_files])


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def curves(result: dict[str, Any], rows: Rows) -> bytes:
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
