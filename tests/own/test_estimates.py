"""Intervals on a user's own data."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import closing_table, own, tree

from nanodg import predict
from nanodg.own import estimates


def interval(is_right, trials):
    return estimates.rates(is_right, np.zeros(len(trials), int), trials)[0].interval()


def test_wilsons_interval_in_closed_form():
    z, p, n = 1.959964, 10 / 21, 21
    centre, half = p + z**2 / (2 * n), z * (p * (1 - p) / n + z**2 / (4 * n**2)) ** 0.5
    expected = 100 * np.array([centre - half, centre + half]) / (1 + z**2 / n)
    assert interval(np.arange(n) < 10, np.arange(n)) == pytest.approx(expected)
    tenfold = np.repeat(np.arange(n), 10)
    assert interval(tenfold < 10, tenfold) == pytest.approx(expected)


@pytest.mark.parametrize("accuracy", [0.5, 0.9])
@pytest.mark.parametrize("largest, alike", [(1, 0), (10, 1), (10, 0.5)])
def test_the_interval_covers_the_true_accuracy(accuracy, largest, alike):
    """`alike` is how often an image shares the fate of its group."""
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(300):
        groups = np.repeat(np.arange(30), rng.integers(1, largest + 1, 30))
        draws = np.where(rng.random(len(groups)) < alike, rng.random(30)[groups], rng.random(len(groups)))
        low, high = interval(draws < accuracy, groups)
        covered.append(low <= 100 * accuracy <= high)
    assert np.mean(covered) > 0.92


def test_a_model_that_finds_a_rare_class_beats_chance_and_one_that_ignores_it_does_not():
    y, groups = np.arange(400) < 40, np.arange(400)
    assert not estimates.of(np.eye(2)[y * 0], y * 1, groups, "ab")["beats_chance"]
    assert estimates.of(np.eye(2)[(y ^ (np.arange(400) % 8 == 0)) * 1], y * 1, groups, "ab")["beats_chance"]


def test_a_balanced_accuracys_trials_are_kishs_number_for_its_weights():
    rng = np.random.default_rng(0)
    y, trials = rng.choice(3, 200, p=[0.1, 0.2, 0.7]), rng.integers(40, size=200)
    weights = [1 / 3 / (y == j).sum() for j in y]
    expected = 1 / sum(sum(w for w, own in zip(weights, trials, strict=True) if own == t) ** 2 for t in range(40))
    assert estimates.mean(list(estimates.rates(y == 0, y, trials).values())).trials == pytest.approx(expected)


def test_the_closing_table_and_the_export_call_chance_chance(train, capsys):
    folder = train("unconditional", **own(tree(Path("set")), lr=0))
    assert re.search(r"target c +\| +20 \| +50.00 \| +30 to 70 \| +50.00", closing_table(folder))
    assert "no better than chance" in closing_table(folder)
    predict.Predictor(folder).export("model.pt2")
    assert "no better than chance" in capsys.readouterr().err
