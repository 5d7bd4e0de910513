"""A result belongs to the code that it names, in a notebook too. And a method's own faults keep their cause."""

import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, edit, own, picture, python, result, tree, weights

from nanodg import Error, adversary, ciddg, conditional, console, evaluate, film, predict, supervisor
from nanodg.runs import live_code, reading, registry
from nanodg.training import augment

DIFFERENCES = live_code.differences
METHOD = """
from dataclasses import dataclass
import torch
import helper
from nanodg import networks, runner, settings

METHODS = ("mine",)
preset = settings.preset

@dataclass(frozen=True)
class Settings(settings.Shared):
    scale: float = 1.0

def build(s, classes, domains):
    return networks.build(s, classes)

def train(run):
    model = run.setup(build(run.settings, run.classes, run.domains))
    optimiser = run.optimiser(model.parameters())
    for x, y, d in run:
        loss = torch.nn.functional.cross_entropy(model(x).logits, y)
        run.step(loss, optimiser, weight=helper.WEIGHT, own=1.0)

if __name__ == "__main__":
    runner.main(__name__)
"""


@pytest.fixture(autouse=True)
def live(isolated, monkeypatch):
    monkeypatch.setattr(live_code, "differences", DIFFERENCES)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("helper", None)


def write(folder="a", weight=2.0):
    Path(folder).mkdir()
    Path(folder, "helper.py").write_text(f"WEIGHT = {weight}\n")
    Path(folder, "mine.py").write_text(METHOD)
    return Path(folder, "mine.py")


def logged(folder, name="weight"):
    return reading.read_log(folder)[-1][name]


@pytest.mark.parametrize(
    "holder, name, value",
    [
        (conditional, "total_loss", lambda task, *_: task),
        (film.FiLM, "forward", lambda self, x, z: x),
        (conditional, "WITH_DOMAIN_LOSS", ()),
        (ciddg, "ramp", lambda progress: 0.0),
        (ciddg.GradientReversal, "backward", staticmethod(lambda ctx, gradient: (gradient, None))),
        (ciddg.Heads, "train", lambda self, mode: self),
        (ciddg.reverse, "__defaults__", (0.0,)),
        (ciddg, "F", torch.special),
        (augment, "AREA", 3),
        (evaluate, "score", torch.no_grad()(lambda *_: None)),
        (adversary, "ADAM", adversary.ADAM | {"lr": 1.0}),
        (supervisor, "schedule", lambda *_: 0.0),
    ],
)
def test_a_patch_is_refused(train, monkeypatch, holder, name, value):
    with monkeypatch.context() as patch, pytest.raises(Error, match="is not as .*py has it"):
        patch.setattr(holder, name, value, raising=False)
        train("dann")  # it imports both papers' files
    assert not Path("runs").exists() and registry.checked_hash(registry.module("baselines"), "digits-small")


def test_a_helpers_own_state_is_no_patch(train):
    method = write()
    state = "import time\nSTART = time.time_ns()\nSEEN = []\nSEEN_TWICE = 0\ndef see():\n    global SEEN_TWICE\n"
    Path("a/helper.py").write_text(f"WEIGHT = 2.0\n{state}    SEEN_TWICE += 1\n    SEEN.append(1)\n")
    edit(method, "METHODS =", "helper.see()\nMETHODS =")
    assert logged(train(method)) == 2


def test_a_patch_to_code_that_the_run_does_not_use_is_no_matter(train, monkeypatch):
    monkeypatch.setattr(ciddg, "beta", None)
    assert result(train("conditional"))["method"] == "conditional"


def test_a_helper_that_was_edited_after_its_import_is_refused(train, monkeypatch):
    method = write()
    monkeypatch.syspath_prepend(method.parent.resolve())
    __import__("helper")
    edit("a/helper.py", "2.0", "30.0")
    with pytest.raises(Error, match="WEIGHT is not as .*helper.py has it.*restart Python"):
        train(method)


def test_a_constant_from_main_is_refused(train):
    method = write()
    edit(method, "import torch", "import torch, __main__")
    with pytest.raises(Error, match="imports __main__.*Settings"):
        train(method)


def test_each_method_gets_the_helper_beside_it(train):
    a, b = write("a", 2.0), write("b", 3.0)
    assert [logged(train(method)) for method in (a, b, a)] == [2, 3, 2]


def test_running_a_file_again_after_an_edit_is_a_new_run():
    write()
    code = """import runpy, sys, pathlib
sys.path.insert(0, "a")
sys.argv[1:] = "--dataset digits --steps 1 --image-size 8".split()
file = pathlib.Path("a/mine.py")
for _ in range(2):
    runpy.run_path(str(file), run_name="__main__")
    file.write_text(file.read_text().replace("own=1.0", "own=5.0"))"""
    python("-c", code, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert sorted(logged(folder, "own") for folder in reading.finished("runs")) == [1, 5]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('("mine",)', '("mine")', "METHODS needs a comma"),
        ("run.step(loss,", "run.step(loss.item(),", "has no gradient"),
        ("run.step(loss,", "run.step(loss * torch.nan,", "not finite before any update"),
        ("own=1.0)", "own=1.0); break", "ended before any evaluation"),
    ],
)
def test_a_slip_in_a_method_file_is_named(train, old, new, message):
    method = write()
    edit(method, old, new)
    with pytest.raises(Error, match=message):
        train(method)


def test_a_setting_without_option_is_a_setting(train):
    assert result(train(write(), scale=-2))["settings"]["scale"] == -2


def test_a_methods_own_errors_keep_their_traceback(train):
    method = write()
    folder = train(method)
    edit(method, "return networks.build(s, classes)", "return {}['mine']")
    with pytest.raises(KeyError, match="mine"), console.command():
        predict.Predictor(folder, method=method)
    edit(method, "{}['mine']", "open('absent')")
    with pytest.raises(FileNotFoundError), console.command():
        train(method)


# A backbone from a file


@pytest.mark.parametrize("method", ["conditional", "ciddg", "wide", "dann", "mcd"])
def test_a_backbone_file_trains_predicts_and_is_code(train, method):
    text = (ROOT / "examples" / "backbone.py").read_text("utf-8")
    Path("net.py").write_text(text)
    flags = own(tree(Path("set")), backbone="net.py", steps=2)
    folder = train(method, **flags)
    assert result(folder)["backbone"] == "net.py"
    Path("net.py").write_text(text + "open('executed', 'w')\n")
    with pytest.raises(Error, match="net.py.*--backbone FILE"):
        predict.Predictor(folder)
    assert not Path("executed").exists()
    predictor = predict.Predictor(folder, backbone="net.py")
    assert predictor(picture(0))[0].label in predictor.classes and train(method, **flags) != folder
    if method == "conditional":
        predictor.export("model.pt2")


def test_a_backbone_file_takes_weights_and_freezes(train, capsys):
    path = ROOT / "examples" / "backbone.py"
    start = registry.load(path).stages().state_dict()
    torch.save(start, "start.pth")
    flags = own(tree(Path("set")), backbone=str(path), weights="start.pth", freeze=0.5, lr=0.01, head_lr=2)
    end = weights(train("unconditional", **flags))
    kept = [torch.equal(end[f"layers.{key}"], x) for key, x in start.items() if x.ndim == 4]
    assert kept[0] and not kept[-1]
    frozen = [key for key, x in start.items() if torch.equal(end[f"layers.{key}"], x)]
    assert frozen == list(start)[:6]  # a norm is frozen with its convolution, or torch 2.11 would crash
    said = capsys.readouterr().err
    assert "learning rate 0.01: layers" in said and "learning rate 0.02: fc" in said
