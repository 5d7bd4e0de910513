"""Scoring, model selection and intervals. As a script, tables and a plot from run folders:

python evaluate.py runs --baseline unconditional
"""

import argparse
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from nanodg import _console, _devices, _store, _tables, data, settings

_RULES = {  # the column of the log that each rule reads, and whether more is better
    "validation-accuracy": ("validation_accuracy", 1),
    "validation-loss": ("validation_loss", -1),
    "oracle": ("target_accuracy", 1),
}
_Result = dict[str, Any]  # result.json, with the run's "folder"
_Seeds = dict[int, float]
_T = TypeVar("_T")


class _Score(NamedTuple):
    accuracy: float | None = None
    loss: float | None = None
    domain_accuracy: float | None = None


@torch.no_grad()
def _score(model: nn.Module, split: data._Split | None, device: torch.device, dtype: torch.dtype) -> _Score:
    """Each image counts once, whatever the number of processes."""
    if not split or (getattr(model, "needs_domain", False) and split.d[0] < 0):
        return _Score()
    training, sums = model.training, torch.zeros(4, device=device)
    model.eval()
    with _devices.autocast(device, dtype):
        for x, y, d in data._in_order(split, device):
            out = model(x, d)
            sums[0] += (out.logits.argmax(1) == y).sum()
            sums[1] += F.cross_entropy(out.logits.float(), y, reduction="sum")
            if out.domain_logits is not None:
                sums[2] += (out.domain_logits.argmax(1) == d).sum()
                sums[3] += 1
    model.train(training)
    (right, loss, domains_right, has_domains), n = _devices.total(sums).tolist(), len(split)
    return _Score(100 * right / n, loss / n, 100 * domains_right / n if has_domains else None)


def select(rows: Sequence[dict[str, Any]], rule: str = "validation-accuracy") -> dict[str, Any]:
    """The row of a log that a rule of Monteiro et al.'s Tables 5 and 6 picks.

    Only the oracle looks at the target. Ties, and a run without validation data, go to the last row.
    """
    key, sign = _RULES[rule]
    return max(reversed(rows), key=lambda row: -math.inf if row[key] is None else sign * row[key])


def interval(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and the half-width of its 95% interval by Student's t. One value gives no interval."""
    from scipy.special import stdtrit

    n = len(values)
    half = float(stdtrit(n - 1, 0.975)) * statistics.stdev(values) / math.sqrt(n) if n > 1 else None
    return statistics.fmean(values), half


def _read(paths: Iterable[str | Path]) -> list[_Result]:
    """Each finished run once, however many copies of it there are."""
    results = {}
    for folder in (folder for path in paths for folder in _store.finished(path)):
        result: _Result = _store.read_json(folder / "result.json") | {"folder": folder}
        with _store.reading(folder / "result.json"):
            results[_table_key(result), _recipe(result), result["target"], int(result["seed"])] = result
            for key in "validation_accuracy", "in_domain_accuracy", "target_accuracy":
                float(result[key] or 0)
    return list(results.values())


def _table_key(result: _Result) -> tuple[object, ...]:
    """Runs share a table only if they had the same data. Image files go by their fingerprint, whatever their path."""
    digits = result["dataset"] in settings._FAMILIES and result["dataset"]
    return digits, result["fingerprint"], *result["settings"].get("exclude", ()), result["target"] is None


def _recipe(result: _Result) -> str:
    return json.dumps(result["settings"], sort_keys=True)


def _group(items: Iterable[_T], key: Callable[[_T], object]) -> list[list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _labels(runs: Sequence[_Result]) -> dict[str, str]:
    """For each recipe: its method, and what tells it from the table's other recipes."""
    labels, examples = {}, list({_recipe(run): run for run in runs}.values())
    for run in examples:
        words = [run[key] for key in ("preset", "backbone") if any(other[key] != run[key] for other in examples)]
        peers = [r["settings"] for r in examples if (r["method"], r["preset"]) == (run["method"], run["preset"])]
        keys = sorted({key for peer in peers for key in peer if peer[key] != run["settings"].get(key)})
        keys += [key for key in run["settings"] if key not in keys and any(key not in peer for peer in peers)]
        config = run["folder"] / "config.json"  # it has the defaults too
        values = (_store.read_json(config)["settings"] if keys and config.exists() else {}) | run["settings"]
        for key in sorted(keys):
            value = values.get(key, "default")
            words.append(f"{key}={'+'.join(value) or 'none' if isinstance(value, list) else value}")
        words += ["sees unlabelled target"] * run["sees_target"]
        labels[_recipe(run)] = run["method"] + f" ({', '.join(words)})" * bool(words)
    return labels


def _choose(runs: Sequence[_Result], labels: dict[str, str]) -> tuple[list[_Result], list[str]]:
    """For each method and target, the recipe with the best source validation accuracy, over the seeds all have."""
    chosen, notes = [], []
    for rivals in _group(runs, lambda run: (run["method"], run["target"])):
        recipes = _group(rivals, _recipe)
        seeds = set.intersection(*({run["seed"] for run in recipe} for recipe in recipes))
        if len(recipes) > 1 and (not seeds or any(run["validation_accuracy"] is None for run in rivals)):
            raise _console.Error(f"to choose for {rivals[0]['method']}, its runs need a common seed and --validation")
        best = max(recipes, key=lambda rs: sum(r["validation_accuracy"] or 0 for r in rs if r["seed"] in seeds))
        chosen += best
        notes += [f"Chosen for {best[0]['target']}: {labels[_recipe(best[0])]}."] * (len(recipes) > 1)
    return chosen, notes


def _accuracy(run: _Result, rule: str) -> float | None:
    if rule == "validation-accuracy":
        return run["target_accuracy"]
    with _store.reading(run["folder"] / "log.jsonl"):
        return select(_store.read_log(run["folder"]), rule)["target_accuracy"]


def _mean(cells: Sequence[_Seeds]) -> _Seeds:
    """Each seed's mean over the targets, if every target has the same seeds."""
    complete = all(cell.keys() == cells[0].keys() for cell in cells)
    return {seed: statistics.fmean(cell[seed] for cell in cells) for seed in cells[0]} if complete else {}


def _row(runs: Sequence[_Result], targets: Sequence[str | None], rule: str) -> list[_Seeds]:
    """A cell for each target, then their mean, then the in-domain accuracy."""

    def cell(target: str | None, value: Callable[[_Result], float | None]) -> _Seeds:
        return {run["seed"]: v for run in runs if run["target"] == target and (v := value(run)) is not None}

    cells = {target: cell(target, lambda run: _accuracy(run, rule)) for target in targets}
    mean = _mean([cells.get(target, {}) for target in {*runs[0]["targets"], *targets}])
    return [*cells.values(), mean, _mean([cell(target, lambda run: run["in_domain_accuracy"]) for target in targets])]


def _dataset_tables(runs: list[_Result], rule: str, baseline: str | None, choose: bool) -> list[_tables.Table]:
    labels, notes, first = _labels(runs), list[str](), runs[0]
    if choose:
        runs, notes = _choose(runs, labels)
        labels = {_recipe(r): r["method"] + " (sees unlabelled target)" * r["sees_target"] for r in runs}
    targets = [
        t for t in dict.fromkeys([*first["targets"], *(r["target"] for r in runs)]) if t in {r["target"] for r in runs}
    ]
    grouped = {labels[_recipe(rs[0])]: rs for rs in _group(runs, lambda run: labels[_recipe(run)])}
    rows = {label: _row(grouped[label], targets, rule) for label in sorted(grouped)}
    shown = [t is not None for t in targets] + [len(targets) > 1, rule == "validation-accuracy"]
    columns = [str(name) for name, show in zip([*targets, "mean", "in-domain"], shown, strict=True) if show]
    shared = (f.name for f in fields(settings.Shared) if f.name != "method")
    if differing := [name for name in shared if len({str(run["settings"].get(name)) for run in runs}) > 1]:
        notes.append(f"The runs differ in {', '.join(differing)}.")

    def table(title: str, rows: dict[str, list[_Seeds]], notes: list[str], signed: bool = False) -> _tables.Table:
        cells = {label: [c for c, show in zip(row, shown, strict=True) if show] for label, row in rows.items()}
        summed = {k: [(*interval([*c.values()]), len(c)) if c else None for c in row] for k, row in cells.items()}
        return _tables.Table(title, columns, summed, notes, signed)

    excluded = first["settings"].get("exclude")
    name = first["dataset"] + (f" without {', '.join(excluded)}" if excluded else "")
    by = "ORACLE: selected on the target" if rule == "oracle" else f"selected on source {rule.replace('-', ' ')}"
    if rule != "oracle" and all(run["validation_accuracy"] is None for run in runs):
        by = "the last weights"
    tables = [table(f"{name}: accuracy (%), {by}", rows, notes)]
    matches = [label for label in rows if baseline in (label, grouped[label][0]["method"])]
    if len(matches) > 1:
        raise _console.Error(f"--baseline {baseline} fits several rows; give one of {'; '.join(matches)}")
    if matches and len(rows) > 1:
        base = rows.pop(matches[0])
        paired = {
            label: [{seed: a[seed] - b[seed] for seed in a if seed in b} for a, b in zip(row, base, strict=True)]
            for label, row in rows.items()
        }
        tables.append(table(f"{name}: difference from {matches[0]}, paired by seed, {by}", paired, [], True))
    return tables


def _all_tables(
    results: list[_Result], rule: str = "validation-accuracy", baseline: str | None = None, choose: bool = False
) -> list[_tables.Table]:
    tables = [t for runs in _group(results, _table_key) for t in _dataset_tables(runs, rule, baseline, choose)]
    if baseline and not any(table.signed for table in tables):
        names = _console.some(sorted({result["method"] for result in results}), 30)
        raise _console.Error(f"nothing to compare with --baseline {baseline}; the runs are of {names}")
    return tables


def _main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="+", metavar="RUNS", help="run folders, or folders above them")
    parser.add_argument("--format", choices=_tables.FORMATS, default="markdown")
    parser.add_argument("--selection", choices=_RULES, default="validation-accuracy", help="which checkpoint counts")
    parser.add_argument("--baseline", metavar="METHOD", help="add the paired difference from this method")
    parser.add_argument("--choose", action="store_true", help="keep each method's best settings on source validation")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="where the plot goes (default: table.png in RUNS)")
    args = parser.parse_args(argv)
    tables = _all_tables(_read(args.runs), args.selection, args.baseline, args.choose)
    print("\n\n".join(_tables.FORMATS[args.format](table) for table in tables))
    first = Path(args.runs[0]).expanduser()
    plot = args.plot or (first if first.is_dir() else first.parent) / "table.png"
    try:
        _tables.plot(tables, plot)
        _console.say(f"plot: {plot}")
    except (OSError, ValueError) as error:
        problem = (
            f"cannot write {plot} ({_console.reason(error)}); give --plot a .png, .pdf or .svg that can be written"
        )
        if args.plot:
            raise _console.Error(problem) from error
        _console.say(problem)


if __name__ == "__main__":
    with _console.command():
        _main()
