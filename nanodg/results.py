"""The results of many runs: reading them, deciding which may share a table or a row, and naming the rows."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from nanodg import Error, runs, settings

Result = dict[str, Any]  # result.json, with the run's "folder" and "config"
T = TypeVar("T")


def read(paths: Iterable[str | Path]) -> list[Result]:
    """Each finished run at or below these paths, once, however many copies of it there are."""
    found = {}
    for path in paths:
        for folder in runs.finished(path):
            run = runs.read_json(folder / "result.json")
            run["folder"] = folder
            run["config"] = runs.read_json(folder / "config.json") if (folder / "config.json").exists() else {}
            with runs.reading(folder / "result.json"):
                for key in "validation_accuracy", "in_domain_accuracy", "target_accuracy":
                    float(run[key] or 0)  # raises if the file is damaged
                found[data_key(run), recipe(run), run["target"], int(run["seed"])] = run
    return list(found.values())


def group(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def data_key(run: Result) -> tuple[object, ...]:
    """Equal for runs that may share a table. Image files are identified by their fingerprint, whatever their path."""
    digit_set = run["dataset"] if run["dataset"] in settings.DIGIT_SETS else None
    excluded = tuple(run["settings"].get("exclude", ()))
    return digit_set, run["fingerprint"], excluded, run["target"] is None


def recipe(run: Result) -> str:
    """Equal for runs that may share a row: they differ in target and seed alone."""
    return json.dumps(run["settings"], sort_keys=True)


def targets(found: list[Result]) -> list[str | None]:
    """The targets that have a run, in the dataset's order."""
    with_a_run = [run["target"] for run in found]
    in_order = dict.fromkeys([*found[0]["targets"], *with_a_run])
    return [target for target in in_order if target in with_a_run]


def by_label(found: list[Result], show_settings: bool = True) -> dict[str, list[Result]]:
    """The runs of each row, by the row's label. Without `show_settings`, a method's settings share one row."""
    groups = group(found, recipe)
    examples = [members[0] for members in groups]
    rows: dict[str, list[Result]] = defaultdict(list)
    for members in groups:
        rows[label(members[0], examples if show_settings else [])] += members
    return dict(sorted(rows.items()))


def label(run: Result, others: list[Result]) -> str:
    """The method, and what sets this run apart from the others."""
    words = []
    for key in "preset", "backbone":
        if any(other[key] != run[key] for other in others):
            words.append(run[key])
    peers = [other for other in others if (other["method"], other["preset"]) == (run["method"], run["preset"])]
    values = run["config"].get("settings", {}) | run["settings"]  # config.json has the defaults too
    for name in _differing_settings([run, *peers]):
        value = values.get(name, "default")
        if isinstance(value, list):
            value = "+".join(value) or "none"
        words.append(f"{name}={value}")
    if run["sees_target"]:
        words.append("sees unlabelled target")
    return f"{run['method']} ({', '.join(words)})" if words else run["method"]


def _differing_settings(found: list[Result]) -> list[str]:
    names = sorted({name for run in found for name in run["settings"]})
    return [name for name in names if len({str(run["settings"].get(name)) for run in found}) > 1]


def find_baseline(rows: dict[str, list[Result]], baseline: str | None) -> str | None:
    """The label of the row that --baseline names, by its method or by its whole label."""
    if baseline in rows:
        return baseline
    matches = [name for name, members in rows.items() if members[0]["method"] == baseline]
    if len(matches) > 1:
        raise Error(f"--baseline {baseline} fits several rows; give one of {'; '.join(matches)}")
    return matches[0] if matches else None


def dataset_name(run: Result) -> str:
    excluded = run["settings"].get("exclude")
    return f"{run['dataset']} without {', '.join(excluded)}" if excluded else run["dataset"]


def selection_text(found: list[Result], rule: str) -> str:
    if rule == "oracle":
        return "ORACLE: selected on the target"
    if all(run["validation_accuracy"] is None for run in found):
        return "the last weights"
    return f"selected on source {rule.replace('-', ' ')}"


def choice_notes(found: list[Result], chosen: list[Result]) -> list[str]:
    """Which settings were chosen, wherever there was a choice."""
    lines = []
    examples = [members[0] for members in group(found, recipe)]
    for members in group(chosen, lambda run: (recipe(run), run["target"])):
        winner = members[0]
        rivals = [run for run in found if (run["method"], run["target"]) == (winner["method"], winner["target"])]
        if len(rivals) > len(members):
            lines.append(f"Chosen for {winner['target']}: {label(winner, examples)}.")
    return lines


def notes(rows: dict[str, list[Result]]) -> list[str]:
    """What a reader must know before comparing the rows."""
    found = [run for members in rows.values() for run in members]
    differing = _differing_settings(found)
    shared = [f.name for f in fields(settings.Shared) if f.name in differing and f.name != "method"]
    return [f"The runs differ in {', '.join(shared)}."] if shared else []
