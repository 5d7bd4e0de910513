"""What a selection rule picks from finished runs: a checkpoint of each, a draw of a search, the best settings."""

import statistics
from typing import Any

from nanodg import Error, evaluate
from nanodg.compare import grouping, measures
from nanodg.compare.grouping import Result
from nanodg.reports import result
from nanodg.reports.metrics import Rate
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
    if rule == LEAVE_ONE_OUT:
        return _leave_one_out(found)
    return [_at_best_row(run, _log(run), rule) for run in found]


def has_oracle(run: Result) -> bool:
    return run["settings"].get("oracle", True)


def _log(run: Result) -> Log:
    """On a user's own data every run gets balanced figures, so that a model with one answer cannot win."""
    with reading.checked(run["folder"] / "log.jsonl"):
        log = [result.on_target(row, run["target"]) for row in reading.read_log(run["folder"])]
        if (run.get("own_data") or grouping.balances(run)) and "site_balanced_loss" in log[0]:
            untrained = [str(run["config"]["classes"].index(name)) for name in run["untrained_classes"]]
            return [result.balanced(row, untrained) for row in log]
        return log


def _at_best_row(run: Result, log: Log, rule: str) -> Result:
    """`picked_by` is the figure that the rule read."""
    if rule == "oracle" and not has_oracle(run):
        return _without_a_score(run)
    with reading.checked(run["folder"] / "log.jsonl"):
        row = evaluate.select(log, rule)
        run = run | {"target_accuracy": row["target_accuracy"], "picked_by": row[evaluate.column(row, rule)]}
        by_class = _by_class(run, row)
        if not by_class:
            return run | {"balanced_target_accuracy": None, "target_estimate": None}
        return run | {"target_estimate": (run.get("target_estimate") or {}) | {"by_class": by_class}}


def _without_a_score(run: Result) -> Result:
    return run | dict.fromkeys(["target_accuracy", "balanced_target_accuracy", "target_estimate", "picked_by"])


def _by_class(run: Result, row: dict[str, Any]) -> dict[str, Rate]:
    """The target's accuracy on each class, in this row of the log."""
    at_the_end = (run.get("target_estimate") or {}).get("by_class", {})
    rates = {}
    for j, accuracy in row.get("class_accuracies", {}).get(run["target"], {}).items():
        name = run["config"]["classes"][int(j)]
        _, trials = at_the_end.get(name, (None, 1))
        rates[name] = Rate(accuracy, trials)
    return rates


def _leave_one_out(found: list[Result]) -> list[Result]:
    """A run is judged by its helpers. For the target a and the source b, that is the run a+b, read on b alone."""
    picked = []
    for alike in grouping.group(found, lambda run: (grouping.images_key(run), grouping.recipe(run), run["seed"])):
        for run in alike:
            helpers = _helpers(run, alike)
            if helpers:
                log = _with_held_out_sources(_log(run), helpers)
                picked.append(_at_best_row(run, log, LEAVE_ONE_OUT))
            elif "held_out_together" not in run:  # it is no helper itself, so it gets an empty cell
                picked.append(_without_a_score(run))
    if all(run["picked_by"] is None for run in picked):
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
    rows = []
    for row, *of_helpers in zip(log, *logs, strict=False):
        rows.append(row | {"held_out_source_accuracy": _mean_over_sources(helpers, of_helpers)})
    return rows


def _mean_over_sources(helpers: list[Result], rows: Log) -> float | None:
    """`rows` has a row of each helper's log. If it is balanced, a model with one answer scores chance."""
    accuracies = [row["target_accuracy"] for row in rows]
    if None in accuracies:
        return None
    if not (helpers[0].get("own_data") or grouping.balances(helpers[0])):
        return statistics.fmean(accuracies)
    sites = [_by_class(helper, row) for helper, row in zip(helpers, rows, strict=True)]
    return measures.over_sites(helpers, sites)[0].accuracy


# Settings


def best_draws(found: list[Result], rule: str = USUAL) -> list[Result]:
    """Of each search, keeps the best draw for each target and seed. What was drawn no longer sets the runs apart."""
    kept = [run for run in found if not run.get("drawn")]
    drawn = [run for run in found if run.get("drawn")]
    for rivals in grouping.group(drawn, lambda run: (grouping.recipe(as_search(run)), run["target"], run["seed"])):
        (best,) = _best_by_rule(rivals, rule)
        kept.append(as_search(best) | {"draws": len(rivals), "chosen_settings": best["settings"]})
    return kept


def as_search(run: Result) -> Result:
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
        scored = [run for run in rivals if run["picked_by"] is not None]
        if not scored:  # one run keeps its empty cell, and the table says what it lacks
            return rivals[:1]
        return _best_settings(scored, "picked_by", rule)
    is_balanced = any(run.get("own_data") or grouping.balances(run) for run in rivals)
    has_figure = all(run.get("balanced_validation_accuracy") is not None for run in rivals)
    if is_balanced and has_figure:
        key = "balanced_validation_accuracy"
    return _best_settings(rivals, key, rule)


def _mean(key: str, runs: list[Result]) -> float:
    if any(run[key] is None for run in runs):
        raise Error(f"to choose for {runs[0]['method']}, its runs need --validation")
    return statistics.fmean(run[key] for run in runs)


def _best_settings(rivals: list[Result], figure: str, rule: str) -> list[Result]:
    """The runs of the settings that `evaluate.select` picks. Only the seeds that all of them have are compared."""
    candidates = grouping.group(sorted(rivals, key=grouping.recipe), grouping.recipe)  # so ties end alike in any order
    if len(candidates) == 1:
        return rivals
    seeds = set.intersection(*({run["seed"] for run in runs} for runs in candidates))
    if not seeds:
        raise Error(f"to choose for {rivals[0]['method']}, its runs need a common seed")
    key, _ = evaluate.RULES[rule]
    rows = [{key: _mean(figure, [run for run in runs if run["seed"] in seeds]), "runs": runs} for runs in candidates]
    return evaluate.select(rows, rule)["runs"]
