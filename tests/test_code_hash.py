"""A result belongs to the code that trained it: editing a method, and methods outside nanoDG."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers import ROOT, clone_of_the_code, edit, picture, python, result, same_weights

from nanodg import Error, analyze, predict, supervisor, sweep
from nanodg.compare import comparison, grouping
from nanodg.runs import code_hash, opening, reading, registry, version


@pytest.fixture
def mine(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Path(shutil.copy(ROOT / "examples" / "coral.py", "mine.py"))


def test_an_edit_starts_a_new_run_beside_the_old(mine, train, capsys):
    first = train(mine)
    edit(mine, "CORAL (Sun", "Words (Sun")
    edit(mine, "    s = run.settings\n", "    # a comment\n\n    s = (run.settings)\n")
    assert train(mine) == first and "has changed" not in capsys.readouterr().err
    edit(mine, "task + s", "0 * task + s")
    second = train(mine)
    assert f"the code has changed, so this is a new run beside {first}" in capsys.readouterr().err
    assert not same_weights(first, second) and result(first)["code"] != result(second)["code"]
    train(mine, seed=1)
    (table,) = comparison.make_tables(grouping.read(["runs"]))
    seeds = {name: row[0].seeds for name, row in table.rows.items()}
    assert seeds == {f"coral (code {result(first)['code']})": 1, f"coral (code {result(second)['code']})": 2}
    assert opening.load(first, mine).folder == first  # the model is the same, so the old run still opens


def test_an_edited_default_is_another_run(mine, train):
    first = train(mine)
    edit(mine, "option(1.0", "option(100.0")
    assert not same_weights(first, train(mine, strength=100))
    labels = list(comparison.make_tables(grouping.read(["runs"]))[0].rows)
    assert labels[0].startswith("coral (strength=1.0, code ") and labels[1].startswith("coral (strength=100.0, code ")


def test_an_unfinished_run_is_left_whole(mine, train, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            supervisor.Supervisor, "before_batch", lambda run, step: step == 3 and signal.raise_signal(signal.SIGTERM)
        )
        train(mine)
    (old,) = reading.unfinished("runs")
    old = old.rename(old.with_name(old.name.rpartition("-")[0]))  # as the first release named it
    before = {path: path.read_bytes() for path in old.iterdir()}
    edit(mine, "networks.build(s, classes)", "networks.build(s, classes, deeper=True)")
    assert result(train(mine))["resumed_from_step"] == 0
    assert f"a new run beside {old};" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in old.iterdir()} == before


@pytest.mark.parametrize(
    "new",
    [
        "return networks.build(s, classes, deeper=True)",
        "model = networks.build(s, classes); model.pool = lambda x: -9 * x.flatten(1); return model",
    ],
)
def test_a_model_that_the_code_no_longer_gives_is_refused_and_not_called_damaged(mine, train, new):
    folder = train(mine)
    edit(mine, "return networks.build(s, classes)", new)
    with pytest.raises(Error, match="the code has changed, and no longer gives the model"):
        predict.Predictor(folder, method=mine)


@pytest.mark.parametrize(
    "statement", ["from helper_a import WEIGHT", "from pack_b.inner import *", "import pack_c.inner"]
)
def test_the_users_own_modules_count(mine, train, statement):
    name = statement.split()[1].partition(".")[0]
    helper = Path(f"{name}.py")
    if name.startswith("pack"):
        Path(name).mkdir()
        Path(name, "inner.py").write_text("from .deeper import WEIGHT\n")
        helper = Path(name, "deeper.py")
    helper.write_text("WEIGHT = 1\n")
    edit(mine, "import torch\n", f"import torch\n{statement}\n")
    first = train(mine)
    helper.write_text("WEIGHT = 22\n")
    with pytest.raises(Error, match="restart Python"):  # this process still has the old helper
        train(mine)
    del code_hash.LOADED[helper.resolve()]
    assert train(mine) != first


EDITS = [  # a file, an edit to it, and the method files whose runs it renames
    ("film.py", "x * self._linear", "x / self._linear", "conditional baselines"),  # for --film
    ("conditional.py", "(1 - lam) * task_loss", "task_loss", "conditional baselines"),
    ("ciddg.py", "-factor * gradient", "factor * gradient", "ciddg shallow baselines"),
    ("baselines.py", "risks.var(correction=0)", "risks.var()", "baselines"),
    ("ciddg.py", "The top of Figure 1", "Other words", ""),
    ("data.py", "x.flip(3)", "x.flip(2)", "all"),
    ("evaluate.py", "max(reversed(scored)", "max(list(scored)", "all"),
    ("nanodg/recipes.py", '"lr": 2e-5', '"lr": 3e-5', "all"),
    ("nanodg/backbones/digit_nets.py", "dropout=0.3", "dropout=0.2", "all"),
    ("nanodg/training/augment.py", "0.7, 1)", "0.6, 1)", "all"),
    ("nanodg/datasets/decoding.py", "Resampling.BILINEAR", "Resampling.NEAREST", "all"),
    ("nanodg/own/deep.py", "bits > 8", "bits > 9", "all"),
    ("nanodg/runner.py", "# the number of classes", "# how many classes", ""),
    ("nanodg/reports/plots.py", '"Losses"', '"Loss"', ""),
    ("nanodg/reports/tables.py", ".2f", ".1f", ""),
    ("analyze.py", "MAX_SWAPS = 200", "MAX_SWAPS = 20", ""),
    ("sweep.py", "100_000", "10", ""),
]


@pytest.mark.parametrize("file, old, new, renamed", EDITS, ids=[edit[1] for edit in EDITS])
def test_what_counts_as_the_code(file, old, new, renamed, monkeypatch):
    scripts = {stem: ROOT / f"{stem}.py" for stem in ("conditional", "ciddg", "baselines", "shallow")}
    before = {stem: code_hash.of(path) for stem, path in scripts.items()}
    monkeypatch.setitem(code_hash.LOADED, ROOT / file, (ROOT / file).read_bytes().replace(old.encode(), new.encode()))
    assert old in (ROOT / file).read_text("utf-8")
    changed = {stem for stem, path in scripts.items() if code_hash.of(path) != before[stem]}
    assert changed == (set(scripts) if renamed == "all" else set(renamed.split()))


def test_the_hash_does_not_depend_on_where_the_code_is():
    command = "from nanodg.runs.code_hash import SCRIPTS, of; print(SCRIPTS.name, of(SCRIPTS / 'ciddg.py'))"
    assert python("-c", command, cwd=clone_of_the_code()).stdout.split() == ["clone", code_hash.of(ROOT / "ciddg.py")]


def test_an_outside_method_sweeps_predicts_and_is_analysed(mine, capsys):
    flags = "--dataset rotated-digits --targets 90 --steps 2 --image-size 8 --methods mine.py unconditional"
    sweep.main([*flags.split(), "--print"])
    assert str(mine.resolve()) in capsys.readouterr().out
    sweep.main(flags.split())
    assert "| coral " in capsys.readouterr().out
    (folder,) = reading.finished("runs/rotated-digits/coral")
    picture(0).save("x.png")
    predict.main([str(folder), "x.png", "--method", "mine.py"])
    analyze.main([str(folder), "--method", "mine.py"])
    assert "x.png," in capsys.readouterr().out and (folder / "grad-cam.png").exists()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = python(mine, "--dataset", "rotated-digits", "--target", 90, "--steps", 2, "--image-size", 8, env=environment)
    assert f"{folder} is finished" in done.stderr


def test_an_outside_file_runs_only_when_it_is_named(train, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    copy = Path(shutil.copy(ROOT / "conditional.py", "conditional.py"))
    folder = train(f"{copy}:no-scale")
    copy.write_text(copy.read_text("utf-8") + "open('executed', 'w')\n", "utf-8")
    with pytest.raises(Error, match="conditional.py.*if you trust it.*--method FILE"):
        predict.Predictor(folder)
    assert not os.path.exists("executed")
    with pytest.raises(Error, match="a run of no-scale, which is not in the METHODS"):
        predict.Predictor(folder, method=ROOT / "ciddg.py")


def test_bad_method_files_are_named(mine, train, monkeypatch):
    Path("empty.py").touch()
    for name, message in ("absent.py", "no file"), ("empty.py", "lacks METHODS"), ("mine.py:x", "no method 'x'"):
        with pytest.raises(Error, match=message):
            train(name)
    monkeypatch.setattr(registry, "method_files", lambda: {"ciddg": ["ciddg"], "copy": ["ciddg"]})
    with pytest.raises(Error, match="several files .* ciddg.py:ciddg or copy.py:ciddg"):
        train("ciddg")


def test_a_release_renames_runs_only_if_it_raises_the_number(monkeypatch):
    monkeypatch.setattr(version, "FILES", code_hash.of_package())
    before = code_hash.of(ROOT / "conditional.py")
    path = ROOT / "nanodg" / "runner.py"
    monkeypatch.setitem(code_hash.LOADED, path, path.read_bytes().replace(b"raise --batch-size", b"other words"))
    assert code_hash.of(ROOT / "conditional.py") != before  # so far it is a user's edit
    monkeypatch.setattr(version, "FILES", code_hash.of_package())
    assert code_hash.of(ROOT / "conditional.py") == before
    monkeypatch.setattr(version, "NUMBER", version.NUMBER + 1)
    assert code_hash.of(ROOT / "conditional.py") != before
