"""The rules for a user's own data, on generated tables of sites and classes. They need no pixels and no training."""

import functools
from collections import Counter, defaultdict

import numpy as np
import pytest

from nanodg import evaluate, settings
from nanodg.datasets import splitting, units
from nanodg.datasets.table import Domain, Row
from nanodg.reports import estimates, measures
from nanodg.training import batches, sampling

SEEDS = range(300)
RULES = splitting.Rules(0.1, 0.1, own_data=True)
BALANCED = settings.Shared(balance_classes=True, balance_domains=True, batch_size=50)


@functools.cache
def sizes_of(seed):
    """(sites, classes). Pairs may be missing, tiny or huge, and a site may have one class."""
    rng = np.random.default_rng(seed)
    shape = round(30 ** rng.random()), round(2 * 25 ** rng.random())
    typical = rng.choice([1, 3, 8, 30]) if np.prod(shape) < 60 else rng.choice([1, 3])
    sizes = np.ceil(typical * rng.lognormal(0, rng.choice([0, 0.5, 1.2]), shape)).astype(int)
    sizes[rng.random(shape) < rng.choice([0, 0.3, 0.8])] = 0
    if rng.random() < 0.3:
        sizes[rng.integers(shape[0]), rng.integers(shape[1])] = 400
    for j in np.flatnonzero(sizes.sum(0) == 0):
        sizes[rng.integers(shape[0]), j] = typical
    return sizes[sizes.any(1)]


@functools.cache
def table(seed):
    """One table in three has groups, one in three has patients in its names, and half have copies and look-alikes."""
    rng = np.random.default_rng([seed, 1])
    rows = []
    for (m, j), size in np.ndenumerate(sizes_of(seed)):
        for k in range(size):
            patient = f"p{m}-{j}-{k // 3}"
            name = [f"{k}.png", f"{patient}/view{k % 3}.png", f"class{j}.{k:04}.png"][seed % 3]
            group = patient if seed % 3 == 0 and size > 20 else ""
            path = f"{m}/{j}/{name}"
            rows.append(Row(path, f"site{m}", f"class{j}", name, group=group, content=path, photo=path))
    if seed % 2:
        large = [i for i, row in enumerate(rows) if sizes_of(seed)[:, int(row.label[5:])].sum() >= 60]
        chosen = rng.permutation(large)[: len(large) // 40 * 2]
        for k, (a, b) in enumerate(chosen.reshape(-1, 2)):
            rows[b] = rows[b]._replace(photo=rows[a].photo, content=rows[a if k % 2 else b].content)
    return rows


@functools.cache
def sides_of(seed):
    return splitting.split(table(seed), [], RULES)


def as_split(sizes):
    labels = [np.repeat(np.arange(sizes.shape[1]), row) for row in sizes]
    domains = [Domain(np.zeros((len(y), 1, 1, 1)), y, y) for y in labels]
    return batches.Split(domains, [np.arange(len(y)) for y in labels], 1, range(len(labels)))


def test_the_tables_cover_the_range():
    shapes = np.array([sizes_of(seed).shape for seed in SEEDS])
    assert list(shapes.min(0)) == [1, 2] and shapes[:, 0].max() >= 29 and shapes[:, 1].max() >= 49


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
            by_class = estimates.rates(is_right[split.d == m], y, np.arange(len(y)))
            runs.append(dict(target=m, seed=0, target_estimate={"by_class": by_class}))
        score = measures.over(runs, "target", "balanced accuracy")
        assert score.mean == pytest.approx(score.chance) == 100 / classes and score.interval()[0] < score.chance


def test_about_80_percent_train_unless_validating_every_class_needs_more():
    shares = []
    for seed in SEEDS:
        rows, counts = table(seed), Counter(sides_of(seed))
        class_sizes = sizes_of(seed).sum(0)
        needed = np.maximum(0.1 * class_sizes, np.minimum(3, class_sizes / 2)).sum()  # a patient has three images
        assert counts["train"] >= min(0.75 * len(rows), len(rows) - needed) - 2, seed
        if class_sizes.min() >= 10:
            assert counts["train"] <= 0.88 * len(rows) + 2, seed
            shares.append(counts["train"] / len(rows))
    assert len(shares) > 100 and np.mean(shares) == pytest.approx(0.8, abs=0.015)


def test_every_class_trains_and_is_validated_in_as_many_sites_as_its_share_allows():
    for seed in SEEDS:
        sites = defaultdict(set)
        for row, side in zip(table(seed), sides_of(seed), strict=True):
            sites[row.label, side].add(row.domain)
        assert {row.domain for row in table(seed)} == set().union(*(sites[k] for k in list(sites) if k[1] == "train"))
        for j, sizes in enumerate(sizes_of(seed).T):
            assert sites[f"class{j}", "train"], seed
            if (sizes > 1).any():
                assert sites[f"class{j}", "validation"], seed
            if seed % 6 == 2:  # no unit has two classes
                largest_block = max(1, min(8, sizes.max() // 2), sizes.max() // 10)
                allowed = min((sizes > 1).sum(), int(0.1 * sizes.sum() / largest_block))
                assert len(sites[f"class{j}", "validation"]) >= allowed, seed


def test_no_unit_is_on_two_sides_and_nothing_is_dropped():
    parted = patients = 0
    for seed in SEEDS:
        sides = defaultdict(set)
        for row, side in zip(table(seed), sides_of(seed), strict=True):
            assert side != "dropped", seed
            for link in ("content", row.content), ("photo", row.photo), ("group", row.group or row.path):
                sides[link].add(side)
            if seed % 3 == 1 and sizes_of(seed)[int(row.domain[4:]), int(row.label[5:])] >= 5:
                sides["patient", row.name.partition("/")[0]].add(side)
        for (kind, _), found in sides.items():
            if kind == "patient" and seed % 2:  # copies tie patients together, and a block cannot grow without end
                patients += 1
                parted += len(found) > 1
            else:
                assert len(found) == 1, (seed, kind)
    assert patients > 1000 and parted < 0.005 * patients


def test_only_what_the_target_has_is_dropped():
    for seed in SEEDS[1::4]:
        rows = table(seed)
        if len(sizes_of(seed)) > 1:
            in_target = [row for row in rows if row.domain == "site0"]
            for keep, field in (False, "photo"), (True, "content"):
                known = {getattr(row, field) for row in in_target}
                sides = splitting.split(rows, ["site0"], RULES._replace(keep_look_alikes=keep))
                for row, side in zip(rows, sides, strict=True):
                    assert (side == "target") == (row.domain == "site0")
                    assert (side == "dropped") == (row.domain != "site0" and getattr(row, field) in known), seed


def test_the_order_of_the_rows_changes_no_split():
    for seed in SEEDS[::7]:
        assert splitting.split(table(seed)[::-1], [], RULES)[::-1] == sides_of(seed), seed


def test_a_wrong_likeness_costs_neither_images_nor_validation():
    for seed in SEEDS[::5]:
        one_scene = [row._replace(photo="scene", content=row.path) for row in table(seed)]
        distinct = [row._replace(photo=row.path, content=row.path) for row in table(seed)]
        if sizes_of(seed).sum(0).max() > 1:
            assert splitting.split(one_scene, [], RULES) == splitting.split(distinct, [], RULES), seed


def test_repeating_images_narrows_no_interval():
    for seed in SEEDS[::5]:
        rows = table(seed)
        y = np.array([int(row.label[5:]) for row in rows])
        is_right = np.random.default_rng(seed).random(len(rows)) < 0.7
        again = [row._replace(name=f"copy of {row.name}") for row in rows]
        resaved = [row._replace(content=f"JPEG of {row.content}") for row in rows]
        once = estimates.rates(is_right, y, units.trials(rows, by_looks=True))
        thrice = estimates.rates(np.tile(is_right, 3), np.tile(y, 3), units.trials(rows + again + resaved, True))
        assert np.array(list(thrice.values())) == pytest.approx(np.array(list(once.values()))), seed


@pytest.mark.parametrize("kind", ["{}_{:02}.png", "{}/{}.png", "{}_jpg.rf.{}.jpg", "look-alikes"])
def test_a_few_subjects_with_many_images_each_stay_whole(kind):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        sites, subjects, images = rng.integers(1, 5), rng.integers(3, 12), rng.integers(2, 21)
        rows, subject_of = [], []
        for m, j, k, n in np.ndindex(sites, 2, subjects, images):
            subject_of.append(100 * m + 50 * j + k)
            name = f"{rng.integers(10**9)}.png" if kind == "look-alikes" else kind.format(subject_of[-1], n)
            photo = str(subject_of[-1]) if kind == "look-alikes" else name
            rows.append(Row(f"{m}/{j}/{name}", f"site{m}", f"class{j}", name, content=name, photo=photo))
        sides = splitting.split(rows, [], RULES)
        assert len(set(zip(subject_of, sides, strict=True))) == len(set(subject_of)), seed
        assert "validation" in sides and sides.count("train") >= 0.66 * len(rows), seed
