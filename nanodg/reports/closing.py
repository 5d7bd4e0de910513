"""The table that a training script ends with."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanodg import SCRIPTS, console, settings
from nanodg.reports import published, result, tables
from nanodg.runs import reading, registry
from nanodg.training import loading

Page = tuple[list[list[str]], list[str]]  # a grid, and its notes
LARGE_CLIP = {"preset": "frozen", "backbone": "vit_large_patch14_clip_quickgelu_224.openai", "image_size": 182}


def table(folders: Sequence[Path], dataset: loading.Dataset, method: str, flags: dict[str, Any]) -> str:
    """The runs of one command: one method, with each of its targets. `method` is its name for sweep.py."""
    runs = [reading.read_json(folder / "result.json") for folder in folders]
    results = [one for run in runs for one in result.for_each_target(run)]
    first = results[0]
    if first["target"] is None and first["in_domain_accuracy"] is None:
        return "\n".join(
            ["No image was kept for a test, so there is no accuracy.", *_to_use(folders[0], method, flags)]
        )
    rows, notes = dataset.results_table(runs) or _on_a_benchmark(results)
    rule = (
        "with the last weights"
        if first["validation_accuracy"] is None
        else "with the checkpoint that was selected on source validation data"
    )
    if first["sees_target"]:
        rule += "; this method saw the target's images, without labels"
    notes = [f"target: on the held-out domain, {rule}", *notes, *_about_film(folders)]
    if published.is_web_pretrained(first):
        notes.append(published.WEB_NOTE)
    method_name = tables.method_name(first["method"])
    title = f"{method_name} on {first['dataset']}, preset {first['preset']}, seed {first['seed']}: accuracy (%)"
    ending = _next_commands(folders[0], first, method, flags) + [f"run: {folder}" for folder in folders]
    return tables.page(title, [rows], [*notes, "", *ending])


def _to_use(folder: Path, method: str, flags: dict[str, Any]) -> list[str]:
    """The commands name this run's folder, so they stay right when there are other runs beside it."""
    own_files = {"method": method.rpartition(":")[0], "backbone": str(flags.get("backbone"))}
    run = [str(folder), *settings.words({name: path for name, path in own_files.items() if path.endswith(".py")})]
    return [
        "To score it on a new site's labelled images, and to export it:",
        f"  {console.python_command(SCRIPTS / 'evaluate.py', [*run, '--on', 'NEW-SITE'])}",
        f"  {console.python_command(SCRIPTS / 'predict.py', [*run, '--export', 'model.pt2'])}",
        f"run: {folder}",
    ]


def _about_film(folders: Sequence[Path]) -> list[str]:
    omegas = [reading.read_log(folder)[-1].get("omega") for folder in folders]
    if None in omegas:
        return []
    omega = statistics.fmean(value or 0 for value in omegas)
    return [f"FiLM changed its inputs by a mean square of {omega:.2g} (omega in log.jsonl; 0 means no change)"]


def _next_commands(folder: Path, run: dict[str, Any], method: str, flags: dict[str, Any]) -> list[str]:
    sweep = SCRIPTS / "sweep.py"
    lines = []
    is_on_a_gpu = reading.read_json(folder / "config.json").get("device_type") == "cuda"
    if is_on_a_gpu and run["dataset"] == "pacs" and run["preset"] == "quick":
        words = [*settings.words({"dataset": "pacs"} | LARGE_CLIP), "--methods", "erm"]
        lines += ["A frozen CLIP ViT-L/14 gives 98% on PACS:", f"  {console.python_command(sweep, words)}"]
    if run["method"] not in tables.PLAIN and run["target"] is not None:
        same_flags = {name: value for name, value in flags.items() if name not in ("method", "fresh")}
        is_as_in_li = run["preset"] == "paper" and registry.methods().get(method) in ("ciddg", "shallow")
        words = [*settings.words(same_flags), "--methods", method, "deep-all" if is_as_in_li else "erm"]
        lines += [
            "To compare this method with ERM, which ignores the domains:",
            f"  {console.python_command(sweep, words)}",
        ]
    return lines


def _on_a_benchmark(results: list[dict[str, Any]]) -> Page:
    first = results[0]
    keys = {"in-domain": "in_domain_accuracy", "target": "target_accuracy"}
    notes = ["in-domain: on test images from the source domains"]
    if first["settings"].get("oracle", True):
        keys["oracle"] = "oracle_target_accuracy"
        notes.append("oracle: the best checkpoint, selected on the target, so not a fair result")
    if first["domain_accuracy"] is not None:
        keys["domain accuracy"] = "domain_accuracy"
        notes.append("domain accuracy: how often the model predicts the right source domain of those images")
    columns = {heading: [run[key] for run in results] for heading, key in keys.items()}
    for k, run in enumerate(results):
        for row in published.comparable(run):
            heading = "published oracle" if row["selection"] == "oracle" else "published"
            if heading not in columns:
                columns[heading] = [None] * len(results)
                notes.append(f"{heading}: {row['source']}")
            columns[heading][k] = float(row["accuracy"])
    if first["preset"] != "paper" and published.has(first["dataset"], first["method"]):
        notes.append("--preset paper runs the published set-up")

    rows = [["held out", *columns]]
    for k, run in enumerate(results):
        rows.append([run["target"] or "none", *(tables.percent(values[k]) for values in columns.values())])
    if len(results) > 1:
        means = [None if None in values else statistics.fmean(values) for values in columns.values()]
        rows.append(["mean", *(tables.percent(mean) for mean in means)])
    return rows, notes
