"""Balancing classes and sites in the batches and in selection."""

import re
from itertools import product
from pathlib import Path

import cases
import numpy as np
import pytest
from helpers import load, own, resolve, result, sizes_of, tree, unrelated
from PIL import Image

from nanodg import data, evaluate, runner, settings
from nanodg.compare import measures
from nanodg.own import estimates
from nanodg.reports import overview
from nanodg.runs import opening
from nanodg.training import batches, sampling


def test_balancing_draws_each_pair_equally_up_to_a_limit(monkeypatch):
    splits = load(tree(Path("set"), n=50), "c", prior_shift=0.9)
    assert sorted(splits.counts.flatten().tolist()) == [4, 4, 40, 40]

    def shares(**flags):
        order = sampling.order(splits.train, resolve(dataset="set", **flags))
        drawn = np.concatenate([order(step) for step in range(110)])
        return sorted(np.bincount(2 * splits.train.y[drawn] + splits.train.d[drawn]) / len(drawn))

    assert shares() == pytest.approx([0.25] * 4)
    assert (
        shares(balance_domains=False) == shares(balance_classes=False) == pytest.approx(np.array([1, 1, 10, 10]) / 22)
    )
    monkeypatch.setattr(sampling, "MAX_PAIR_REPEATS", 3)
    assert shares() == pytest.approx(np.array([3, 3, 8, 8]) / 22, abs=0.005)
    assert not resolve(dataset="pacs", balance_classes=True).balance_domains
    lengths = {
        runner.count_steps(resolve(dataset="set", epochs=4, balance_domains=b), splits.train) for b in (True, False)
    }
    assert lengths == {11}


def test_naming_the_site_cannot_win_validation(train, capsys):
    file = cases.validation_from_one_site("set")
    validation = load(file, "none").validation
    assert len(set(zip(validation.d, validation.y, strict=True))) == 4
    by_site = validation.d == validation.y
    assert evaluate.accuracy(by_site) > 80 and evaluate.site_balanced_accuracy(
        by_site, validation.y, validation.d
    ) == pytest.approx(50)
    folder = train("unconditional", **own(file, "none", evaluations=1))
    assert re.search("the domain alone predicts .* 9[456]%", capsys.readouterr().err)
    run = opening.load(folder)
    score = evaluate.score(
        run.model, load(file, "none", image_size=16).validation, runner.torch.device("cpu"), runner.torch.float32
    )
    is_right = score.predicted == validation.y
    expected = 0
    for m, j in product((0, 1), (0, 1)):
        site_share = np.mean([np.mean(validation.d[validation.y == k] == m) for k in (0, 1)])
        expected += 100 * site_share * is_right[(validation.d == m) & (validation.y == j)].mean() / 2
    assert result(folder)["balanced_validation_accuracy"] == pytest.approx(expected)


def test_how_well_the_site_alone_predicts():
    assert overview.domain_alone(np.array([[90, 1, 0], [10, 9, 0]])) == pytest.approx((90, 50))
    assert overview.domain_alone(np.array([[90, 9], [10, 1]])) == pytest.approx((50, 50))


SEEDS = range(300)


BALANCED = settings.Shared(balance_classes=True, balance_domains=True, batch_size=50)


def as_split(sizes):
    labels = [np.repeat(np.arange(sizes.shape[1]), row) for row in sizes]
    domains = [data.Domain(np.zeros((len(y), 1, 1, 1)), y, y) for y in labels]
    return batches.Split(domains, [np.arange(len(y)) for y in labels], 1, range(len(labels)))


def test_classes_share_the_batches_equally_and_a_site_has_one_share_of_them_all_up_to_the_limit():
    for seed in SEEDS:
        sizes = sizes_of(seed)
        split = as_split(sizes)
        expected = np.zeros(sizes.shape)
        np.add.at(expected, (split.d, split.y), sampling.repeats_of(split, BALANCED))
        assert expected.sum(0) == pytest.approx(expected.sum() / sizes.shape[1]), seed
        shares, limits = expected / expected.sum(0), 30 * sizes / sizes.sum(0)
        wanted = (sizes / sizes.sum(0)).mean(1, keepdims=True)
        assert shares == pytest.approx(np.minimum(wanted * (shares / wanted).max(0), limits)), seed

        pool = sampling.pool_of(split, BALANCED)
        order = sampling.order(split, BALANCED)
        drawn = np.concatenate([order(step) for step in range(pool.size // 50 + 1)])[: pool.size]
        counts = np.zeros(sizes.shape)
        np.add.at(counts, (split.d[drawn], split.y[drawn]), 1)
        assert np.abs(counts - expected).max() < 1.5 and np.ptp(counts.sum(0)) <= 1, seed


@pytest.mark.parametrize(
    "sizes, shares",
    [
        ([[90, 10], [10, 90]], [[0.5, 0.5], [0.5, 0.5]]),  # a prior shift: the sites share evenly
        ([[98, 980], [2, 20]], [[0.98, 0.98], [0.02, 0.02]]),  # the site tells nothing, so a tiny one stays tiny
        ([[900, 0], [100, 100]], [[0.45, 0], [0.55, 1]]),  # a site with one class makes room for one with both
        ([[999, 1], [1, 999]], [[0.97, 0.03], [0.03, 0.97]]),  # the limit on repeats
    ],
)
def test_worked_shares_of_the_sites(sizes, shares):
    split = as_split(np.array(sizes))
    found = np.zeros((2, 2))
    np.add.at(found, (split.d, split.y), sampling.shares_of_class(split.y, split.d))
    assert found == pytest.approx(np.array(shares))


def test_every_image_is_drawn_as_often_as_its_repeats():
    split = as_split(np.array([[70, 3], [9, 0], [1, 20]]))
    pool = sampling.pool_of(split, BALANCED)
    drawn = np.bincount(np.concatenate([pool.epoch(number) for number in range(2000)]))
    assert drawn / 2000 == pytest.approx(sampling.repeats_of(split, BALANCED), abs=0.04)


def test_a_model_with_one_answer_scores_chance_in_selection_and_in_a_sweep():
    for seed in SEEDS:
        split = as_split(sizes_of(seed))
        classes = sizes_of(seed).shape[1]
        is_right = split.y == seed % classes
        assert evaluate.site_balanced_accuracy(is_right, split.y, split.d) == pytest.approx(100 / classes)
        runs = []
        for m in np.unique(split.d):
            y = split.y[split.d == m]
            by_class = estimates.rates(is_right[split.d == m], y, unrelated(len(y)))
            runs.append(dict(target=m, seed=0, target_estimate={"by_class": by_class}))
        score = measures.over(runs, "target", "balanced accuracy")
        assert score.mean <= score.chance + 1e-6 and score.interval()[0] < score.chance
        if sizes_of(seed).sum(0).min() >= 50 / classes:  # no class is so small that its weight is limited
            assert score.mean == pytest.approx(score.chance) == 100 / classes


@pytest.mark.parametrize("method", ["irm", "rex", "coral", "groupdro"])
def test_a_method_that_shares_its_batches_among_sites_learns_a_class_that_one_site_has(train, method):
    rng = np.random.default_rng(0)
    for site, label, count in [("hospital", 1, 60), ("hospital", 0, 8), ("new", 0, 40), ("new", 1, 40)] + [
        (f"clinic{k}", 0, 8) for k in range(10)
    ]:
        Path("set", site, f"class{label}").mkdir(parents=True)
        for k in range(count):
            pixels = (rng.normal(100, 40, (8, 8, 3)) + [15 * label, -15 * label, 0]).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(f"set/{site}/class{label}/{k}.png")
    flags = own("set", "new", image_size=8, steps=100, batch_size=44, lr=1e-3, validation=0, test=0, augment="none")
    by_class = result(train(method, **flags))["target_estimate"]["by_class"]
    assert min(by_class["class0"][0], by_class["class1"][0]) > 70


def test_the_class_weights_undo_the_sites_equal_shares(train, monkeypatch):
    tree(Path("set"), domains="a")
    tree(Path("set"), domains="bcd", classes=["cat"], seed=1)
    found = {}
    monkeypatch.setattr(runner.Run, "log", lambda run, **_: found.update({run.settings.method: run.class_weights}))
    for method in "rex", "unconditional":
        train(method, **own("set", "none", steps=1, validation=0, test=0))
    dogs = 1 / 4 * 1 / (1 + 5 / 8)  # site a's share of the batches, and in it the dogs' share: a has 5/8 of the cats'
    assert found["rex"].tolist() == pytest.approx([0.5 / (1 - dogs), 0.5 / dogs]) and found["unconditional"] is None
