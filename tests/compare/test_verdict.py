"""What a sweep concludes."""

import re
import shlex
import sys
from pathlib import Path

import cases
import numpy as np
import pytest
from helpers import own, result, tree

from nanodg import runner, sweep
from nanodg.compare import comparison, grouping, measures, scores, verdict
from nanodg.own import estimates
from nanodg.runs import opening, reading


def interval(is_right, trials):
    return estimates.rates(is_right, np.zeros(len(trials), int), trials)[0].interval()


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


@pytest.mark.parametrize(
    "method, selected, wanted",
    [
        ("unconditional", [2, 4, 4], "--test 0 --validation 0"),
        ("unconditional", [2, 2, 4], "--test 0 --validation 0 --steps 2"),
        ("swad", [2, 2, 4], "--test 0"),
        ("svm", [2, 2, 4], "--test 0"),
    ],
)
def test_the_final_model_takes_the_selected_steps_and_keeps_validation_only_if_its_method_reads_it(
    method, selected, wanted, train
):
    run = result(train(method, steps=4)) | {"config": {"steps": 4}}
    advice = sweep._advice(
        sweep.Job(method, [], method, {"seed": 0}), [run | {"selected_step": step} for step in selected]
    )
    assert advice[-1].endswith(f"--out final {wanted}")
