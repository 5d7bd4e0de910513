"""From the runs of one method to a table's cell: its accuracy on one held-out site, or its mean over several."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanodg import evaluate
from nanodg.compare import grouping, scores
from nanodg.compare.grouping import Result
from nanodg.own import estimates
from nanodg.reports.metrics import Rate
from nanodg.training import sampling

BySeed = dict[int, float]
MEASURES = {"accuracy": "accuracy", "balanced-accuracy": "balanced accuracy", "auroc": "AUROC", "macro-f1": "macro F1"}
NOT_RATES = {"AUROC": "auroc", "macro F1": "macro_f1"}  # no share of right answers; their names in result.json
MOST_FOR_ONE_IMAGE = 0.02  # of a mean over sites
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
        if not with_images:
            return scores.Cell(mean, half_width, len(self.by_seed))
        low, high = self.interval()
        low = max(mean - math.hypot(half_width or 0, mean - low), 0)
        high = min(mean + math.hypot(half_width or 0, high - mean), 100)
        return scores.Cell(mean, max(mean - low, high - mean), len(self.by_seed), (low, high))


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
    for same_seed in grouping.group(runs, lambda run: run["seed"]):
        rates = [_rates(run, side, measure) for run in same_seed]
        if len(rates) < sites or not all(rates):
            return Measured({})
        if ALL in rates[0]:
            weights = _weights(same_seed, side)
            rate = estimates.mean([of_site[ALL] for of_site in rates], weights)
            chance = _chance(same_seed, side, measure, weights)
        else:
            rate, chance = over_sites(same_seed, rates, side)
        by_seed[same_seed[0]["seed"]] = rate
    if not by_seed:
        return Measured({})
    trials = min(rate.trials for rate in by_seed.values())
    if side == "in_domain":  # the runs of several targets score the same sources again
        trials /= sites
    return Measured({seed: rate.accuracy for seed, rate in by_seed.items()}, trials, chance)


def _weights(runs: Sequence[Result], side: str) -> list[float]:
    """A benchmark's targets count equally. A user's sites count by their images, so that a tiny one stays tiny."""
    sizes = [run["n_target"] if run.get("own_data") and side == "target" else 1 for run in runs]
    return [size / sum(sizes) for size in sizes]


def over_sites(runs: Sequence[Result], rates: list[dict[str, Rate]], side: str = "target") -> tuple[Rate, float]:
    """The balanced accuracy over these runs' sites, and chance. A class that a run never trained on is left out."""
    cells = {}
    for m, (run, by_class) in enumerate(zip(runs, rates, strict=True)):
        for name, rate in by_class.items():
            if name not in run.get("untrained_classes", ()):
                cells[m, name] = (rate, run.get(f"{side}_class_sizes", {}).get(name, rate.trials))
    classes = list(dict.fromkeys(name for _, name in cells))
    sizes = np.zeros((len(runs), len(classes)))
    for (m, name), (_, size) in cells.items():
        sizes[m, classes.index(name)] = size
    weights = cell_weights(sizes)
    rate = estimates.mean([rate for rate, _ in cells.values()], [weights[m, classes.index(name)] for m, name in cells])
    return rate, 100 * float(weights.sum(0).max())


def cell_weights(sizes: NDArray[np.float64]) -> NDArray[np.float64]:
    """sizes: (sites, classes). The classes count equally and share their weight among the sites, as in training.

    In a mean over several sites, no image may weigh much. So a class with a handful of images counts for less.
    """
    limit = max(MOST_FOR_ONE_IMAGE, 2 / sizes.sum()) if len(sizes) > 1 else math.inf
    class_weights = sampling.up_to(np.ones(sizes.shape[1]), limit * sizes.sum(0))
    natural = sizes / sizes.sum(0)
    repeats = np.minimum(sampling.MAX_PAIR_REPEATS, limit * sizes.sum(0) / class_weights)
    shares = [sampling.up_to(natural @ class_weights, limits) for limits in (natural * repeats).T]
    return np.stack(shares, 1) * class_weights


def _chance(runs: Sequence[Result], side: str, measure: str, weights: list[float]) -> float | None:
    """What a model scores if it always names one class. Only runs on a user's own data record it."""
    if measure in NOT_RATES:
        return None
    key = "chance" if measure == "accuracy" else "balanced_chance"
    values = [(run.get(f"{side}_estimate") or {}).get(key) for run in runs]
    return None if None in values else statistics.fmean([value or 0 for value in values], weights)


def paired_difference(a: BySeed, b: BySeed) -> BySeed:
    """a - b, for each seed that both have. Runs with one seed share their data and batches, so pairs vary less."""
    return {seed: a[seed] - b[seed] for seed in a if seed in b}
