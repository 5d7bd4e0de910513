"""The split's rules, on generated tables of sites and classes. They need no pixels and no training."""

import functools
from collections import Counter, defaultdict

import numpy as np
import pytest
from helpers import deal, sizes_of

from nanodg import settings
from nanodg.datasets.table import Row
from nanodg.own import estimates, units

SEEDS = range(300)


@functools.cache
def table_and_photos(seed):
    """One table in three has groups, one in three has patients in its names, and half have copies and look-alikes."""
    rng = np.random.default_rng([seed, 1])
    rows, photo_of = [], {}
    for (m, j), size in np.ndenumerate(sizes_of(seed)):
        for k in range(size):
            patient = f"p{m}-{j}-{k // 3}"
            name = [f"{k}.png", f"{patient}/view{k % 3}.png", f"class{j}.{k:04}.png"][seed % 3]
            group = patient if seed % 3 == 0 and size > 20 else ""
            path = f"{m}/{j}/{name}"
            rows.append(Row(path, f"site{m}", f"class{j}", name, group=group, content=path))
            photo_of[path] = path
    if seed % 2:
        large = [i for i, row in enumerate(rows) if sizes_of(seed)[:, int(row.label[5:])].sum() >= 60]
        chosen = rng.permutation(large)[: len(large) // 40 * 2]
        for k, (a, b) in enumerate(chosen.reshape(-1, 2)):
            photo_of[rows[b].content] = rows[a].content
            rows[b] = rows[b]._replace(content=rows[a if k % 2 else b].content)
    return rows, photo_of


def table(seed):
    return table_and_photos(seed)[0]


def photos(seed):
    return table_and_photos(seed)[1]


@functools.cache
def sides_of(seed):
    return deal(table(seed), ["elsewhere"], photos(seed), series="groups" if seed % 3 == 1 else "ask")


def test_the_tables_cover_the_range():
    shapes = np.array([sizes_of(seed).shape for seed in SEEDS])
    assert list(shapes.min(0)) == [1, 2] and shapes[:, 0].max() >= 29 and shapes[:, 1].max() >= 49


def test_about_80_percent_train_unless_validating_every_class_needs_more():
    shares = []
    for seed in SEEDS:
        rows, counts = table(seed), Counter(sides_of(seed))
        class_sizes = sizes_of(seed).sum(0)
        needed = np.maximum(0.1 * class_sizes, np.minimum(3, class_sizes - 1)).sum()  # a patient has three images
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
            for link in (
                ("content", row.content),
                ("photo", photos(seed)[row.content]),
                ("group", row.group or row.path),
            ):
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
            for flag, link in ("drop", photos(seed).get), ("keep", str):
                known = {link(row.content) for row in in_target}
                sides = deal(rows, ["site0"], photos(seed), look_alikes=flag)
                for row, side in zip(rows, sides, strict=True):
                    assert (side == "target") == (row.domain == "site0")
                    assert (side == "dropped") == (row.domain != "site0" and link(row.content) in known), seed


def test_the_order_of_the_rows_changes_no_split():
    for seed in SEEDS[::7]:
        assert deal(table(seed)[::-1], ["elsewhere"], photos(seed), series="groups" if seed % 3 == 1 else "ask")[
            ::-1
        ] == sides_of(seed), seed


def test_a_wrong_likeness_costs_neither_images_nor_validation():
    for seed in SEEDS[::5]:
        rows = [row._replace(content=row.path) for row in table(seed)]
        if sizes_of(seed).sum(0).max() > 1:
            assert deal(rows, [], {row.path: "scene" for row in rows}) == deal(rows), seed


KINDS = settings.Shared(series="kinds")


def test_repeating_images_narrows_no_interval():
    for seed in SEEDS[::5]:
        rows = table(seed)
        y = np.array([int(row.label[5:]) for row in rows])
        is_right = np.random.default_rng(seed).random(len(rows)) < 0.7
        again = [row._replace(path=f"copy of {row.path}") for row in rows]
        resaved = [row._replace(content=f"JPEG of {row.content}") for row in rows]
        photo_of = photos(seed) | {f"JPEG of {content}": photo for content, photo in photos(seed).items()}
        once = estimates.rates(is_right, y, units.trials(rows, photo_of, KINDS))
        thrice = estimates.rates(
            np.tile(is_right, 3), np.tile(y, 3), units.trials(rows + again + resaved, photo_of, KINDS)
        )
        assert np.array(list(thrice.values())) == pytest.approx(np.array(list(once.values()))), seed


@pytest.mark.parametrize("kind", ["{}_{:02}.png", "{}/{}.png", "{}_jpg.rf.{}.jpg", "look-alikes"])
def test_a_few_subjects_with_many_images_each_stay_whole(kind):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        sites, subjects, images = rng.integers(1, 5), rng.integers(3, 12), rng.integers(2, 21)
        rows, subject_of, photo_of = [], [], {}
        for m, j, k, n in np.ndindex(sites, 2, subjects, images):
            subject_of.append(100 * m + 50 * j + k)
            name = f"{rng.integers(10**9)}.png" if kind == "look-alikes" else kind.format(subject_of[-1], n)
            photo_of[name] = str(subject_of[-1]) if kind == "look-alikes" else name
            rows.append(Row(f"{m}/{j}/{name}", f"site{m}", f"class{j}", name, content=name))
        sides = deal(rows, [], photo_of, series="ask" if sites * subjects >= 10 or ".rf." in kind else "groups")
        assert len(set(zip(subject_of, sides, strict=True))) == len(set(subject_of)), seed
        assert "validation" in sides and sides.count("train") >= (0.66 if sites * subjects >= 10 else 0.33) * len(
            rows
        ), seed
