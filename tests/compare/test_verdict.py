"""What a sweep concludes."""

import re
import shlex
import sys
from collections import Counter
from pathlib import Path

import cases
import numpy as np
import pytest
from helpers import interval, own, small_weights, tree, unrelated

from nanodg import runner, sweep
from nanodg.compare import comparison, grouping, measures, scores, verdict
from nanodg.own import estimates
from nanodg.runs import opening, reading


def run_on(site, by_class, method="unconditional", seed=0, lr=0.1, validation=80, trials=50):
    run = dict(method=method, seed=seed, target=site, targets=["a", "b"], code="", origin=None, own_data=True)
    run |= dict(preset="quick", backbone="net", config={})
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
        (runs(unconditional=PLAIN, ciddg=PLAIN, mcd=[[99, 99]] * 3), "unconditional", "mcd .* is left out.*No other"),
        (runs(unconditional=[[50, 50]], ciddg=[[56, 56]]), None, "49 to 63, and chance is 50.*Then try more"),
        (runs(unconditional=[[50, 50]], ciddg=[[58, 58]]), "ciddg", "not clearly better than chance"),
        (runs(ciddg=PLAIN), "ciddg", "add erm"),
        ([run_on("a", None, "embedding"), *runs(unconditional=PLAIN)], "unconditional", "embedding is left out"),
    ],
)
def test_the_verdict(found, choice, words):
    lines, run = verdict.of(found)
    assert re.search(words, " ".join(lines)) and (run and run["method"]) == choice and len(lines) <= 3


def test_the_plain_classifier_picks_the_backbone_on_held_out_sites_and_methods_are_compared_on_that():
    def on(backbone, validation, **by_method):
        return [
            run | dict(settings={"backbone": backbone}, backbone=backbone, validation_accuracy=validation)
            for run in runs(**by_method)
        ]

    weak = on("weak", 99, unconditional=PLAIN, ciddg=[[95, 95], [96, 96], [95, 96]])
    lines, take = verdict.of(weak + on("strong", 90, unconditional=[[90, 90]] * 3, ciddg=[[89, 89]] * 3))
    assert "strong" in lines[0] and "90.00" in lines[1]
    assert (take["method"], take["settings"]) == ("unconditional", {"backbone": "strong"})


def test_the_settings_for_all_sites_are_the_best_on_held_out_sites():
    found = [run_on("a", dict(cat=70, dog=70), lr=1e-6, validation=90), run_on("a", dict(cat=85, dog=85), lr=1e-2)]
    lines, take = verdict.of(found)
    assert take["settings"] == {"lr": 1e-2} and "85.00" in lines[0]


def test_sites_with_one_class_do_not_make_one_answer_the_best():
    def on_all_sites(healthy, ill, lr):
        clinics = [run_on(f"clinic{k}", dict(healthy=healthy), lr=lr) for k in range(10)]
        return [*clinics, run_on("hospital", dict(healthy=healthy, ill=ill), lr=lr)]

    assert measures.over(on_all_sites(100, 0, 1), "target", "balanced accuracy").mean == 50
    assert verdict.of(on_all_sites(90, 90, 2) + on_all_sites(100, 20, 1))[1]["settings"] == {"lr": 2}


def test_if_only_one_class_can_be_scored_the_verdict_says_so_and_still_gives_a_model():
    found = [run_on("a", dict(ill=0, well=100)) | {"untrained_classes": ["ill"]}, run_on("b", dict(well=99))]
    lines, run = verdict.of(found)
    assert lines == [verdict.NO_ESTIMATE] and run["method"] == "unconditional"


def test_a_table_of_own_data_shows_its_images_and_their_uncertainty(train):
    root = tree(Path("set"), n=11)
    table, _ = comparison.make_tables(grouping.read([train("unconditional", **own(root, lr=0))]))
    assert table.rows["ERM"][0].bounds == pytest.approx(interval(np.arange(22) < 11, np.arange(22)))
    assert "50.00, 31 to 69 (1)" in scores.markdown(table)
    assert re.search(r"\(images\) +\| +22 \|", scores.markdown(table)) and "(images),22," in scores.csv_table(table)


def test_a_grid_shows_every_point_and_the_last_command_trains_on_all_sites(capsys):
    cases.site_named_none("set")
    flags = "--dataset set --methods unconditional --backbone digits-small --image-size 8 --steps 30 --batch-size 12"
    sweep.main([*flags.split(), "--grid", "lr=1e-9,1e-2", "--evaluations", "1"])
    printed = capsys.readouterr().out
    assert printed.startswith("set: balanced accuracy") and re.search(r"\| \(chance\) +\| +33.33", printed)
    assert "(lr=1e-09)" in printed and "(lr=0.01)" in printed
    python, script, *words = shlex.split(printed.splitlines()[-1])  # the whole line can be pasted
    assert python == sys.executable and Path(script).name == "baselines.py"
    runner.main("nanodg.baselines", words)
    assert "No image was kept for a test" in capsys.readouterr().out
    final = opening.load("final")
    assert final.config["domains"] == ["blur", "noise", "none"] and final.settings.lr == 0.01
    assert {
        line.rpartition(",")[2] for line in (reading.finished("final")[0] / "split.csv").read_text().split()[1:]
    } == {"train"}


def mean_of(site, y, predicted):
    found = []
    for m in np.unique(site):
        own_y = y[site == m]
        by_class = estimates.rates(predicted[site == m] == own_y, own_y, unrelated(len(own_y)))
        run = dict(target=m, seed=0, target_estimate={"by_class": by_class}, target_class_sizes=Counter(own_y.tolist()))
        found.append(run | {"untrained_classes": set(own_y) - set(y[site != m])})
    return measures.over(found, "target", "balanced accuracy").mean


def test_changing_one_label_among_200_or_more_moves_the_mean_by_a_few_points_at_most():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        sites, classes, n = rng.integers(2, 8), rng.integers(2, 8), rng.integers(200, 600)
        site = rng.choice(sites, n, p=rng.dirichlet(np.full(sites, 2)))
        priors = rng.dirichlet(np.full(classes, rng.choice([0.5, 5])), sites)
        y = np.array([rng.choice(classes, p=priors[m]) for m in site])
        i = rng.integers(n) if seed % 2 else np.flatnonzero(y == min(set(y), key=list(y).count))[0]
        changed = y.copy()
        changed[i] = rng.integers(classes + 1)  # another class, or a typo
        predicted = np.where(rng.random(n) < 0.9, y, rng.integers(classes, size=n))
        assert abs(mean_of(site, changed, predicted) - mean_of(site, y, predicted)) < 5, seed


def test_a_clinic_with_two_images_stays_tiny():
    site, y = np.repeat([0, 1, 2], [120, 120, 2]), np.arange(242) % 2
    assert mean_of(site, y, np.where(site == 2, 1 - y, y)) == pytest.approx(100 * 240 / 242)


SMALL = "--dataset set --backbone digits-small --image-size 8 --steps 30 --batch-size 12 --evaluations 1"


def test_a_mistyped_label_is_named_and_the_sweep_ends_with_one_table_and_the_rows_command(capsys):
    tree(Path("set"))
    Path("set/c/dgo").mkdir()
    Path("set/c/dog/1-0.png").rename("set/c/dgo/1-0.png")
    sweep.main([*SMALL.split(), "--methods", "erm", "--seeds", "0", "1", "--lr", "1e-2", "--print"])
    row_command = capsys.readouterr().out.splitlines()[0]
    sweep.main([*SMALL.split(), "--methods", "erm", "--seeds", "0", "1", "--lr", "1e-2"])
    printed = capsys.readouterr().out
    assert "leaves them out: dgo (c)" in printed and re.search(r"chance.*50.00 \|\n", printed)
    assert printed.count("| method") == 1 and not re.search("±|[Nn]o other method|[Oo]ne seed|in-domain", printed)
    assert printed.splitlines()[-1] == row_command.replace("--target a", "--target none --out final")
    assert {
        line.rpartition(",")[2] for run in reading.finished("runs") for line in (run / "split.csv").read_text().split()
    } == {"split", "train", "target"}


def test_a_benchmarks_sweep_gives_no_advice_on_a_final_model(capsys):
    tree(Path("root", "pacs"), ["art_painting", "cartoon", "photo", "sketch"])
    sweep.main(
        [
            *SMALL.replace("set set", "set pacs").split(),
            "--methods",
            "erm",
            "ciddg",
            "--targets",
            "photo",
            "--data-root",
            "root",
        ]
    )
    printed = capsys.readouterr().out
    assert "not the whole benchmark" in printed and not re.search("final|Take|missing", printed)


def test_a_frozen_sweep_gives_the_command_that_fine_tunes(capsys):
    flags = f"--preset frozen --backbone test_vit.r160_in1k --weights {small_weights('vit.pth')} --image-size 32"
    sweep.main(["--dataset", str(tree(Path("set"))), "--methods", "erm", "--steps", "40", *flags.split()])
    fine_tune = shlex.split(capsys.readouterr().out.splitlines()[-3])
    sweep.main([*fine_tune[2:], "--print"])
    assert "--weights vit.pth" in capsys.readouterr().out and "frozen" not in fine_tune and "--steps" not in fine_tune
