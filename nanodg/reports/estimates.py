"""How far an accuracy can be trusted, given the number of images or groups behind it."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanodg import evaluate
from nanodg.reports import tables

Array = NDArray[Any]
Estimate = dict[str, Any]
HEADINGS = ["images", "accuracy", "95% interval", "chance", "balanced accuracy", "AUROC"]
NOTES = [
    "interval: for more images like these, and not for another site; it counts a group's images as one trial",
    "chance: always naming the commonest class; balanced: the mean over the classes of each one's accuracy",
    "AUROC: the area under the ROC curve, as the mean over the classes of each against the rest; 50 is chance",
]


def _trials(groups: Array) -> int:
    """A group is one trial, and so is an image whose group is empty. This is Kish's effective number of them."""
    sizes = np.array([*Counter(groups[groups != ""]).values(), *[1] * int((groups == "").sum())])
    return int(round(sizes.sum() ** 2 / (sizes**2).sum()))


def interval(is_right: NDArray[np.bool_], groups: Array) -> tuple[float, float]:
    """Wilson's 95% interval, in percent."""
    from scipy.stats import binomtest

    trials = _trials(groups)
    low, high = binomtest(round(is_right.mean() * trials), trials).proportion_ci(method="wilson")
    return 100 * low, 100 * high


def auroc(logits: Array, y: Array) -> float | None:
    """In percent. There is none unless two of the model's classes occur."""
    from scipy.special import log_softmax
    from sklearn.metrics import roc_auc_score

    present = [j for j in np.unique(y) if j < logits.shape[1]]
    if len(present) < 2:
        return None
    scores = log_softmax(logits.astype(float), axis=1)  # confident probabilities would all round to 1
    return 100 * float(roc_auc_score(y[:, None] == present, scores[:, present]))


def of(logits: Array, y: Array, groups: Array) -> Estimate:
    """logits: (N, classes). In y, a class that the model lacks has a number past its own."""
    is_right = logits.argmax(1) == y
    classes, counts = np.unique(y, return_counts=True)
    chance = 100 * counts.max() / len(y)
    low, high = interval(is_right, groups)
    # Where one class is most of the images, a model that finds the rare ones may be useful without beating that.
    balanced_low = np.mean([interval(is_right[y == j], groups[y == j])[0] for j in classes])
    guess = 1 / len(classes)
    variance_of_guessing = sum(guess * (1 - guess) / _trials(groups[y == j]) for j in classes) / len(classes) ** 2
    return {
        "images": len(y),
        "groups": len(set(groups) - {""}),
        "accuracy": evaluate.accuracy(is_right),
        "interval": [low, high],
        "chance": chance,
        "balanced_accuracy": evaluate.balanced_accuracy(is_right, y),
        "balanced_chance": 100 * guess,
        "balanced_chance_std": 100 * math.sqrt(variance_of_guessing),
        "auroc": auroc(logits, y),
        "beats_chance": bool(low > chance or balanced_low > 100 * guess or len(classes) == 1),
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
