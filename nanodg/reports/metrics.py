"""An accuracy's interval, AUROC and F1."""

import math
import statistics
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Z = statistics.NormalDist().inv_cdf(0.975)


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


def auroc(logits: Array, y: Array) -> float | None:
    """In percent. There is none unless two of the model's classes occur."""
    from scipy.special import logsumexp
    from sklearn.metrics import roc_auc_score

    present = [j for j in np.unique(y) if j < logits.shape[1]]
    if len(present) < 2:
        return None
    areas = []
    for j in present:
        others = np.delete(logits, j, axis=1).astype(float)
        log_odds = logits[:, j] - logsumexp(others, axis=1)  # confident probabilities would all round to 1
        areas.append(roc_auc_score(y == j, log_odds))
    return 100 * statistics.fmean(areas)


def f1_by_class(predicted: Array, y: Array) -> dict[int, tuple[float, float, float]]:
    """Precision, recall and F1 in percent, for each class in y. A class that is never predicted gets 0."""
    from sklearn.metrics import precision_recall_fscore_support

    present = np.unique(y).tolist()
    precision, recall, f1, _ = precision_recall_fscore_support(y, predicted, labels=present, zero_division=0)
    return {j: (100 * precision[k], 100 * recall[k], 100 * f1[k]) for k, j in enumerate(present)}


def macro_f1(predicted: Array, y: Array) -> float:
    return statistics.fmean(f1 for _, _, f1 in f1_by_class(predicted, y).values())
