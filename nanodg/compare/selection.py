"""What a selection rule picks from finished runs: a checkpoint of each, a draw of a search, the best settings."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

from nanodg import Error, evaluate
from nanodg.compare import grouping
from nanodg.compare.grouping import Result
from nanodg.own import estimates
from nanodg.reports import result
from nanodg.runs import reading

USUAL = "validation-accuracy"  # the rule by which training keeps its weights
LEAVE_ONE_OUT = "leave-one-domain-out"
Log = list[dict[str, Any]]


# Checkpoints


def checkpoints(found: list[Result], rule: str) -> list[Result]:
    """The runs, with the target accuracy of the checkpoint that the rule picks, and the figure that picked it."""
    if rule == USUAL:
        return found
    if not any(has_oracle(run) for run in found):
        raise Error(f"--selection {rule} needs the target's score at every evaluation; train with --oracle")
    if rule == "oracle":
        return [run | {"target_accuracy": run["oracle_target_accuracy"]} for run in found]
    if rule == LEAVE_ONE_OUT:
        return _leave_one_out(found)
    return [_at_best_row(run, _log(run), rule) for run in found]


def has_oracle(run: Result) -> bool:
    return run["settings"].get("oracle", True)


def _log(run: Result) -> Log:
    with reading.checked(run["folder"] / "log.jsonl"):
        return [result.on_target(row, run["target"]) for row in reading.read_log(run["folder"])]


def _at_best_row(run: Result, log: Log, rule: str) -> Result:
    key, _ = evaluate.RULES[rule]
    with reading.checked(run["folder"] / "log.jsonl"):
        row = evaluate.select(log, rule)
        return run | {"target_accuracy": row["target_accuracy"], key: row[key]}


def _leave_one_out(found: list[Result]) -> list[Result]:
    """A run is judged by its helpers. For the target a and the source b, that is the run a+b, read on b alone."""
    key, _ = evaluate.RULES[LEAVE_ONE_OUT]
    picked = []
    for alike in grouping.group(found, lambda run: (grouping.images_key(run), grouping.recipe(run), run["seed"])):
        for run in alike:
            helpers = _helpers(run, alike)
            if helpers:
                log = _with_held_out_sources(_log(run), helpers)
                picked.append(_at_best_row(run, log, LEAVE_ONE_OUT))
            elif "held_out_together" not in run:  # it is no helper itself, so it gets an empty cell
                picked.append(run | {"target_accuracy": None, key: None})
    if all(run[key] is None for run in picked):
        remedy = f"give sweep.py --selection {LEAVE_ONE_OUT}"
        raise Error(f"--selection {LEAVE_ONE_OUT} needs more runs, which each hold out a source too; {remedy}")
    return picked


def held_out(run: Result) -> list[str]:
    return run.get("held_out_together", [run["target"]])


def _helpers(run: Result, alike: list[Result]) -> list[Result]:
    """A helper for each of the run's sources. It is empty if one is missing."""
    if not has_oracle(run):  # then none of them has, since they have the same settings
        return []
    helpers = []
    for source in run["config"].get("domains", []):
        wanted = {*held_out(run), source}
        matches = [other for other in alike if other["target"] == source and set(held_out(other)) == wanted]
        if not matches:
            return []
        helpers.append(matches[0])
    return helpers


def _with_held_out_sources(log: Log, helpers: list[Result]) -> Log:
    """With fewer images a helper may have fewer steps, so evaluations are matched by their order."""
    logs = [_log(helper) for helper in helpers]
    sources = [helper["target"] for helper in helpers]
    rows = []
    for row, *of_helpers in zip(log, *logs, strict=False):
        by_source = dict(zip(sources, of_helpers, strict=True))
        rows.append(row | {"held_out_source_accuracy": _mean_over_sources(by_source, grouping.balances(helpers[0]))})
    return rows


def _mean_over_sources(by_source: dict[str, dict[str, Any]], is_balanced: bool) -> float | None:
    """`by_source` has a row of each helper's log. If it is balanced, a model with one answer scores chance."""
    accuracies = [row["target_accuracies"][source] for source, row in by_source.items()]
    if None in accuracies:
        return None
    if not is_balanced:
        return statistics.fmean(accuracies)
    sites = []
    for source, row in by_source.items():
        sites.append({j: estimates.Rate(accuracy, 1) for j, accuracy in row["class_accuracies"][source].items()})
    return estimates.classes_first(sites).accuracy


# Settings


def best_draws(found: list[Result], rule: str = USUAL) -> list[Result]:
    """Of each search, keeps the best draw for each target and seed. What was drawn no longer sets the runs apart."""
    kept = [run for run in found if not run.get("drawn")]
    drawn = [run for run in found if run.get("drawn")]
    for rivals in grouping.group(drawn, lambda run: (grouping.recipe(_as_search(run)), run["target"], run["seed"])):
        (best,) = _best_by_rule(rivals, rule)
        kept.append(_as_search(best) | {"draws": len(rivals), "chosen_settings": best["settings"]})
    return kept


def _as_search(run: Result) -> Result:
    """The run with one word in place of each drawn value, so that all draws of a search have equal settings."""
    return run | {"settings": run["settings"] | dict.fromkeys(run["drawn"], "drawn")}


def choose_settings(found: list[Result], rule: str = USUAL) -> list[Result]:
    """For each method and target, keeps the runs of the settings that the rule finds best over the seeds."""
    chosen = []
    for rivals in grouping.group(found, lambda run: (grouping.version(run), run["target"])):
        chosen += _best_by_rule(rivals, rule)
    return chosen


def _best_by_rule(rivals: list[Result], rule: str) -> list[Result]:
    key, _ = evaluate.RULES[rule]
    if rule != USUAL:
        scored = [run for run in rivals if run[key] is not None]
        if not scored:  # one run keeps its empty cell, and the table says what it lacks
            return rivals[:1]
        return best_settings(scored, partial(_mean, key), rule)
    is_balanced = any(run.get("own_data") or grouping.balances(run) for run in rivals)
    has_figure = all(run.get("balanced_validation_accuracy") is not None for run in rivals)
    if is_balanced and has_figure:
        key = "balanced_validation_accuracy"
    return best_settings(rivals, partial(_mean, key), rule)


def _mean(key: str, runs: list[Result]) -> float:
    if any(run[key] is None for run in runs):
        raise Error(f"to choose for {runs[0]['method']}, its runs need --validation")
    return statistics.fmean(run[key] for run in runs)


def best_settings(rivals: list[Result], score: Callable[[list[Result]], float], rule: str) -> list[Result]:
    """The runs of the settings that `evaluate.select` picks. Only the seeds that all of them have are compared."""
    candidates = grouping.group(sorted(rivals, key=grouping.recipe), grouping.recipe)  # so ties end alike in any order
    if len(candidates) == 1:
        return rivals
    seeds = set.intersection(*({run["seed"] for run in runs} for runs in candidates))
    if not seeds:
        raise Error(f"to choose for {rivals[0]['method']}, its runs need a common seed")
    key, _ = evaluate.RULES[rule]
    rows = [{key: score([run for run in runs if run["seed"] in seeds]), "runs": runs} for runs in candidates]
    return evaluate.select(rows, rule)["runs"]
