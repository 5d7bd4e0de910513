"""CUDA, Apple's MPS and Windows, as far as they can be checked without them."""

import errno
import json
import os
import runpy
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, build, load, own, python, result, same_weights, tree

from nanodg import Error, files, runner, supervisor
from nanodg.training import batches, devices, distributed


@pytest.mark.parametrize("device, precision", [("cuda:0", "bfloat16"), ("cuda:0", "float16"), ("meta", "float32")])
def test_every_deep_method_keeps_to_its_device_and_reads_nothing_back(device, precision):
    if device != "meta" and not torch.backends.cuda.is_built():
        pytest.skip("this build of torch cannot even pretend to have CUDA")
    outcomes = json.loads(python(ROOT / "tests" / "fake_device.py", device, precision).stdout)
    assert "device" in outcomes.pop("planted tensor").splitlines()[-1].lower()
    assert "DataDependentOutput" in outcomes.pop("planted read")
    assert len(outcomes) > 20 and {name: text for name, text in outcomes.items() if text != "ok"} == {}


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_a_gpu_launches_about_as_many_operations_as_for_torchvisions_model(backbone):
    ours, plain = runpy.run_path(str(ROOT / "benchmarks" / "operations.py"))["ours_and_torchvisions"](backbone)
    assert 100 < plain <= ours < 1.25 * plain  # torch 2.11 adds layout copies, which give 1.22


def test_the_benchmark_times_an_uncompiled_run(monkeypatch):
    compiled = []
    monkeypatch.setattr(devices, "gains_from_compiling", lambda _: True)
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled.append(function) or function)
    monkeypatch.setattr(runner, "COMPILE_PIXELS", 0)  # so that this run is long enough to compile
    monkeypatch.setattr(supervisor, "CHECKPOINT_SECONDS", 60)  # the benchmark changes it
    timed = runpy.run_path(str(ROOT / "benchmarks" / "harness.py"))["ours"]
    assert timed("unconditional", warm=1, steps=2, score=False, dataset="digits")["train"] > 0 and not compiled
    timed("unconditional", warm=1, steps=2, score=False, dataset="digits", compile="auto")
    assert compiled


@pytest.fixture
def machine(monkeypatch):
    def machine(cards, build, has_driver=True):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(shutil, "which", lambda name: name if has_driver else None)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda number: cards[number])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda number: "card")
        monkeypatch.setattr(
            torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
        )

    return machine


@pytest.mark.parametrize(
    "cards, build, reason",
    [
        ([(7, 0)], "13.0", "Install torch's CUDA 12.6 build"),
        ([(6, 1)], "13.0", "has no kernels for the"),
        ([(13, 0)], "13.0", "Install torch's newest CUDA build"),
        ([], "13.0", "needs driver 580 or later"),
        ([], "12.6", "that the driver has CUDA 12.6"),
        ([], None, "is built without CUDA"),
    ],
)
def test_one_line_says_why_a_card_is_not_used(machine, cards, build, reason, capsys, monkeypatch):
    machine(cards, build)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    assert devices.pick("auto").type == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
    with pytest.raises(Error, match=reason):
        devices.pick("cuda")


def test_a_usable_card_is_picked_and_no_card_is_no_news(machine, capsys):
    machine([(6, 1), (8, 9)], "13.0")
    assert str(devices.pick("auto")) == "cuda:1"
    with pytest.raises(Error, match=r"only the CUDA devices \[1\]"):
        devices.pick("cuda:0")
    machine([], "13.0", has_driver=False)
    assert devices.pick("auto").type == "cpu" and capsys.readouterr().err == ""


@pytest.mark.parametrize("switch", ["cuda.matmul.fp32_precision = 'tf32'", "cuda.matmul.allow_tf32 = True"])
def test_a_callers_tf32_setting_works_and_is_kept(switch):
    code = f"""import sys, torch; sys.path.insert(0, {str(ROOT)!r})
from nanodg import predict, runner
torch.backends.{switch}
folder, = runner.train("unconditional", dataset="digits", steps=1, precision="float32")
predict.Predictor(folder)(torch.rand(28, 28))
print(torch.backends.{switch.replace(" = ", " == ")}, torch.backends.cudnn.allow_tf32)"""
    assert python("-c", code).stdout.split() == ["True", "True"]


def test_on_mps_no_batch_norm_gets_channels_last(monkeypatch):
    on_mps = devices.layout(torch.device("mps"))
    monkeypatch.setattr(devices, "layout", lambda _: on_mps)
    model, layouts = build("conditional", dataset="rotated-digits"), []
    devices.move(model, torch.device("cpu"))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].is_contiguous()))
    model(batches.to_images(torch.rand(2, 28, 28, 3), 28))
    assert layouts == [True] * 7


def test_several_processes_never_share_a_named_card(machine, monkeypatch):
    machine([(8, 9), (8, 9)], "13.0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert str(devices.pick("cuda")) == "cuda:1"
    with pytest.raises(Error, match="one card; give --device cuda$"):
        devices.pick("cuda:0")


@pytest.mark.parametrize("allowed", [True, False])
def test_torchs_older_tf32_switches_agree_with_the_newer(allowed):
    def switches():
        backends = torch.backends
        return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()

    before = switches()
    with devices.tf32(allowed):
        assert switches() == (allowed, allowed, "high" if allowed else "highest")
        assert (torch.backends.cudnn.conv.fp32_precision == "tf32") == allowed
    assert switches() == before


def hold_open(monkeypatch, name, refusals):
    """As on Windows, this file can be neither replaced nor deleted for some tries. Returns the list of refusals."""
    refused = []
    for action, allowed in ("replace", os.replace), ("unlink", os.unlink):

        def guarded(*paths, allowed=allowed, **options):
            if os.path.basename(paths[-1]) == name and len(refused) < refusals:
                refused.append(name)
                raise PermissionError(13, "The process cannot access the file")
            allowed(*paths, **options)

        monkeypatch.setattr(os, action, guarded)
    return refused


@pytest.mark.parametrize("name", ["config.json", "checkpoint.bin", "log.jsonl", "model.safetensors", "result.json"])
def test_a_scanner_does_not_end_a_run(train, monkeypatch, name):
    undisturbed = train("unconditional", out="plain")
    refused = hold_open(monkeypatch, name, 3)
    assert same_weights(train("unconditional"), undisturbed) and len(refused) == 3


def test_a_reader_that_keeps_a_file_open_loses_nothing(train, monkeypatch, capsys):
    monkeypatch.setattr(files, "PATIENCE", 0)
    with monkeypatch.context() as patch, pytest.raises(Error, match="log.jsonl is open in another program"):
        hold_open(patch, "log.jsonl", 100)
        train("unconditional", seed=1)
    assert result(train("unconditional", seed=1))["resumed_from_step"] == 6


def test_a_large_split_is_read_ahead_in_another_thread(monkeypatch):
    split = load("rotated-digits", "90").train
    indices = [np.arange(k, k + 4) for k in range(6)]
    expected = [batch.x for batch in split.batches(indices, torch.device("cpu"), None)]
    split.resident = None
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    stored, third_was_read = split._stored, threading.Event()

    def watched(index):
        assert threading.current_thread() is not threading.main_thread()
        if index[0] == 2:
            third_was_read.set()
        return stored(index)

    monkeypatch.setattr(split, "_stored", watched)
    stream = split.batches(indices, torch.device("cpu"), None)
    first = next(stream)
    assert third_was_read.wait(60)
    torch.testing.assert_close([first.x, *(batch.x for batch in stream)], expected)


def test_batch_norm_and_dropout_never_ask_the_other_processes_for_their_sizes(monkeypatch):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout())
    sent = []
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    monkeypatch.setattr(distributed.dist, "all_reduce", lambda x: sent.append(tuple(x.shape)))
    distributed.synchronise_layers(model, 7)
    assert model(torch.rand(4, 3)).shape == (4, 3) and sent == [(7, 3), (7, 3)]
    with pytest.raises(Error, match="need a whole batch"):
        model(torch.rand(3, 3))


@pytest.mark.skipif(os.name != "posix", reason="flock")
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_disk_without_locks_is_named_with_its_flag(train, monkeypatch, number):
    def flock(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(Error, match="the disk of runs.* has no file locks; give --out"):
        train("unconditional")
    with pytest.raises(Error, match="nanodg.decoded has no file locks; give --cache-dir"):
        train("unconditional", **own(tree(Path("set"))))


def test_threads_keep_to_a_containers_quota(monkeypatch):
    threads = []
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    devices.pick("cpu")  # the tests have set OMP_NUM_THREADS, and the user's word wins
    monkeypatch.delenv("OMP_NUM_THREADS")
    devices.pick("cpu")
    assert threads == [3] and os.environ["OMP_NUM_THREADS"] == "3"
