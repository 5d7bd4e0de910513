"""Run folders that released commits really wrote. Never write them again: they stand for the folders that users have.

Beside each folder in released/ is what that release's predict.py printed for released/images.
"""

import csv
import shutil

import pytest
from helpers import ROOT, tree

from nanodg import evaluate, predict

RELEASED = ROOT / "tests" / "released"
NAMES = ["0.2.0-own-16-bit", "0.3.0-own-ciddg", "0.4.0-frozen", "0.5.0-frozen", "0.5.0-conditional"]


@pytest.fixture(autouse=True)
def copies(isolated, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, "released"))


def moved_weights(name):
    return ["--weights", "backbone.safetensors"] if "frozen" in name else []


@pytest.mark.parametrize("name", NAMES)
def test_it_predicts_as_its_release_did(name, capsys):
    predict.main([name, "images", "--probabilities", *moved_weights(name)])
    now = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    then = list(csv.DictReader((RELEASED / f"{name}.csv").read_text().splitlines()))
    assert len(now) == len(then) == 4
    for ours, theirs in zip(now, then, strict=True):
        assert (ours["class"], ours.get("domain")) == (theirs["class"], theirs.get("domain"))
        assert float(ours["p(cat)"]) == pytest.approx(float(theirs["p(cat)"]), abs=2e-4)


@pytest.mark.parametrize("name", NAMES)
def test_it_goes_into_a_table_and_scores_a_new_site(name, capsys, tmp_path):
    evaluate.main([name])
    assert "100.00" in capsys.readouterr().out
    evaluate.main([name, "--on", str(tree(tmp_path / "new", "d", seed=5)), *moved_weights(name)])
    assert "| d " in capsys.readouterr().out
