"""The split of a user's own images: nothing leaks, and rare classes are kept."""

import shutil
from collections import Counter, defaultdict
from pathlib import Path

import cases
import numpy as np
import pytest
from helpers import deal, load, own, picture, result, rows_of, saved_split, tree

from nanodg import Error
from nanodg.datasets.table import Row
from nanodg.reports import overview
from nanodg.runs import opening


def test_groups_keep_every_pair_in_training():
    rows = [
        Row("", d, j, str(k), group=f"{d}{j}{k % groups}", content=f"{d}{j}{k}")
        for d, groups in (("a", 1), ("b", 10))
        for j in "xy"
        for k in range(20)
    ]
    sides = deal(rows)
    assert set(sides[:40]) == {"train"} and Counter(sides[40:]) == dict(train=24, validation=8, test=8)


def split(rows, target=None, **flags):
    return deal(rows, [target] if target else [], **flags)


@pytest.mark.parametrize("seed", range(40))
def test_nothing_leaks(seed):
    rng, rows = np.random.default_rng(seed), []
    for k in range(rng.integers(60, 200)):
        domain, label = str(rng.choice(list("abct"))), str(rng.choice(list("wxyz"), p=[0.02, 0.08, 0.3, 0.6]))
        given = str(rng.choice(["", "train", "validation", "test"], p=[0.3, 0.6, 0.05, 0.05])) if seed % 2 else ""
        group = f"g{rng.integers(60)}" if rng.random() < 0.5 else ""
        content = str(rng.integers(400))
        rows.append(Row(str(k), domain, label, str(k), given, group, content=content))
    sides = split(rows, "t")
    assert sides == split(rows[::-1], "t")[::-1]
    seen, kept = defaultdict(set), defaultdict(set)
    for row, side in zip(rows, sides, strict=True):
        assert (side == "target") == (row.domain == "t")
        if side not in ("target", "dropped"):
            assert row.split in ("", "train", side)
            kept[row.label].add(side)
        if side != "dropped":
            for link in {row.content, row.group} - {""}:
                seen[link].add(side)
    assert all(len(found) == 1 for found in seen.values())
    assert seed % 2 or all("train" in found for found in kept.values())


def test_groups_that_every_domain_has_need_the_flag():
    rows = [row._replace(group=f"object{k % 10}") for domain in "abt" for k, row in enumerate(rows_of(50, domain))]
    with pytest.raises(Error, match="(?s)--groups-per-domain.*--shared-groups"):
        split(rows, "t")
    assert Counter(split(rows, "t", shared_groups=True)) == dict(train=80, validation=10, test=10, target=50)


def test_a_rare_class_is_trained_on_and_scored():
    rows = rows_of(95) + rows_of(5, label="rare") + rows_of(2, label="pair") + rows_of(1, label="one")
    sides = split([row._replace(name=row.content) for row in rows])
    assert Counter(sides[95:100]) == dict(train=3, validation=1, test=1)
    assert sorted(sides[100:102]) == ["train", "validation"] and sides[102] == "train"
    with pytest.raises(Error, match="no source image is left"):
        split(rows_of(5, split="test"))


def test_the_users_split_is_kept_and_copies_stay_on_one_side(train, tmp_path):
    for k, part in enumerate(["train", "test"]):
        tree(tmp_path / "set" / part, seed=k)
    shutil.copy("set/test/a/cat/0-0.png", "set/train/a/cat/of test.png")
    picture([0, 2, 0, 0], 0, 2).save("set/train/b/cat/of target.bmp")  # other bytes, and the same pixels
    folder = train("conditional", **own("set"))
    rows = saved_split(folder)
    assert list(rows[0]) == ["path", "domain", "class", "split"] and all(
        Path("set", row["path"]).exists() for row in rows
    )
    sides = Counter((row["path"].partition("/")[0], row["split"]) for row in rows if row["domain"] != "c")
    assert sides == {("test", "test"): 40, ("train", "train"): 36, ("train", "validation"): 4, ("train", "dropped"): 2}
    assert result(folder)["n_target"] == 40


def test_a_domain_that_is_kept_whole_for_validation(train, tmp_path):
    tree(tmp_path / "set" / "train", "abc", n=30)
    tree(tmp_path / "set" / "val", "d", seed=1)
    for method in "ciddg", "rex", "context":
        folder = train(method, **own("set"))
        assert opening.load(folder).config["domains"] == ["a", "b"]
    assert {row["domain"] for row in saved_split(folder) if row["split"] == "validation"} == {"d"}


def sides_of_patients(splits, patient):
    sides = defaultdict(set)
    for row, side in splits.assignments:
        sides[patient(row.path)].add(side)
    return Counter(map(tuple, sides.values()))


def test_patients_who_are_named_only_in_a_path_stay_on_one_side():
    splits = load(cases.patients_in_paths("set"), "none")
    assert sides_of_patients(splits, lambda path: path.split("/")[1]) == {
        ("train",): 32,
        ("validation",): 4,
        ("test",): 4,
    }
    assert "neighbouring names" in overview.of_data(splits, None) and "column `group`" in splits.extras.notes()[0]


@pytest.mark.parametrize("in_class_folders", [False, True])
def test_a_patients_eyes_stay_on_one_side_although_their_classes_differ(in_class_folders):
    splits = load(cases.patients_in_file_names("set", in_class_folders), "none")
    sides = sides_of_patients(splits, lambda path: Path(path).name.partition("_")[0])
    assert set(sides) == {("train",), ("validation",), ("test",)} and sides["train",] == pytest.approx(72, abs=2)


def test_many_tiny_pairs_leave_80_percent_to_train_on():
    rows = [row for m in range(10) for j in range(20) for row in rows_of(3, f"site{m}", f"class{j}")]
    sides = split(rows)
    assert Counter(sides) == pytest.approx(dict(train=480, validation=60, test=60), abs=3)
    validated = {(row.label, row.domain) for row, side in zip(rows, sides, strict=True) if side == "validation"}
    sites = Counter(label for label, _ in validated)
    assert len(sites) == 20 and min(sites.values()) >= 2 and len(validated) >= 55
