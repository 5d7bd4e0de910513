"""The table that a training script ends with."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanodg.reports import estimates, published, result, tables
from nanodg.runs import opening

Page = tuple[list[list[str]], list[str]]  # a grid, and its notes


def table(folders: Sequence[Path]) -> str:
    """The runs of one command: one method, with each of its targets."""
    runs = [opening.read_json(folder / "result.json") for folder in folders]
    results = [one for run in runs for one in result.for_each_target(run)]
    first = results[0]
    if first["target"] is None and first["in_domain_accuracy"] is None:
        advice = "No image was kept for a test, so there is no accuracy. evaluate.py RUN --on DATA scores new images."
        return f"{advice}\nrun: {folders[0]}"
    rows, notes = _on_own_data(runs, results) if first["own_data"] else _on_a_benchmark(results)
    rule = "the last weights" if first["validation_accuracy"] is None else "selected on source validation data"
    if first["sees_target"]:
        rule += "; this method saw the target's images, without labels"
    if published.is_web_pretrained(first):
        notes.append(published.WEB_NOTE)
    title = f"{first['method']} on {first['dataset']}, preset {first['preset']}, seed {first['seed']}: accuracy (%)"
    curve_files = [f"curves: {folder / 'curves.png'}" for folder in folders]
    run_folders = [f"run: {folder}" for folder in folders]
    return tables.page(title, [rows], [f"target: {rule}", *notes, *run_folders, *curve_files])


def _on_own_data(runs: list[dict[str, Any]], results: list[dict[str, Any]]) -> Page:
    """A run has a result for each of its targets."""
    targets = [(f"target {run['target']}", run["target_estimate"]) for run in results if run["target"] is not None]
    sources = [(f"in-domain, {run['target'] or 'none'} held out", run["in_domain_estimate"]) for run in runs]
    return estimates.table(targets + sources, "scored on")


def _on_a_benchmark(results: list[dict[str, Any]]) -> Page:
    first = results[0]
    keys = {"in-domain": "in_domain_accuracy", "target": "target_accuracy"}
    notes = ["in-domain: on source images that were not trained on"]
    if first["settings"].get("oracle", True):
        keys["oracle"] = "oracle_target_accuracy"
        notes.append("oracle: the best over training, selected on the target, so not a fair result")
    if first["domain_accuracy"] is not None:
        keys["names the domain"] = "domain_accuracy"
        notes.append("names the domain: how often the model tells which source those images are from")
    columns = {heading: [run[key] for run in results] for heading, key in keys.items()}
    for k, run in enumerate(results):
        for row in published.comparable(run):
            heading = "published oracle" if row["selection"] == "oracle" else "published"
            if heading not in columns:
                columns[heading] = [None] * len(results)
                notes.append(f"{heading}: {row['source']}")
            columns[heading][k] = float(row["accuracy"])
    if first["preset"] != "paper":
        notes.append("--preset paper runs the published set-up")

    rows = [["held out", *columns]]
    for k, run in enumerate(results):
        rows.append([run["target"] or "none", *(tables.percent(values[k]) for values in columns.values())])
    if len(results) > 1:
        means = [None if None in values else statistics.fmean(values) for values in columns.values()]
        rows.append(["mean", *(tables.percent(mean) for mean in means)])
    return rows, notes
