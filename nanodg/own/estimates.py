"""How far an accuracy can be trusted, given the number of independent trials behind it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanodg import evaluate
from nanodg.reports import metrics, tables
from nanodg.reports.metrics import Rate, Z

Array = NDArray[Any]
Estimate = dict[str, Any]
HEADINGS = ["images", "accuracy", "95% interval", "chance", "balanced accuracy", "AUROC"]
NOTES = [
    "interval: for more images like these, and not for another site; it is wider where the images are related",
    "chance: always naming the commonest class; balanced: the mean over the classes of each one's accuracy",
    "AUROC: the area under the ROC curve, as the mean over the classes of each against the rest; 50 is chance",
]


def mean(rates: Sequence[Rate], weights: Sequence[float] | None = None) -> Rate:
    """Variances add, so a mean is worth few trials if one of its parts is. The weights sum to 1."""
    shares = np.full(len(rates), 1 / len(rates)) if weights is None else np.array(weights)
    accuracies, trials = np.array(rates).T
    return Rate(round(float(shares @ accuracies), 9), float(1 / (shares**2 / trials).sum()))


def rates(is_right: NDArray[np.bool_], y: Array, trials: Array) -> dict[int, Rate]:
    """One for each class. trials: (N, 2), each image's trial and its cluster; see units.trials.

    The images of a cluster may or may not be related. So a class is worth as many trials as its errors show, but no
    fewer than its clusters, and no more than its trials.
    """
    most = _kish(y, trials[:, 0])
    fewest = _kish(y, trials[:, 1])
    found = {}
    for j in np.unique(y).tolist():
        measured = _korn_graubard(is_right[y == j], trials[y == j, 1])
        found[j] = Rate(evaluate.accuracy(is_right[y == j]), min(max(measured, fewest[j]), most[j]))
    return found


def _kish(y: Array, groups: Array) -> dict[int, float]:
    """Each class's effective number of trials, if the images of a group all have one outcome: 1 / sum of shares^2.

    A group with images of several classes is worth less to each, so that their mean counts it once.
    """
    _, group_of = np.unique(groups, return_inverse=True)
    classes, class_of, sizes = np.unique(y, return_inverse=True, return_counts=True)
    shares = 1 / sizes[class_of]  # of each image in its class
    shares_of_group = np.bincount(group_of, shares)[group_of]
    return {j: float(1 / (shares * shares_of_group)[y == j].sum()) for j in classes.tolist()}


def _korn_graubard(is_right: NDArray[np.bool_], clusters: Array) -> float:
    """The effective number of trials, from how the accuracy varies between clusters (Korn and Graubard, 1998)."""
    from scipy.special import stdtrit

    _, cluster_of = np.unique(clusters, return_inverse=True)
    count = cluster_of.max() + 1
    p = is_right.mean()
    if count == 1 or p in (0, 1):  # then there is nothing to measure
        return 0.0
    deviations = np.bincount(cluster_of, is_right - p) / len(is_right)
    variance = (deviations**2).sum() * count / (count - 1) + 1e-12
    return float(p * (1 - p) / variance * (Z / stdtrit(count - 1, 0.975)) ** 2)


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
    groups = len(np.unique(trials[:, 0]))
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
