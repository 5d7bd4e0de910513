"""AUROC and F1."""

import numpy as np
import pytest

from nanodg.reports import metrics


@pytest.mark.parametrize("classes", [2, 4])
def test_auroc_is_the_share_of_pairs_in_the_right_order(classes):
    rng = np.random.default_rng(classes)
    y = rng.integers(min(classes, 3), size=40)  # with four classes, one does not occur
    logits = rng.normal(size=(40, classes)) + np.eye(classes)[y]
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    by_class = [np.mean([a > b for a in p[y == j, j] for b in p[y != j, j]]) for j in np.unique(y)]
    assert metrics.auroc(logits, y) == pytest.approx(100 * np.mean(by_class))
    assert metrics.auroc(logits, np.zeros(40, int)) is None


def test_auroc_tells_saturated_probabilities_apart():
    logits = np.array([[900.0, 0], [800, 0], [700, 0], [600, 0]])
    assert metrics.auroc(logits, np.array([0, 0, 1, 1])) == 100


def test_precision_recall_and_f1_agree_with_counting():
    rng = np.random.default_rng(0)
    for _ in range(20):
        y, predicted = rng.integers(4, size=12), rng.integers(1, 6, size=12)
        expected = {}
        for j in set(y):
            hits, named, present = ((y == j) & (predicted == j)).sum(), (predicted == j).sum(), (y == j).sum()
            expected[j] = pytest.approx(
                (100 * hits / max(named, 1), 100 * hits / present, 200 * hits / (named + present))
            )
        assert metrics.f1_by_class(predicted, y) == expected
