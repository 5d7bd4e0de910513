"""Splits that cannot leak, rare classes, and scoring on new data."""

import csv
import hashlib
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import cases
import numpy as np
import pytest
import torch
from helpers import load, own, picture, resolve, result, tree

from nanodg import Error, analyze, evaluate, predict, settings
from nanodg.datasets import splitting
from nanodg.datasets.table import Row
from nanodg.reports import closing, comparison, grouping, overview
from nanodg.runs import opening
from nanodg.training import sampling


def rows_of(n, domain="a", label="x", **fields):
    rows = [Row(f"{k}", domain, label, f"{k}.jpg", content=f"{domain}{label}{k}")._replace(**fields) for k in range(n)]
    return [row._replace(photo=row.content) for row in rows]


def split(rows, target=None, dataset="mine", **flags):
    s = resolve(dataset=dataset, **flags)
    rules = splitting.Rules(s.validation, s.test, s.own_data, s.balances, s.shared_groups)
    return splitting.split(rows, [target] if target else [], rules)


@pytest.mark.parametrize("n", [10, 95, 1000])
def test_a_benchmark_is_split_by_the_hash_of_its_names(n):
    rows = rows_of(n, "photo", "dog")
    ranked = sorted(range(n), key=lambda k: hashlib.sha256(f"photo/dog/{k}.jpg".encode()).digest())
    sides, tenth = split(rows, dataset="pacs"), round(n / 10)
    assert [sides[k] for k in ranked] == ["test"] * tenth + ["validation"] * tenth + ["train"] * (n - 2 * tenth)


@pytest.mark.parametrize("seed", range(40))
def test_nothing_leaks(seed):
    rng, rows = np.random.default_rng(seed), []
    for k in range(rng.integers(60, 200)):
        domain, label = str(rng.choice(list("abct"))), str(rng.choice(list("wxyz"), p=[0.02, 0.08, 0.3, 0.6]))
        given = str(rng.choice(["", "train", "validation", "test"], p=[0.3, 0.6, 0.05, 0.05])) if seed % 2 else ""
        group = f"g{rng.integers(60)}" if rng.random() < 0.5 else ""
        content = str(rng.integers(400))
        rows.append(Row(str(k), domain, label, str(k), given, group, content=content, photo=content))
    sides = split(rows, "t")
    assert sides == split(rows[::-1], "t")[::-1]
    seen, kept = defaultdict(set), defaultdict(set)
    for row, side in zip(rows, sides, strict=True):
        assert (side == "target") == (row.domain == "t")
        if side not in ("target", "dropped"):
            assert row.split in ("", "train", side)
            kept[row.label].add(side)
        if side != "dropped":
            for link in {row.photo, row.group} - {""}:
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


def saved_split(folder):
    with open(folder / "split.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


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


def test_a_csv_file_trains_as_its_folder_does(train, tmp_path):
    root = tree(tmp_path / "set")
    lines = [f"{path.relative_to(root)};{path.parent.name};{path.parts[-3]}" for path in root.rglob("*.png")]
    (root / "labels.csv").write_text("\n".join(["path;label;domain", *lines]))
    folder = train("unconditional", **own(root / "labels.csv", test=0.4))
    assert (
        result(folder)["dataset"] == "labels" and Counter(row["split"] for row in saved_split(folder))["target"] == 20
    )
    run = opening.load(folder)
    with torch.no_grad():
        assert (
            len(analyze.Analysis(folder, run.model, analyze.loading.load(run.settings), torch.device("cpu")).sources.y)
            == 16
        )


def imbalanced(root):
    tree(root, classes=("common", "rare"), n=95)
    for path in root.glob("*/rare/*.png"):
        if int(path.stem[2:]) >= 5:
            path.unlink()
    return root


def test_rare_classes_count_in_training_selection_and_tables(train, tmp_path):
    root = imbalanced(tmp_path / "set")
    s, splits = resolve(dataset=str(root)), load(root, "c")
    drawn = np.concatenate([sampling.order(splits.train, s)(step) for step in range(50)])
    assert np.bincount(splits.train.y[drawn]) == pytest.approx([800, 800], rel=0.05) and len(set(drawn)) == len(
        splits.train
    )
    assert not resolve(dataset="pacs").balance_classes

    folder = train("unconditional", **own(root, steps=30))
    assert result(folder)["balanced_target_accuracy"] == 100
    blind = train("unconditional", **own(root, steps=3, balance_classes=False))
    assert (result(blind)["target_accuracy"], result(blind)["balanced_target_accuracy"]) == (95, 50)
    printed = closing.table([blind])
    assert "balanced" in printed and "50.00" in printed and "oracle" not in printed and "paper" not in printed
    balanced, plain = comparison.make_tables(grouping.read([blind]))
    assert (plain.rows["unconditional"][0].mean, balanced.rows["unconditional"][0].mean) == (95, 50)
    assert result(blind)["balanced_validation_accuracy"] == 50  # so --choose cannot prefer it for its accuracy
    assert (plain.rows["(chance)"][0].mean, balanced.rows["(chance)"][0].mean) == (95, 50)
    log = [
        dict(validation_accuracy=90, balanced_validation_accuracy=90),
        dict(validation_accuracy=95, balanced_validation_accuracy=50),
    ]
    assert evaluate.select(log) is log[0] and "balanced_validation_accuracy" in opening.read_log(folder)[0]


def test_quick_makes_a_whole_pass_over_own_data(train, tmp_path, monkeypatch):
    preset = settings.preset
    monkeypatch.setattr(settings, "preset", lambda s: preset(s) | {"steps": 2})
    root = tree(tmp_path / "set")
    assert opening.load(train("unconditional", **own(root, steps=None, batch_size=5))).config["steps"] == 7  # 32 images
    assert opening.load(train("unconditional", **own(root, steps=3, batch_size=5))).config["steps"] == 3


def table_rows(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
    return {row[0]: row[1:] for row in rows}


def test_scoring_a_run_on_new_data(train, tmp_path, capsys):
    folder = train("conditional", **own(tree(tmp_path / "set"), steps=30))
    tree(tmp_path / "new", ["good"], ("Cat", "dog"), n=3, seed=1)
    tree(tmp_path / "new", ["swapped"], ("dog", "Cat", "eel"), n=2, seed=2)
    shutil.copytree("new/good/dog", "new/swapped/dog", dirs_exist_ok=True)
    assert [p.label for p in predict.Predictor(folder)("new/swapped/dog")] == ["cat"] * 2 + ["dog"] * 3
    evaluate.main([str(folder), "--on", "new"])
    printed = capsys.readouterr().out
    before, _, precisions = printed.rpartition("| class")
    assert table_rows(precisions)["dog"] == ["60.00", "75.00", "66.67"]  # 6 of 10 answers, and 6 of 8 dogs
    rows = table_rows(before)
    assert rows["good"] == ["6", "100.00", "61 to 100", "50.00", "100.00", "100.00"]
    assert rows["swapped"][:5] == ["9", "33.33", "12 to 65", "55.56", "20.00"]
    assert rows["dog"] == ["8", "75.00", "100.00", "60.00"] and rows["all domains"][:2] == ["15 in 12 groups", "60.00"]
    assert "worst domain: swapped" in printed and "count as errors: eel" in printed and "trained on" not in printed

    evaluate.main([str(folder), "--on", "set/c"])
    assert table_rows(capsys.readouterr().out)["all"][1] == f"{result(folder)['target_accuracy']:.2f}"
    Path("new/list.csv").write_text("path,class\ngood/dog/1-0.png,dog\n")
    evaluate.main([str(folder), "--on", "new/list.csv", "--format", "csv"])
    assert "all,1,100.00,21 to 100,100.00,100.00" in capsys.readouterr().out
    evaluate.main([str(folder), "--on", shutil.copytree("set", "a copy")])
    printed = capsys.readouterr().out
    assert "32 that the run trained on, 4 that selected its checkpoint" in printed
    assert [table_rows(printed)[name][0] for name in ("c", "all domains")] == ["20", "24"]
    with pytest.raises(Error, match="has the classes x, y, but the run knows cat, dog"):
        evaluate.main([str(folder), "--on", str(tree(tmp_path / "other", classes="xy"))])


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
    assert "neighbouring names" in overview.of_data(splits, None) and "column `group`" in splits.how_split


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
