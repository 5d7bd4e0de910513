"""From the runs of one method to a table's cell: its accuracy on one held-out site, or its mean over several."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from nanodg import evaluate
from nanodg.compare import grouping, scores
from nanodg.compare.grouping import Result
from nanodg.own import estimates
from nanodg.own.estimates import Rate

BySeed = dict[int, float]
MEASURES = {"accuracy": "accuracy", "balanced-accuracy": "balanced accuracy", "auroc": "AUROC", "macro-f1": "macro F1"}
NOT_RATES = {"AUROC": "auroc", "macro F1": "macro_f1"}  # no share of right answers; their names in result.json
ALL = ""  # stands for all classes together


class Measured(NamedTuple):
    by_seed: BySeed
    trials: float = 1.0  # how many independent images one seed's figure is worth
    chance: float | None = None

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())

    def interval(self) -> tuple[float, float]:
        """For more images like these. The seeds share their images, so more seeds do not narrow it."""
        return Rate(self.mean, self.trials).interval()

    def cell(self, with_images: bool = False, spread: str = scores.INTERVAL) -> scores.Cell | None:
        """Its interval covers the seeds. `with_images` widens it by the luck of the images."""
        if not self.by_seed:
            return None
        values = list(self.by_seed.values())
        mean, half_width = evaluate.interval(values)
        if spread == scores.STANDARD_ERROR and half_width is not None:
            half_width = statistics.stdev(values) / math.sqrt(len(values))
        if with_images:
            low, high = self.interval()
            half_width = math.hypot(half_width or 0, max(mean - low, high - mean))
        return scores.Cell(mean, half_width, len(self.by_seed))


def _rates(run: Result, side: str, measure: str) -> dict[str, Rate]:
    """One run's accuracy on the side "target" or "in_domain", by class if the measure is balanced."""
    estimate = run.get(f"{side}_estimate") or {}
    if measure == "balanced accuracy" and "by_class" in estimate:
        return {name: Rate(*values) for name, values in estimate["by_class"].items()}
    if measure == "balanced accuracy":
        accuracy = run.get(f"balanced_{side}_accuracy")
    elif measure in NOT_RATES:
        accuracy = run.get(f"{side}_{NOT_RATES[measure]}")
    else:
        accuracy = run[f"{side}_accuracy"]
    trials = estimate.get("trials") or estimate.get("images") or run.get("n_target") or 1
    return {} if accuracy is None else {ALL: Rate(accuracy, trials)}


def over(runs: Sequence[Result], side: str, measure: str) -> Measured:
    """The mean over these runs' targets. There is none unless every target has the same seeds."""
    sites = len({run["target"] for run in runs})
    by_seed = {}
    classes: set[str] = set()
    for same_seed in grouping.group(runs, lambda run: run["seed"]):
        rates = [_rates(run, side, measure) for run in same_seed]
        if len(rates) < sites or not all(rates):
            return Measured({})
        by_seed[same_seed[0]["seed"]] = estimates.classes_first(rates)
        classes.update(*rates)
    if not by_seed:
        return Measured({})
    trials = min(rate.trials for rate in by_seed.values())
    if side == "in_domain":  # the runs of several targets score the same sources again
        trials /= sites
    chance = _chance(runs, side, measure) if ALL in classes else 100 / len(classes)
    return Measured({seed: rate.accuracy for seed, rate in by_seed.items()}, trials, chance)


def _chance(runs: Sequence[Result], side: str, measure: str) -> float | None:
    """What a model scores if it always names one class. Only runs on a user's own data record it."""
    if measure in NOT_RATES:
        return None
    key = "chance" if measure == "accuracy" else "balanced_chance"
    values = [(run.get(f"{side}_estimate") or {}).get(key) for run in runs]
    return None if None in values else statistics.fmean(value or 0 for value in values)


def paired_difference(a: BySeed, b: BySeed) -> BySeed:
    """a - b, for each seed that both have. Runs with one seed share their data and batches, so pairs vary less."""
    return {seed: a[seed] - b[seed] for seed in a if seed in b}
