"""DomainBed's protocol: random search, several targets for one training, and leave-one-domain-out validation."""

import json
import math
import random
import shlex
import statistics
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from helpers import closing_table, load, own, resolve, result, same_weights, small_weights, tree

from nanodg import Error, analyze, evaluate, runner, settings, sweep
from nanodg.compare import comparison, grouping, selection
from nanodg.runs import opening, reading, registry

TINY = ["--backbone", "digits-small", "--image-size", "8", "--steps", "2", "--evaluations", "2"]
LODO = "leave-one-domain-out"


def planned(capsys, flags):
    sweep.main([*flags.split(), "--print"])
    return [shlex.split(line) for line in capsys.readouterr().out.splitlines()]


def value(job, flag):
    return job[job.index(flag) + 1]


# Draws


def test_the_first_draw_is_the_defaults_and_a_flag_beats_a_draw():
    assert vars(resolve("irm", draw=0, seed=3)) == vars(resolve("irm", seed=3)) | {"draw": 0}
    fixed = resolve("irm", draw=1, lr=0.5)
    assert fixed.lr == 0.5 and fixed.strength == resolve("irm", draw=1).strength != resolve("irm").strength


def test_draws_are_uniform_in_the_logarithm_and_each_seed_has_its_own():
    drawn = [resolve("dann", draw=draw, seed=seed) for draw in range(1, 101) for seed in range(3)]
    logs = sorted(math.log10(s.strength) for s in drawn)
    assert max(abs((log + 2) / 4 - k / len(logs)) for k, log in enumerate(logs)) < 0.1  # Kolmogorov-Smirnov
    assert len({(s.lr, s.l2) for s in drawn}) == len(drawn)
    assert abs(statistics.correlation([math.log(s.lr) for s in drawn], [math.log(s.l2) for s in drawn])) < 0.2
    assert resolve("ciddg", draw=1).lr == drawn[0].lr


@pytest.mark.parametrize("flags", [{"dataset": "digits"}, {"dataset": "pacs", "preset": "frozen"}])
def test_every_method_can_be_drawn(flags):
    for name in [*registry.methods(), *registry.EXAMPLES]:
        module, method = registry.find(name)
        default, _ = settings.resolve(module, flags | {"method": method})
        for draw in 1, 2, 3:
            s, _ = settings.resolve(module, flags | {"method": method, "draw": draw})
            changed = {key for key in vars(s) if getattr(s, key) != getattr(default, key)}
            drawn = settings.resolve(module, flags | {"method": method, "draw": 0})[1]["draw"]
            assert changed <= {"draw", *drawn} and not changed & settings.unread(module, s)


def test_in_a_search_each_seed_draws_its_split_and_otherwise_none_does():
    root = tree(Path("set"), n=30)

    def validation(**flags):
        return {row.path for row, side in load(root, "c", **flags).assignments if side == "validation"}

    assert validation(seed=0) == validation(seed=1)
    assert validation(seed=0, draw=0) == validation(seed=0, draw=5) != validation(seed=1, draw=0)


def test_what_a_method_does_not_read_does_not_make_it_train_twice(capsys):
    flags = "--dataset pacs --preset frozen --targets photo --methods erm deep-all ciddg svm irm"
    for more, counts in [
        ("--grid strength=1,2 head-width=8,16", [1, 1, 4, 1, 2]),
        ("--grid lr=1e-3,1e-2", [2, 2, 2, 1, 2]),
        ("--search 3", [3, 3, 3, 1, 3]),
        ("--search 3 --lr 1e-3 --l2 0", [1, 1, 3, 1, 3]),
    ]:
        methods = [value(job, "--method") for job in planned(capsys, f"{flags} {more}")]
        assert [methods.count(name) for name in ("erm", "deep-all", "ciddg", "svm", "irm")] == counts


def other_values(s, names):
    others = {"lam": 0.3, "film_domain_net": "small", "optimiser": "sgd", "schedule": "constant", "augment": ["crop"]}
    for name in names - others.keys():
        old = getattr(s, name)
        others[name] = not old if isinstance(old, bool) else old + 1 if isinstance(old, int) else 0.37
    return {name: others[name] for name in names - {"epochs"}}


@pytest.mark.parametrize("method", registry.methods())
def test_unread_settings_change_no_weight(method, train):
    flags = {}
    if registry.methods()[method] == "shallow":
        flags = own(tree(Path("set")), backbone="test_vit", weights=small_weights(Path("vit.pt")), image_size=32)
    module, _ = registry.find(method)
    s = resolve(method, **{"dataset": "rotated-digits", "steps": 3} | flags)
    others = other_values(s, settings.unread(module, s))
    if "anchors" in others:  # they size a buffer that svm and mtae leave empty
        others["anchors"] = 50
    if others:
        assert same_weights(train(method, **flags, steps=3), train(method, **flags | {"steps": 3} | others))
    assert others.keys() <= {f.name for f in fields(s)}


# A table from made-up runs, against DomainBed's rules written as loops

DOMAINS = ["a", "b", "c"]
HELD_OUT = ["a", "b", "c", "a+b", "a+c", "b+c"]


def made_up_sweep(rng):
    """Returns the log of each seed, draw and target."""
    logs = {}
    for seed, draw, target in [(seed, draw, target) for seed in (0, 1) for draw in range(3) for target in HELD_OUT]:
        names = target.split("+")
        log = []
        for step in 1, 2, 3:
            scores = {name: rng.uniform(0, 100) for name in names}
            row = {"step": step, "validation_accuracy": rng.uniform(0, 100), "validation_loss": rng.random()}
            row["target_accuracy"] = statistics.fmean(scores.values())
            log.append(row | ({"target_accuracies": scores} if len(names) > 1 else {}))
        logs[seed, draw, target] = log
        kept = evaluate.select(log)
        run = dict(format=1, dataset="set", method="m", preset="quick", backbone="b", fingerprint="f", code="c")
        run |= dict(target=target, targets=DOMAINS, seed=seed, sees_target=False, in_domain_accuracy=50.0)
        run |= dict(settings={"draw": draw, "lr": seed + draw}, drawn=["draw", "lr"])
        run |= {key: kept[key] for key in ("validation_accuracy", "target_accuracy")}
        run["oracle_target_accuracy"] = max(row["target_accuracy"] for row in log)
        if len(names) > 1:
            run["by_target"] = {name: {"target_accuracy": kept["target_accuracies"][name]} for name in names}
        folder = Path("runs", "set", "m", f"{target}-{seed}-{draw}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "result.json").write_text(json.dumps(run))
        (folder / "config.json").write_text(json.dumps({"format": 1, "domains": sorted(set(DOMAINS) - set(names))}))
        (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))
    return logs


def by_loops(logs, rule, seed, target):
    best = (-math.inf, None)
    for draw in range(3):
        for k in range(3):
            row = logs[seed, draw, target][k]
            merit = {"validation-accuracy": row["validation_accuracy"], "oracle": row["target_accuracy"]}
            merit["validation-loss"] = -row["validation_loss"]
            merit[LODO] = 0
            for source in set(DOMAINS) - {target}:
                merit[LODO] += logs[seed, draw, "+".join(sorted([source, target]))][k]["target_accuracies"][source] / 2
            best = max(best, (merit[rule], row["target_accuracy"]))
    return best[1]


@pytest.mark.parametrize("rule", evaluate.RULES)
def test_each_rule_picks_a_draw_and_a_checkpoint_for_each_target_and_seed(rule):
    for trial in range(5):
        logs = made_up_sweep(random.Random(trial))
        table = comparison.make_tables(grouping.read(["runs"]), rule=rule)[0]
        assert list(table.rows) == ["m"] and "best of 3 draws" in table.notes[0] and len(table.notes) == 1
        for target, cell in zip(DOMAINS, table.rows["m"], strict=False):
            assert cell.mean == pytest.approx(statistics.fmean(by_loops(logs, rule, seed, target) for seed in (0, 1)))


def test_the_chosen_draws_go_into_a_file_and_their_number_into_the_caption(capsys):
    logs = made_up_sweep(random.Random(0))
    evaluate.main(["runs", "--format", "latex"])
    assert "3 draws of the settings" in capsys.readouterr().out
    first = json.loads(Path("runs/table-settings.json").read_text())[0]
    best = max(range(3), key=lambda draw: evaluate.select(logs[0, draw, "a"])["validation_accuracy"])
    assert (first["target"], first["seed"], first["settings"]) == ("a", 0, {"draw": best, "lr": best})


def test_runs_that_lack_what_a_rule_needs_are_left_out_of_its_choice():
    made_up_sweep(random.Random(0))
    for draw in range(3):
        Path(f"runs/set/m/b+c-0-{draw}/result.json").unlink()
    Path("runs/set/m/a+b-0-0/result.json").unlink()
    (table,) = comparison.make_tables(grouping.read(["runs"]), rule=LODO)
    assert table.rows["m"][0].seeds == 2 and table.rows["m"][1:3] == [None, None] and "empty cell" in table.notes[-1]


def test_a_model_with_one_answer_scores_chance_on_held_out_sources_with_one_class(train, monkeypatch):
    def always_cat(model, split, device):
        return np.tile([1.0, 0.0], (len(split), 1)), np.ones(len(split)), np.full(len(split), -1)

    monkeypatch.setattr(evaluate, "_answers", always_cat)
    root = tree(Path("set"), "abc")
    tree(root, "de", classes=["cat"], seed=1)
    folders = [train("unconditional", **own(root, target)) for target in ("a", "a+b", "a+c", "a+d", "a+e")]
    (run,) = selection.checkpoints(grouping.read(folders), LODO)
    assert run["picked_by"] == 50  # the mean of the four sites' own figures is 75


# End to end


def test_a_search_has_its_own_row_and_so_has_each_value_that_a_flag_fixes(train):
    train("unconditional", lr=0.01)
    for flags in {}, {"lr": 0.01}, {"lr": 0.02}:
        for draw in 0, 1:
            train("unconditional", draw=draw, **flags)
    (table,) = comparison.make_tables(grouping.read(["runs"]))
    labels = [f"ERM (lr={lr}, search)" for lr in (0.01, 0.02, "drawn")]
    assert list(table.rows) == ["ERM", *labels] and "best of 2 draws" in table.notes[0]


def test_a_draw_that_fails_does_not_withhold_the_verdict(train, capsys):
    jobs = [sweep.Job("erm", [], "unconditional", {"target": "c", "seed": 0, "draw": draw}) for draw in (0, 1)]
    folder = train("unconditional", **own(tree(Path("set")), draw=0, steps=30))
    sweep.report(jobs, [folder, None], "validation-accuracy")
    assert "best draw on the held-out sites is draw 0 of seed 0, with 100.00" in capsys.readouterr().out


def test_a_search_with_leave_one_domain_out_ends_with_a_command_that_trains_the_chosen_draw(capsys):
    root = tree(Path("set"), n=30)
    flags = ["--dataset", str(root), *TINY, "--steps", "30", "--methods", "erm", "ciddg", "--search", "2"]
    sweep.main([*flags, "--selection", LODO, "--jobs", "2"])
    out, said = capsys.readouterr()
    assert "too few sites for ciddg" in said and len(reading.finished("runs")) == 2 * (3 + 3)
    assert "leave-one-domain-out validation, as are the settings" in out and "a+b" not in out
    command = shlex.split(out.splitlines()[-1])
    runner.main("nanodg.baselines", command[2:])
    final = opening.load("final").settings
    assert (final.draw, final.lr, final.l2) in [
        (s.draw, s.lr, s.l2) for s in (opening.load(f).settings for f in reading.finished("runs"))
    ]


def test_leave_one_domain_out_holds_out_each_pair_once_and_asks_for_what_it_lacks(capsys, finished):
    jobs = planned(capsys, f"--dataset rotated-digits --methods erm --selection {LODO}")
    assert sorted(value(job, "--target").count("+") for job in jobs) == [0] * 4 + [1] * 6
    assert all("--oracle" in job for job in jobs)
    with pytest.raises(Error, match=f"give sweep.py --selection {LODO}"):
        evaluate.main([str(finished("unconditional")), "--selection", LODO])


@pytest.mark.parametrize("method", ["unconditional", "context", "mcd", "svm"])
def test_two_targets_train_as_if_one_were_excluded_and_are_scored_apart(method, train):
    root = tree(Path("set"), "abcd", n=12)
    both = train(method, **own(root, "d+A"))
    assert result(both)["target"] == "a+d" and reading.read_json(both / "config.json")["domains"] == ["b", "c"]
    figures = result(both)["by_target"]
    assert result(both)["target_accuracy"] == pytest.approx(
        statistics.fmean(figures[name]["target_accuracy"] for name in "ad")
    )
    if method != "mcd":  # it adapts to both
        alone = train(method, **own(root, "d", exclude=["a"]))
        assert same_weights(both, alone) and figures["d"].items() <= result(alone).items()


def test_training_on_one_domain_is_one_run_and_one_row(train):
    folder = train("unconditional", target="30+60+90")
    (table,) = comparison.make_tables(grouping.read(["runs"]))
    assert table.columns == ["30", "60", "90", "mean", "in-domain"] and "30+60+90 held out" in table.title
    assert table.rows["ERM"][3].mean == pytest.approx(result(folder)["target_accuracy"])
    assert "| mean" in closing_table(folder)
    analyze.main([str(folder)])
    assert (folder / "confusion.png").exists()


def test_a_site_may_have_a_plus_in_its_name():
    root = tree(Path("set"), ["a", "b", "a+b", "O+"])
    assert load(root, "a+b").target_names == ["a+b"] and load(root, "o+").target_names == ["O+"]
    assert load(root, "A+B").target_names == ["a+b"]
    for target, message in ("b+a", "rename that domain"), ("a+z", "unknown --target 'z'"):
        with pytest.raises(Error, match=message):
            load(root, target)


@pytest.mark.parametrize("rule", ["oracle", "validation-loss"])
def test_on_own_data_no_rule_takes_the_model_with_one_answer(rule, train):
    """Of 100 images, 95 are of class 0. The first checkpoint and the run without balancing always name that class."""
    tree(Path("set"))
    one_answer = dict(
        validation_loss=0.2, site_balanced_loss=1.5, target_accuracy=95, class_accuracies={"c": {"0": 100, "1": 0}}
    )
    useful = dict(
        validation_loss=0.5, site_balanced_loss=0.5, target_accuracy=80, class_accuracies={"c": {"0": 80, "1": 80}}
    )
    for balances, rows in (True, [useful, one_answer]), (False, [one_answer] * 2):
        folder = train("unconditional", **own("set", balance_classes=balances))
        log = [row | made_up for row, made_up in zip(reading.read_log(folder), rows, strict=True)]
        (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))
    table = comparison.make_tables(grouping.read(["runs"]), rule=rule, choose=True)[0]
    assert "balanced accuracy" in table.title and next(iter(table.rows.values()))[0].mean == 80
