"""How far an accuracy can be trusted, given the number of images or groups behind it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanodg import evaluate

Estimate = dict[str, Any]
HEADINGS = ["images", "accuracy", "95% interval", "chance", "balanced accuracy"]
NOTES = ["interval: for more images like these, and not for another site; it counts a group's images as one trial"]
NOTES += ["chance: always naming the commonest class; balanced: the mean over the classes of each one's accuracy"]


def interval(is_right: NDArray[np.bool_], groups: NDArray[Any]) -> tuple[float, float]:
    """Wilson's 95% interval, in percent. A group is one trial, and so is an image whose group is empty."""
    from scipy.stats import binomtest

    sizes = np.array([*Counter(groups[groups != ""]).values(), *[1] * int((groups == "").sum())])
    trials = round(sizes.sum() ** 2 / (sizes**2).sum())  # Kish's effective number: fewer, if the sizes are unequal
    low, high = binomtest(round(is_right.mean() * trials), trials).proportion_ci(method="wilson")
    return 100 * low, 100 * high


def of(is_right: NDArray[np.bool_], y: NDArray[Any], groups: NDArray[Any]) -> Estimate:
    classes, counts = np.unique(y, return_counts=True)
    chance = 100 * counts.max() / len(y)
    low, high = interval(is_right, groups)
    # Where one class is most of the images, a model that finds the rare ones may be useful without beating that.
    balanced_low = np.mean([interval(is_right[y == j], groups[y == j])[0] for j in classes])
    return {
        "images": len(y),
        "groups": len(set(groups) - {""}),
        "accuracy": evaluate.accuracy(is_right),
        "interval": [low, high],
        "chance": chance,
        "balanced_accuracy": evaluate.balanced_accuracy(is_right, y),
        "beats_chance": bool(low > chance or balanced_low > 100 / len(classes) or len(classes) == 1),
    }


def table(rows: Sequence[tuple[str, Estimate | None]], heading: str) -> tuple[list[list[str]], list[str]]:
    """A grid with a row for each name, and its notes."""
    grid = [[heading, *HEADINGS]]
    for name, e in rows:
        if e is None:
            grid.append([name, "0", "-", "-", "-", "-"])
            continue
        count = f"{e['images']} in {e['groups']} groups" if e["groups"] else str(e["images"])
        span = "{:.0f} to {:.0f}".format(*e["interval"])
        grid.append([name, count, f"{e['accuracy']:.2f}", span, f"{e['chance']:.2f}", f"{e['balanced_accuracy']:.2f}"])
    weak = [name for name, e in rows if e and not e["beats_chance"]]
    return grid, NOTES + ([f"no better than chance, as far as these images tell: {'; '.join(weak)}"] if weak else [])
