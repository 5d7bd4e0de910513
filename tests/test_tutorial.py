"""The toy shows what it says, and the tutorial's code runs and prints what the page shows."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from helpers import ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text("utf-8")


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import toy

    return toy


def numbers(text):
    return re.findall(r"-?\d+\.?\d*", text)


def test_the_pages_code_prints_its_comments(toy, capsys):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, names)
        promised = numbers(" ".join(re.findall(r"print\(.*\)  # (.*)", block)))
        printed = numbers(capsys.readouterr().out)
        assert promised and len(promised) == len(printed), block
        for shown, got in zip(promised, printed, strict=True):  # another processor may round the last digit otherwise
            assert abs(float(shown) - float(got)) <= 1.01 * 10 ** -len(shown.partition(".")[2]), block


@pytest.mark.parametrize("seed", [1, 2])
def test_only_ciddg_finds_the_feature_without_the_domain(toy, seed):
    torch.manual_seed(seed)
    sources = toy.stripes(toy.SOURCE_HEIGHTS, toy.SOURCE_PRIORS, 400)
    target = toy.stripes([toy.TARGET_HEIGHT], [0.5], 2000)
    erm, marginal, ciddg = (toy.remove_domain(method, sources) for method in toy.LAMBDAS)
    assert erm[1][-1] > 15 and marginal[1][-1] < -15 and abs(ciddg[1][-1]) < 7
    assert toy.accuracy(erm[0], target) < 70 and toy.accuracy(marginal[0], target) < 70
    assert toy.accuracy(ciddg[0], target) > 82


def test_one_command_redraws_every_figure_and_runs_the_toy(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "results")
    script = runpy.run_path(str(ROOT / "results" / "tutorial.py"))
    script["main"](["--digits", "--steps", "2", "--figures", "figures"])
    shown = set(re.findall(r"\]\(tutorial/(.*?)\)", PAGE))
    assert {path.name for path in Path("figures").iterdir()} == shown
    assert {path.name for path in (ROOT / "docs" / "tutorial").iterdir()} == shown

    ring = [numbers(line) for line in capsys.readouterr().out.splitlines() if re.match("linear|ERM with|FiLM", line)]
    assert [int(row[0]) > 90 for row in ring] == [False, True, True, True]  # the domains lie apart
    assert [int(row[-1]) > 60 for row in ring] == [False, False, False, True]  # they overlap
