"""What the docs name exists, and their tables are those of the committed runs."""

import argparse
import functools
import importlib
import inspect
import re
import runpy
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, clone_of_the_code, edit, load, python, result

from nanodg import data, runner, settings, sweep
from nanodg.runs import reading, registry

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "results" / "README.md",
    *sorted((ROOT / "exercises").glob("*.md")),
    *sorted((ROOT / "docs").glob("*.md")),
]
MODULES = {path.stem: f"nanodg.{path.stem}" for path in [*ROOT.glob("*.py"), *ROOT.glob("nanodg/*.py")]}
MODULES |= {path.stem: f"nanodg.{path.parent.name}.{path.stem}" for path in ROOT.glob("nanodg/*/*.py")}
FOREIGN = {"--nproc-per-node", "--array", "--gpus", "--requeue", "--wrap", "--help"}  # torchrun's, Slurm's, argparse's
REMOVED = {"--full-weight"}
INIT = inspect.getsource(runner.Run.__init__)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_functions_and_links_exist(page):
    text = page.read_text("utf-8")
    for first, rest in re.findall(r"`(\w+)\.([\w.]+)", text):
        if first in MODULES and rest not in ("py", "png", "csv", "json"):
            functools.reduce(getattr, rest.split("."), importlib.import_module(MODULES[first]))
        assert first != "run" or hasattr(runner.Run, rest) or re.search(rf"self\.{rest}\b.* = ", INIT), rest
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / link if link else page
        assert linked.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    for script in re.findall(r"python ([\w/]+\.py)", text):
        assert (ROOT / script).exists() or script in ("coral.py", "mine.py")


@each_page
def test_flags_exist(page):
    scripts = [
        *ROOT.glob("*.py"),
        ROOT / "nanodg" / "runner.py",
        ROOT / "nanodg" / "runs" / "registry.py",
        *ROOT.glob("benchmarks/*.py"),
        *ROOT.glob("examples/*.py"),
        *ROOT.glob("results/*.py"),
        ROOT / "exercises" / "run.py",
    ]
    known = {flag for path in scripts for flag in re.findall(r'"(--[\w-]+)"', path.read_text("utf-8"))}
    for module in map(registry.module, registry.method_files()):
        known |= set(settings.parser([module.Settings], module.METHODS)._option_string_actions)
    known |= REMOVED if page.name == "CHANGELOG.md" else set()
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", page.read_text("utf-8"))) <= known | FOREIGN


class Parsed(Exception):
    pass


@functools.cache
def flags_of(script):
    """The flags of a script's own parser. It is stopped when it starts to parse."""

    def stop(parser, *_, **__):
        raise Parsed(set(parser._option_string_actions))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed) as stopped:
        patch.syspath_prepend((ROOT / script).parent)
        for name in "parse_args", "parse_known_args", "parse_intermixed_args":
            patch.setattr(argparse.ArgumentParser, name, stop)
        runpy.run_path(str(ROOT / script), run_name="__main__")
    flags = stopped.value.args[0]
    if script == "sweep.py":  # it passes the other flags on to its methods
        flags = flags.union(*(flags_of(f"{stem}.py") for stem in registry.method_files()))
    return flags


def foreign_flags(text):
    """Each flag in a command that its script does not take."""
    commands = re.findall(r"(?:python|torchrun [\w -]*?) (?:-m nanodg\.(\w+)|([\w/]+\.py))([^`\n#|]*)", text)
    for module, script, words in commands:
        script = {"coral.py": "examples/coral.py", "mine.py": "examples/coral.py"}.get(script, script or f"{module}.py")
        yield from ((script, flag) for flag in re.findall(r" (--[\w-]+)", words) if flag not in flags_of(script))


def test_each_command_has_only_its_own_scripts_flags():
    assert [wrong for page in PAGES for wrong in foreign_flags(page.read_text("utf-8"))] == []
    assert list(foreign_flags("`python predict.py RUN --export x --seeds 1`")) == [("predict.py", "--seeds")]


def test_every_sweep_in_the_docs_is_valid(capsys):
    commands = [c for page in PAGES for c in re.findall(r"python sweep\.py ([^`\n>#]*)", page.read_text("utf-8"))]
    assert len(commands) > 8
    for command in (command for command in commands if "mine.py" not in command and ".csv" not in command):
        sweep.main([*shlex.split(command.replace("examples/", f"{ROOT.as_posix()}/examples/")), "--print"])
        assert "--method" in capsys.readouterr().out


def test_the_docs_digit_set_is_one_edit():
    snippet = re.search(r"```python\n(def fade.*?)```", (ROOT / "docs" / "new-method.md").read_text("utf-8"), re.S)[1]
    clone = clone_of_the_code()
    edit(clone / "data.py", "class Digits(NamedTuple):", f"{snippet}\n\nclass Digits(NamedTuple):")
    python(clone / "ciddg.py", "--dataset", "faded-digits", "--steps", 2, "--evaluations", 1)
    (folder,) = reading.finished("runs")
    assert (result(folder)["target"], result(folder)["backbone"]) == ("0.2", "digits-dense")


def test_the_docs_colored_mnist_has_its_labels_and_colours(monkeypatch):
    text = (ROOT / "docs" / "new-method.md").read_text("utf-8")
    snippet = re.search(r"```python\n(def below_five.*?)```", text, re.S)[1]
    monkeypatch.setattr(data, "DIGIT_SETS", dict(data.DIGIT_SETS))
    exec(snippet.replace("colored-mnist", "painted-digits"), dict(vars(data)))
    splits, again = (load("painted-digits", "0.9", image_size=28) for _ in range(2))
    assert splits.classes == ["0", "1"] and (splits.train.y == again.train.y).all()
    digits = data.load_digits(settings.request(settings.Shared(dataset="digits")))
    assert (splits.target.y == (digits.y[digits.train_size :] < 5)).mean() == pytest.approx(0.75, abs=0.07)
    for split, agreement in (splits.train, 0.85), (splits.target, 0.1):
        ((x, _, _),) = split.batches([np.arange(len(split))], torch.device("cpu"), None)
        is_red = (x[:, 0].sum((1, 2)) > 0).numpy()
        assert (is_red == split.y).mean() == pytest.approx(agreement, abs=0.05)


def test_every_method_is_in_the_table():
    rows = re.findall(r"^\| `([\w-]+)` \|[^|]*\| (\w+)\.py", (ROOT / "docs" / "methods.md").read_text("utf-8"), re.M)
    assert dict(rows) == registry.methods()


@pytest.fixture
def builder(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "results")
    return SimpleNamespace(**runpy.run_path(str(ROOT / "results" / "build.py")))


def test_the_results_pages_are_up_to_date(builder):
    for page in builder.PAGES:
        assert builder.filled(page) == page.read_text("utf-8"), "run python results/build.py"


def test_a_recorded_run_replaces_its_earlier_record(builder, train, tmp_path, monkeypatch):
    monkeypatch.setattr(builder.records, "HERE", tmp_path)
    for method, seed in ("unconditional", 0), ("ciddg", 0), ("ciddg", 1):
        builder.records.add("trial", [train(method, seed=seed)])
    kept = builder.records.read(tmp_path / "rotated-digits.jsonl")
    assert [(record["method"], record["seed"]) for record in kept] == [("unconditional", 0), ("ciddg", 1)]


@pytest.mark.parametrize(
    "gains, verdict",
    [
        ([5.0], "open"),
        ([1.9, 2.0, 2.1], "reproduced"),
        ([0.9, 1.0, 1.1], "reproduced, but smaller"),
        ([-0.1, 0.0, 0.1], "not reproduced"),
        ([-1.1, -1.0, -0.9], "not reproduced"),
        ([-1.0, 1.0, 3.0], "not testable at this scale"),
    ],
)
def test_a_verdict_follows_the_interval(gains, verdict, builder):
    assert builder.claims.verdict(gains, published=2.0) == verdict


def test_make_run_ends_with_a_table_and_a_figure(builder, capsys, tmp_path):
    builder.crossover.main(["--digits", "--steps", "1"])
    printed, progress = capsys.readouterr()
    assert "job 12 of 12" in progress
    assert all(f"{result(folder)['target_accuracy']:.2f}" in printed for folder in reading.finished("runs"))
    assert len(reading.finished("runs")) == 12 and (tmp_path / "runs" / "crossover.png").stat().st_size > 10_000
