"""The table that a training script ends with."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from nanodg.reports import published, tables
from nanodg.runs import opening


def table(folders: Sequence[Path]) -> str:
    """The runs of one command: one method, with each of its targets."""
    results = [opening.read_json(folder / "result.json") for folder in folders]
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
        for row in published.comparable(result):
            heading = "published oracle" if row["selection"] == "oracle" else "published"
            if heading not in columns:
                columns[heading] = [None] * len(results)
                notes.append(f"{heading}: {row['source']}")
            columns[heading][k] = float(row["accuracy"])
    if first["preset"] != "paper" and not own_data:
        notes.append("--preset paper runs the published set-up")

    rows = [["held out", *columns]]
    for k, result in enumerate(results):
        rows.append([result["target"] or "none", *(tables.percent(values[k]) for values in columns.values())])
    if len(results) > 1:
        means = [None if None in values else statistics.fmean(values) for values in columns.values()]
        rows.append(["mean", *(tables.percent(mean) for mean in means)])
    title = f"{first['method']} on {first['dataset']}, preset {first['preset']}, seed {first['seed']}: accuracy (%)"
    curve_files = [f"curves: {folder / 'curves.png'}" for folder in folders]
    return tables.page(title, [rows], notes + curve_files)
