"""`evaluate.py RUN --on DATA`."""

import csv
import re
import shutil
from pathlib import Path

import cases
import numpy as np
import pytest
from helpers import closing_table, own, picture, result, tree

from nanodg import Error, evaluate, predict


def test_a_reviewers_work_survives(train):
    command = [str(train("unconditional", **own(tree(Path("set"))))), "--on", "set/c", "--errors", "errors.csv"]
    noted = cases.annotated_errors(".").read_bytes()
    with pytest.raises(Error, match="--errors errors-1.csv"):
        evaluate.main(command)
    assert Path("errors.csv").read_bytes() == noted
    corrected = "path,domain,class,predicted,confidence\na.png,day,fox,dog,0.9\n"
    Path("errors.csv").write_text(corrected)
    for _ in range(2):
        evaluate.main(command)
    assert Path("errors-1.csv").read_text() == corrected and not Path("errors-2.csv").exists()


def test_errors_confusions_and_confidence(train, capsys):
    folder = train("unconditional", **own(tree(Path("set")), steps=30))
    tree(Path("new"), ["=site"], n=6, seed=1)
    for k in range(3):
        shutil.move(f"new/=site/dog/1-{k}.png", "new/=site/cat")
    evaluate.main([str(folder), "--on", "new", "--errors", "errors.csv"])
    printed = capsys.readouterr().out
    rows = list(csv.DictReader(Path("errors.csv").read_text("utf-8").splitlines()))
    assert [(row["domain"], row["class"], row["predicted"]) for row in rows] == [("'=site", "cat", "dog")] * 3
    predictions = predict.Predictor(folder)("new")
    wrong = sorted((p for p in predictions if Path(p.path).parent.name != p.label), key=lambda p: -p.confidence)
    assert [row["path"] for row in rows] == [p.path for p in wrong] and "cat taken for dog (3)" in printed
    for threshold in 0.5, 0.7, 0.9:
        kept = [p not in wrong for p in predictions if p.confidence >= threshold]
        accuracy = f"{100 * np.mean(kept):.2f}" if kept else "-"
        assert re.search(rf"\| {threshold} +\| +{len(kept)} \| +{100 * len(kept) / 12:.0f} \| +{accuracy}", printed)
    Path("labels.csv").write_text("path,class")
    with pytest.raises(Error, match="would overwrite labels.csv"):
        evaluate.main([str(folder), "--on", "new", "--errors", "labels.csv"])


def test_new_images_of_a_known_group_are_left_out_and_an_older_run_says_what_it_lacks(train, capsys):
    paths = sorted(tree(Path("set")).rglob("*.png"))
    lines = [f"{path},{path.parts[2]},{path.parts[1]},Patient {k // 2}" for k, path in enumerate(paths)]
    Path("labels.csv").write_text("\n".join(["path,class,domain,group", *lines]))
    folder = train("unconditional", **own("labels.csv", validation=0, test=0))
    assert result(folder)["target_estimate"]["groups"] == 10 and "atient" not in (folder / "seen.json").read_text()
    for k in range(3):
        picture(100 + k).save(f"{k}.png")
    Path("new.csv").write_text("path,class,group\n0.png,cat,patient 0\n1.png,cat,patient 25\n2.png,dog,patient 99")
    evaluate.main([str(folder), "--on", "new.csv"])
    printed = capsys.readouterr().out
    assert "1 more from groups that it has seen" in printed and re.search(r"\| all +\| +2 \|", printed)
    (folder / "seen.json").unlink()
    evaluate.main([str(folder), "--on", "new.csv"])
    assert "no record of its validation images and groups" in capsys.readouterr().out
    for name in "trained-on.txt", "split.csv":  # the first release wrote neither
        (folder / name).unlink()
    evaluate.main([str(folder), "--on", "new.csv"])
    assert "no record of its training and validation images" in capsys.readouterr().out


def test_two_classes_get_sensitivity_and_specificity(train, capsys):
    folder = train("unconditional", **own(tree(Path("set")), steps=30))
    assert re.search(r"AUROC \|\n.*\n.*100.00 \|\n", closing_table(folder))
    for k in range(2):  # two dogs among twelve images that are called cats
        picture = Path(f"set/c/dog/1-{k}.png")
        picture.rename(f"set/c/cat/{picture.name}")
    evaluate.main([str(folder), "--on", "set/c", "--format", "csv"])
    assert "positive class,sensitivity,specificity\ncat,83.33,100.00\ndog,100.00,83.33" in capsys.readouterr().out


def table_rows(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
    return {row[0]: row[1:] for row in rows}


def test_scoring_a_run_on_new_data(train, tmp_path, capsys):
    folder = train("conditional", **own(tree(tmp_path / "set"), steps=30))
    tree(tmp_path / "new", ["good"], ("Cat", "dog"), n=3, seed=1)
    tree(tmp_path / "new", ["swapped"], ("dog", "Cat", "eel"), n=2, seed=2)
    shutil.copytree("new/good/dog", "new/swapped/dog", dirs_exist_ok=True)
    assert [p.label for p in predict.Predictor(folder)("new/swapped/dog")] == ["cat"] * 2 + ["dog"] * 3
    evaluate.main([str(folder), "--on", "new", "--series", "kinds"])
    printed = capsys.readouterr().out
    before, _, precisions = printed.rpartition("| class")
    assert table_rows(precisions)["dog"] == ["60.00", "75.00", "66.67"]  # 6 of 10 answers, and 6 of 8 dogs
    rows = table_rows(before)
    assert rows["good"] == ["6", "100.00", "61 to 100", "50.00", "100.00", "100.00"]
    assert rows["swapped"][:5] == ["9", "33.33", "12 to 65", "55.56", "20.00"]
    assert rows["dog"] == ["8", "75.00", "100.00", "60.00"] and rows["all domains"][:2] == ["15 in 12 groups", "60.00"]
    assert (
        "worst domain: swapped" in printed
        and "lacks: eel. They count as errors" in printed
        and "trained on" not in printed
    )

    evaluate.main([str(folder), "--on", "set/c"])
    assert table_rows(capsys.readouterr().out)["all"][1] == f"{result(folder)['target_accuracy']:.2f}"
    Path("new/list.csv").write_text("path,class\ngood/dog/1-0.png,dog\n")
    evaluate.main([str(folder), "--on", "new/list.csv", "--format", "csv"])
    assert "all,1,100.00,21 to 100,100.00,100.00" in capsys.readouterr().out
    evaluate.main([str(folder), "--on", shutil.copytree("set", "a copy")])
    printed = capsys.readouterr().out
    assert "32 that the run trained on, 4 that selected its checkpoint" in printed
    assert [table_rows(printed)[name][0] for name in ("c", "all domains")] == ["20", "24"]
    with pytest.raises(Error, match="lacks: x, y. The run knows cat, dog"):
        evaluate.main([str(folder), "--on", str(tree(tmp_path / "other", classes="xy"))])


def test_several_runs_get_a_row_for_each_method(train, capsys):
    tree(Path("set"))
    tree(Path("new"), ["d"], seed=1)
    alone = {}
    for method, seed in ("erm", 0), ("erm", 1), ("ciddg", 0), ("ciddg", 1):
        folder = train(method, **own(Path("set"), target="none", seed=seed, steps=2))
        capsys.readouterr()
        evaluate.main([str(folder), "--on", "new", "--format", "csv"])
        alone[method, seed] = float(next(csv.DictReader(capsys.readouterr().out.splitlines()))["accuracy"])
    evaluate.main(["runs", "--on", "new", "--format", "csv", "--measure", "accuracy"])
    rows = {row["method"]: row for row in csv.DictReader(capsys.readouterr().out.splitlines())}
    for name, method in ("ERM", "erm"), ("ciddg", "ciddg"):
        assert float(rows[name]["d"]) == pytest.approx((alone[method, 0] + alone[method, 1]) / 2, abs=0.01)
        assert rows[name]["d seeds"] == "2"


def test_classes_that_the_model_lacks_are_named_first_and_too_many_stop(train, capsys):
    folder = str(train("erm", **own(tree(Path("set")))))
    capsys.readouterr()
    evaluate.main([folder, "--on", str(tree(Path("half"), ["d"], ["cat", "fox"], seed=1))])
    assert capsys.readouterr().out.startswith("50% of the images are of classes that the model lacks: fox")
    tree(Path("most"), ["d"], ["fox", "hen"], seed=2)
    tree(Path("most"), ["d"], ["cat"], n=1, seed=3)
    with pytest.raises(Error, match="95% of the images.*The run knows cat, dog"):
        evaluate.main([folder, "--on", "most"])
