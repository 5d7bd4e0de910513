"""Compares several finished runs on the same new images: `python evaluate.py RUNS --on DATA`."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from nanodg import console, settings
from nanodg.compare import grouping, selection
from nanodg.compare.grouping import Result
from nanodg.own import new_data
from nanodg.runs import opening


def results(paths: list[str], s: settings.Shared, load: Callable[[Path], opening.FinishedRun]) -> list[Result]:
    """A result for each run and each new domain, as if that domain had been the run's target."""
    by_folder = {run["folder"]: run for run in grouping.read(paths)}  # a run with two targets is listed twice
    found = []
    with console.quiet():
        for same_data in grouping.group(by_folder.values(), grouping.data_key):
            for run in selection.best_draws(same_data):
                found += _on_each_domain(run, new_data.score(load(run["folder"]), s), s.dataset)
    return found


def _on_each_domain(run: Result, scored: new_data.Scored, name: str) -> list[Result]:
    for note in scored.warnings + scored.notes:
        console.say(note)
    # Runs that trained on different images get different rows.
    training = {"trained_on": run["dataset"], "without": "+".join(selection.held_out(run)) if run["target"] else "none"}
    common = {key: run[key] for key in ("method", "preset", "backbone", "seed", "config", "code", "origin")}
    common |= {key: run.get(key) for key in ("sees_target", "validation_accuracy")}
    common |= {"settings": run["settings"] | training, "in_domain_accuracy": None}
    common |= {"dataset": name, "fingerprint": "", "own_data": True, "targets": scored.domains}
    found = []
    for domain in scored.domains:
        answers = scored.answers.where(scored.answers.domains == domain)
        estimate = answers.estimate(scored.classes)
        figures = {"target": domain, "n_target": len(answers.y), "target_estimate": estimate}
        figures["target_accuracy"] = estimate and estimate["accuracy"]
        figures["target_class_sizes"] = Counter(scored.classes[j] for j in answers.y)
        found.append(common | figures)
    return found
