"""A user's own data as a dataset."""

from collections import Counter

import cases
import numpy as np
import pytest
import torch
from helpers import ADAPTING, closing_table, load, own, resolve, result, saved_split, tree

from nanodg import analyze, evaluate, predict, settings
from nanodg.compare import comparison, grouping
from nanodg.runs import opening, reading
from nanodg.training import sampling


@pytest.mark.parametrize("method", ADAPTING)
def test_adapting_to_a_site_without_labels(train, method):
    file = cases.unlabelled_new_site("set")
    folder = train(method, **own(file, "night"))
    figures = result(folder)
    assert figures["sees_target"] and figures["target_accuracy"] is None and figures["in_domain_accuracy"] is not None
    assert predict.Predictor(folder).classes == ["cat", "dog"] and "target night" in closing_table(folder)
    if method == "mcd":
        analyze.main([str(folder)])
        assert load(file, "day").domains == ["dusk"]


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
    printed = closing_table(blind)
    assert "balanced" in printed and "50.00" in printed and "oracle" not in printed and "paper" not in printed
    balanced, plain = comparison.make_tables(grouping.read([blind]))
    assert (plain.rows["ERM"][0].mean, balanced.rows["ERM"][0].mean) == (95, 50)
    assert result(blind)["balanced_validation_accuracy"] == 50  # so --choose cannot prefer it for its accuracy
    assert (plain.rows["(chance)"][0].mean, balanced.rows["(chance)"][0].mean) == (95, 50)
    log = [
        dict(validation_accuracy=90, balanced_validation_accuracy=90),
        dict(validation_accuracy=95, balanced_validation_accuracy=50),
    ]
    assert evaluate.select(log) is log[0] and "balanced_validation_accuracy" in reading.read_log(folder)[0]


def test_quick_makes_a_whole_pass_over_own_data(train, tmp_path, monkeypatch):
    preset = settings.preset
    monkeypatch.setattr(settings, "preset", lambda s: preset(s) | {"steps": 2})
    root = tree(tmp_path / "set")
    assert opening.load(train("unconditional", **own(root, steps=None, batch_size=5))).config["steps"] == 7  # 32 images
    assert opening.load(train("unconditional", **own(root, steps=3, batch_size=5))).config["steps"] == 3
