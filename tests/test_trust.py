"""Intervals, the verdict after a sweep, and what `--on` tells about errors, confidence and images already seen."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import own, picture, result, tree

from nanodg import Error, evaluate, predict
from nanodg.reports import closing, comparison, estimates, grouping, measures, tables, verdict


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


def run_on(site, by_class, method="unconditional", seed=0, lr=0.1, validation=80, trials=50):
    run = dict(method=method, seed=seed, target=site, targets=["a", "b"], code="", origin=None, own_data=True)
    run |= dict(settings={"lr": lr}, sees_target=method == "mcd", validation_accuracy=validation)
    run["target_accuracy"] = by_class and min(by_class.values())
    estimate = by_class and {"by_class": {name: (accuracy, trials) for name, accuracy in by_class.items()}}
    return run | dict(target_estimate=estimate, n_target=2 * trials)


def runs(**by_method):
    """For each method, a row of two targets' accuracies for each seed."""
    found = []
    for method, rows in by_method.items():
        for (seed, target), accuracy in np.ndenumerate(np.array(rows, float)):
            found.append(run_on("ab"[target], dict(cat=accuracy, dog=accuracy), method, seed))
    return found


PLAIN = [[70, 80], [72, 80], [71, 79]]


@pytest.mark.parametrize(
    "found, choice, words",
    [
        (runs(unconditional=PLAIN, ciddg=[[69, 95], [70, 96], [70, 94]]), "ciddg", "more than noise"),
        (runs(unconditional=PLAIN, ciddg=[[75, 85], [66, 79], [73, 80]]), "unconditional", "may be noise"),
        (runs(unconditional=PLAIN[:1], ciddg=[[90, 90]]), "unconditional", "by 15.00.*one seed.*--seeds"),
        (runs(unconditional=PLAIN, ciddg=PLAIN, mcd=[[99, 99]] * 3), "unconditional", "mcd, because it sees.*no other"),
        (runs(unconditional=[[50, 50]], ciddg=[[56, 56]]), None, "49 to 63, and chance is 50.*Then try more"),
        (runs(unconditional=[[50, 50]], ciddg=[[58, 58]]), "ciddg", "not clearly better than chance"),
        (runs(ciddg=PLAIN), "ciddg", "add unconditional"),
        ([run_on("a", None, "embedding")], None, "embedding, because it has no accuracy"),
    ],
)
def test_the_verdict(found, choice, words):
    lines, run = verdict.of(found)
    assert re.search(words, " ".join(lines)) and (run and run["method"]) == choice and len(lines) <= 3


def test_the_plain_classifier_picks_the_backbone_on_held_out_sites_and_methods_are_compared_on_that():
    def on(backbone, validation, **by_method):
        return [
            run | dict(settings={"backbone": backbone}, validation_accuracy=validation) for run in runs(**by_method)
        ]

    weak = on("weak", 99, unconditional=PLAIN, ciddg=[[95, 95], [96, 96], [95, 96]])
    lines, take = verdict.of(weak + on("strong", 90, unconditional=[[90, 90]] * 3, ciddg=[[89, 89]] * 3))
    assert "strong, with 90.00 against 75.33 for weak" in lines[0]
    assert (take["method"], take["settings"]) == ("unconditional", {"backbone": "strong"})


def test_the_settings_for_all_sites_are_the_best_on_held_out_sites():
    found = [run_on("a", dict(cat=70, dog=70), lr=1e-6, validation=90), run_on("a", dict(cat=85, dog=85), lr=1e-2)]
    lines, take = verdict.of(found)
    assert take["settings"] == {"lr": 1e-2} and "70.00" in lines[0]  # as selected on source data


def test_sites_with_one_class_do_not_make_one_answer_the_best():
    def on_all_sites(healthy, ill, lr):
        clinics = [run_on(f"clinic{k}", dict(healthy=healthy), lr=lr) for k in range(10)]
        return [*clinics, run_on("hospital", dict(healthy=healthy, ill=ill), lr=lr)]

    assert measures.over(on_all_sites(100, 0, 1), "target", "balanced accuracy").mean == 50
    assert verdict.of(on_all_sites(90, 90, 2) + on_all_sites(100, 20, 1))[1]["settings"] == {"lr": 2}


def test_a_table_of_own_data_shows_its_images_and_their_uncertainty(train):
    root = tree(Path("set"), n=11)
    table, _ = comparison.make_tables(grouping.read([train("unconditional", **own(root, lr=0))]))
    assert table.rows["unconditional"][0] == (50, pytest.approx(50 - interval(np.arange(22) < 11, np.arange(22))[0]), 1)
    assert re.search(r"\(images\) +\| +22 \|", tables.markdown(table)) and "(images),22," in tables.csv_table(table)


def test_the_closing_table_and_the_export_call_chance_chance(train, capsys):
    folder = train("unconditional", **own(tree(Path("set")), lr=0))
    assert re.search(r"target c +\| +20 \| +50.00 \| +30 to 70 \| +50.00", closing.table([folder]))
    assert "no better than chance" in closing.table([folder])
    predict.Predictor(folder).export("model.pt2")
    assert "no better than chance" in capsys.readouterr().err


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
