"""How far an accuracy can be trusted, given the number of independent trials behind it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanodg import evaluate
from nanodg.reports import metrics, tables

Array = NDArray[Any]
Estimate = dict[str, Any]
Z = statistics.NormalDist().inv_cdf(0.975)
HEADINGS = ["images", "accuracy", "95% interval", "chance", "balanced accuracy", "AUROC"]
NOTES = [
    "interval: for more images like these, and not for another site; copies count as a group, and a group as one trial",
    "chance: always naming the commonest class; balanced: the mean over the classes of each one's accuracy",
    "AUROC: the area under the ROC curve, as the mean over the classes of each against the rest; 50 is chance",
]


class Rate(NamedTuple):
    """An accuracy in percent, and how many independent trials it is worth."""

    accuracy: float
    trials: float

    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        p = self.accuracy / 100
        n = self.trials
        centre = p + Z**2 / (2 * n)
        half_width = Z * math.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2))
        scale = 100 / (1 + Z**2 / n)
        return max(scale * (centre - half_width), 0), min(scale * (centre + half_width), 100)


def mean(rates: Sequence[Rate]) -> Rate:
    """Variances add, so a mean is worth few trials if one of its parts is."""
    trials = len(rates) ** 2 / sum(1 / rate.trials for rate in rates)
    return Rate(statistics.fmean(rate.accuracy for rate in rates), trials)


def classes_first(sites: Sequence[Mapping[str, Rate]]) -> Rate:
    """The mean over each class's sites, and then over the classes. So a site that lacks classes lifts nothing."""
    by_class = defaultdict(list)
    for site in sites:
        for name, rate in site.items():
            by_class[name].append(rate)
    return mean([mean(rates) for rates in by_class.values()])


def rates(is_right: NDArray[np.bool_], y: Array, trials: Array) -> dict[int, Rate]:
    """One for each class. `trials` has a number for each image, which related images share.

    Within one class, this is Kish's effective number: 1 / sum of the trials' squared shares.
    A trial with images of several classes is worth less to each, so that their mean counts it once.
    """
    _, trial_of = np.unique(trials, return_inverse=True)
    classes, class_of, sizes = np.unique(y, return_inverse=True, return_counts=True)
    shares = 1 / sizes[class_of]  # of each image in its class
    shares_of_trial = np.bincount(trial_of, shares)[trial_of]
    found = {}
    for j in classes.tolist():
        worth = 1 / (shares * shares_of_trial)[y == j].sum()
        found[j] = Rate(evaluate.accuracy(is_right[y == j]), float(worth))
    return found


def of(logits: Array, y: Array, trials: Array, classes: Sequence[str]) -> Estimate:
    """logits: (N, classes). In y, a class that the model lacks has a number past its own."""
    is_right = logits.argmax(1) == y
    overall = rates(is_right, np.zeros_like(y), trials)[0]
    by_class = {classes[j]: rate for j, rate in rates(is_right, y, trials).items()}
    balanced = mean(list(by_class.values()))
    chance = 100 * np.bincount(y).max() / len(y)
    balanced_chance = 100 / len(by_class)
    # Where one class is most of the images, a model that finds the rare ones may be useful without beating that.
    beats_chance = overall.interval()[0] > chance or balanced.interval()[0] > balanced_chance
    groups = len(np.unique(trials))
    return {
        "images": len(y),
        "groups": groups if groups < len(y) else 0,
        "trials": overall.trials,
        "accuracy": overall.accuracy,
        "interval": overall.interval(),
        "chance": chance,
        "by_class": by_class,
        "balanced_accuracy": balanced.accuracy,
        "balanced_chance": balanced_chance,
        "auroc": metrics.auroc(logits, y),
        "beats_chance": bool(beats_chance or len(by_class) == 1),
    }


def table(rows: Sequence[tuple[str, Estimate | None]], heading: str) -> tuple[list[list[str]], list[str]]:
    """A grid with a row for each name, and its notes."""
    grid = [[heading, *HEADINGS]] + [[name, *_cells(estimate)] for name, estimate in rows]
    weak = [name for name, estimate in rows if estimate and not estimate["beats_chance"]]
    if weak:
        return grid, [*NOTES, f"no better than chance, as far as these images tell: {'; '.join(weak)}"]
    return grid, list(NOTES)


def _cells(e: Estimate | None) -> list[str]:
    if e is None:
        return ["0"] + ["-"] * (len(HEADINGS) - 1)
    count = f"{e['images']} in {e['groups']} groups" if e["groups"] else str(e["images"])
    span = "{:.0f} to {:.0f}".format(*e["interval"])
    percentages = [tables.percent(e.get(key)) for key in ("chance", "balanced_accuracy", "auroc")]
    return [count, tables.percent(e["accuracy"]), span, *percentages]
