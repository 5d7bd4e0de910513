"""Sites with their own mixes of classes: the shift, the balancing, validation, and what a sweep concludes."""

import re
import shlex
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import cases
import numpy as np
import pytest
from helpers import ADAPTING, load, own, resolve, result, tree

from nanodg import Error, analyze, evaluate, predict, runner, sweep
from nanodg.datasets import splitting
from nanodg.datasets.table import Row
from nanodg.reports import closing, estimates, overview
from nanodg.runs import opening
from nanodg.training import sampling


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("p, away", [(0.9, 8), (1, 2)])
def test_the_shift_keeps_each_class_at_home_and_a_few_elsewhere(seed, p, away):
    rows = [
        Row("", d, j, str(k), content=f"{d}{j}{k}", photo=f"{d}{j}{k}")
        for d in "abct"
        for j in "uvwxyz"
        for k in range(100)
    ]
    sides = splitting.split(rows, ["t"], splitting.Rules(0.1, 0.1, own_data=False, by_pair=True))
    shifted = splitting.shift_priors(rows, sides, p, seed)
    assert all(after in (before, "dropped") for before, after in zip(sides, shifted, strict=True))
    counts = Counter((row.domain, row.label, side) for row, side in zip(rows, shifted, strict=True))
    for j in "uvwxyz":
        assert sorted(counts[d, j, "train"] for d in "abc") == [away, away, 80] and counts["t", j, "target"] == 100
        assert sorted(counts[d, j, "validation"] for d in "abc") == [1, 1, 10]
    assert all(sum(counts[d, j, "train"] == 80 for j in "uvwxyz") == 2 for d in "abc")
    assert shifted == splitting.shift_priors(rows[::-1], sides[::-1], p, seed)[::-1]
    assert shifted != splitting.shift_priors(rows, sides, p, seed + 1)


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
    assert re.search("from the domain alone gives 9[456]%", capsys.readouterr().err)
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


def test_groups_keep_every_pair_in_training():
    rows = [
        Row("", d, j, str(k), group=f"{d}{j}{k % groups}", content=f"{d}{j}{k}", photo=f"{d}{j}{k}")
        for d, groups in (("a", 1), ("b", 10))
        for j in "xy"
        for k in range(20)
    ]
    sides = splitting.split(rows, [], splitting.Rules(0.1, 0.1, own_data=True))
    assert set(sides[:40]) == {"train"} and Counter(sides[40:]) == dict(train=24, validation=8, test=8)


def test_how_well_the_site_alone_predicts():
    assert overview.domain_alone(np.array([[90, 1, 0], [10, 9, 0]])) == pytest.approx((90, 50))
    assert overview.domain_alone(np.array([[90, 9], [10, 1]])) == pytest.approx((50, 50))


@pytest.mark.parametrize("classes", [2, 4])
def test_auroc_is_the_share_of_pairs_in_the_right_order(classes):
    rng = np.random.default_rng(classes)
    y = rng.integers(min(classes, 3), size=40)  # with four classes, one does not occur
    logits = rng.normal(size=(40, classes)) + np.eye(classes)[y]
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    by_class = [np.mean([a > b for a in p[y == j, j] for b in p[y != j, j]]) for j in np.unique(y)]
    assert estimates.auroc(logits, y) == pytest.approx(100 * np.mean(by_class))
    assert estimates.auroc(logits, np.zeros(40, int)) is None


def test_auroc_tells_saturated_probabilities_apart():
    logits = np.array([[900.0, 0], [800, 0], [700, 0], [600, 0]])
    assert estimates.auroc(logits, np.array([0, 0, 1, 1])) == 100


def test_two_classes_get_sensitivity_and_specificity(train, capsys):
    folder = train("unconditional", **own(tree(Path("set")), steps=30))
    assert re.search(r"AUROC \|\n.*\n.*100.00 \|\n", closing.table([folder]))
    for k in range(2):  # two dogs among twelve images that are called cats
        picture = Path(f"set/c/dog/1-{k}.png")
        picture.rename(f"set/c/cat/{picture.name}")
    evaluate.main([str(folder), "--on", "set/c", "--format", "csv"])
    assert "positive class,sensitivity,specificity\ncat,83.33,100.00\ndog,100.00,83.33" in capsys.readouterr().out


@pytest.mark.parametrize("method", ADAPTING)
def test_adapting_to_a_site_without_labels(train, method):
    file = cases.unlabelled_new_site("set")
    folder = train(method, **own(file, "night"))
    figures = result(folder)
    assert figures["sees_target"] and figures["target_accuracy"] is None and figures["in_domain_accuracy"] is not None
    assert predict.Predictor(folder).classes == ["cat", "dog"] and "target night" in closing.table([folder])
    if method == "mcd":
        analyze.main([str(folder)])
        assert load(file, "day").domains == ["dusk"]


# The verdict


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
        line.rpartition(",")[2] for line in (opening.finished("final")[0] / "split.csv").read_text().split()[1:]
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


def test_one_source_cannot_be_shifted():
    with pytest.raises(Error, match="needs two source domains"):
        load(tree(Path("set"), "ac"), "c", prior_shift=0.5)


def test_a_method_with_equal_sources_says_when_a_class_stays_rare(train, tmp_path, capsys):
    tree(tmp_path / "set", domains="a")
    tree(tmp_path / "set", domains="bcd", classes=["cat"], seed=1)
    for method, says in ("rex", True), ("unconditional", False):
        train(method, **own(tmp_path / "set", "none", steps=1))
        assert ("so the class dog gets only" in capsys.readouterr().err) == says
