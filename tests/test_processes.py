"""Several processes, and processes that die."""

import os
from pathlib import Path

import pytest
import torch
import torchvision  # noqa: F401 (before any layer is swapped)
from helpers import DEEP, ROOT, build, python, result, same_weights, weights

from nanodg import runner, supervisor
from nanodg.reports import plots
from nanodg.runs import reading, writing
from nanodg.training import distributed

TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"
TORCHRUN += "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
# 13 images split unevenly, and leave some of the ten class heads unused. The network has batch norm and dropout.
FLAGS = dict(dataset="rotated-digits", target="90", steps=4, batch_size=13, image_size=8, evaluations=1, device="cpu")
FLAGS |= dict(optimiser="sgd", lr=0.002, precision="float32", average=0.5, clip=5.0)
# At a kink, rounding can send a gradient the other way, so the layers that have one are swapped for smooth ones.
SMOOTH = {"ReLU": "SiLU", "MaxPool2d": "AvgPool2d", "AdaptiveMaxPool2d": "AdaptiveAvgPool2d"}
EXAMPLES = [str(ROOT / "examples" / f"{name}.py") for name in ("mixup", "mixstyle", "groupdro", "coral", "swad")]
EVERY_METHOD = f"""
import sys, torch, torchvision
sys.path.insert(0, {str(ROOT)!r})
from nanodg import runner
from nanodg.reports import plots
from nanodg.runs import live_code
from nanodg.training import devices
plots.curves = lambda *_: b""
live_code.differences = lambda *_: []
for kinked, smooth in {SMOOTH}.items():
    setattr(torch.nn, kinked, getattr(torch.nn, smooth))
with devices.prepared(torch.device("cpu")):
    for method in {DEEP + EXAMPLES}:
        runner.train(method, out="two", **{FLAGS}, **(dict(rounds=1) if method == "dctn" else dict()))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the killer forks")
def test_sigkill_at_twenty_random_moments():
    python(ROOT / "tests" / "killer.py", timeout=400)
    pairs = list(zip(reading.finished("straight"), reading.finished("killed"), strict=True))
    assert len(pairs) == 2
    for straight, killed in pairs:
        assert same_weights(straight, killed) and reading.read_log(straight) == reading.read_log(killed)
        assert result(killed)["resumed_from_step"] > 30 and len(list(killed.iterdir())) == 6


def test_two_processes_take_the_steps_of_one(monkeypatch):
    monkeypatch.setattr(plots, "curves", lambda *_: b"")
    for kinked, smooth in SMOOTH.items():
        monkeypatch.setattr(torch.nn, kinked, getattr(torch.nn, smooth))
    Path("every.py").write_text(EVERY_METHOD)
    python(*TORCHRUN, "every.py")
    for method in DEEP + EXAMPLES:
        (one,) = runner.train(method, out="one", **FLAGS, **(dict(rounds=1) if method == "dctn" else {}))
        two = Path("two", *one.parts[1:])
        start = build(method if method in DEEP else "unconditional", dataset="rotated-digits", image_size=8)
        moves = [
            torch.cat([(end[name] - p).flatten() for name, p in start.named_parameters()])
            for end in (weights(one), weights(two))
        ]
        assert (moves[0] - moves[1]).norm() < 1e-3 * moves[0].norm(), method
        for key, value in reading.read_log(one)[0].items():
            if isinstance(value, dict):  # these split the accuracies by class
                continue
            tolerance = 0.3 if key.endswith("accuracy") else 1e-3  # one image in 360 may tip
            assert reading.read_log(two)[0][key] == pytest.approx(value, abs=tolerance), (method, key)


def test_torchrun_gives_one_result_and_resumes_a_one_process_run(monkeypatch):
    flags, save = dict(dataset="digits", steps=6, evaluations=2, device="cpu"), writing.RunFolder.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(supervisor, "CHECKPOINT_SECONDS", -1)
        patch.setattr(writing.RunFolder, "save", lambda *args: save(*args) or 1 / 0)
        runner.train("conditional", **flags)
    done = python(*TORCHRUN, ROOT / "conditional.py", *(f"--{name}={value}" for name, value in flags.items()))
    (folder,) = reading.finished("runs")
    assert done.stdout.count("run: ") == 1 and result(folder)["resumed_from_step"] == 1
    assert result(folder)["n_target"] == 360


def test_a_transformers_step_gathers_nothing_but_its_gradients(monkeypatch):
    model = build("unconditional", dataset="pacs", image_size=28).train()
    collectives = []
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    monkeypatch.setattr(distributed.dist, "all_reduce", lambda x: collectives.append(x.numel()))
    distributed.synchronise_layers(model, 4)
    model(torch.rand(2, 3, 28, 28)).logits.sum().backward()
    distributed.all_reduce_gradients(list(model.parameters()))
    assert collectives == [sum(p.numel() for p in model.parameters())]
