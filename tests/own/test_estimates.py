"""Intervals on a user's own data."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import closing_table, interval, own, tree, unrelated
from PIL import Image

from nanodg import predict, sweep
from nanodg.own import estimates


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
    y, groups = np.arange(400) < 40, unrelated(400)
    assert not estimates.of(np.eye(2)[y * 0], y * 1, groups, "ab")["beats_chance"]
    assert estimates.of(np.eye(2)[(y ^ (np.arange(400) % 8 == 0)) * 1], y * 1, groups, "ab")["beats_chance"]


def test_a_balanced_accuracys_trials_are_kishs_number_for_its_weights():
    rng = np.random.default_rng(0)
    y, trials = rng.choice(3, 200, p=[0.1, 0.2, 0.7]), rng.integers(40, size=200)
    weights = [1 / 3 / (y == j).sum() for j in y]
    expected = 1 / sum(sum(w for w, own in zip(weights, trials, strict=True) if own == t) ** 2 for t in range(40))
    assert estimates.mean(list(estimates.rates(y == 0, y, np.stack([trials] * 2, 1)).values())).trials == pytest.approx(
        expected
    )


def test_the_closing_table_and_the_export_call_chance_chance(train, capsys):
    folder = train("unconditional", **own(tree(Path("set")), lr=0))
    assert re.search(r"target c +\| +20 \| +50.00 \| +30 to 70 \| +50.00", closing_table(folder))
    assert "no better than chance" in closing_table(folder)
    predict.Predictor(folder).export("model.pt2")
    assert "no better than chance" in capsys.readouterr().err


@pytest.mark.parametrize("accuracy", [0.5, 0.8, 0.95])
@pytest.mark.parametrize("series, size", [(6, 40), (18, 40), (60, 4)])
@pytest.mark.parametrize("correlation", [0, 0.1, 0.5, 0.99])
def test_the_interval_covers_the_accuracy_whether_or_not_a_series_is_a_real_cluster(
    accuracy, series, size, correlation
):
    rng = np.random.default_rng(0)
    trials = np.stack([np.arange(series * size), np.repeat(np.arange(series), size)], 1)
    covered, widths = [], []
    for _ in range(400):
        concentration = 1 / max(correlation, 1e-9) - 1
        own_accuracies = rng.beta(accuracy * concentration, (1 - accuracy) * concentration, series)
        is_right = rng.random(len(trials)) < own_accuracies[trials[:, 1]]
        low, high = estimates.rates(is_right, np.zeros(len(trials), int), trials)[0].interval()
        covered.append(low <= 100 * accuracy <= high)
        widths.append((high - low) / np.ptp(interval(is_right, trials[:, 0])))
    # Where a few bad series hold most of the errors, a small sample may have none of them.
    assert np.mean(covered) > (0.8 if (accuracy, correlation) == (0.95, 0.5) else 0.9)
    assert correlation > 0 or np.mean(widths) < 1.45  # a wrong guess costs little


def test_slices_of_patients_with_meaningless_labels_get_no_recommendation(capsys):
    rng = np.random.default_rng(7)
    for site, patient in np.ndindex(3, 6):
        body = Image.fromarray(rng.integers(40, 215, (2, 2, 3), np.uint8)).resize((16, 16), Image.Resampling.BILINEAR)
        folder = Path("set", f"site{site}", ("healthy", "ill")[patient % 2])
        folder.mkdir(parents=True, exist_ok=True)
        for i in range(40):
            pixels = (np.asarray(body) + rng.normal(0, 15, (16, 16, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"patient{site}{patient:02}_{i:03}.png")
    flags = (
        "--dataset set --methods erm --backbone digits-small --image-size 16 --steps 40 --lr 3e-3 --look-alikes keep"
    )
    sweep.main(flags.split())
    low, high = re.search(r"that may be (\d+) to (\d+).*no method is recommended", capsys.readouterr().out).groups()
    assert int(high) - int(low) > 30  # 720 independent images would give 7
