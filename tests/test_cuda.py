"""What only a card can show. With NANODG_TEST_DEVICE=cpu, those that can also run on the CPU do so."""

import os

import pytest
import torch
from helpers import DEEP, ROOT, SHALLOW, load, own, python, resolve, result, tree, weights

from nanodg import analyze, supervisor
from nanodg.runs import reading
from nanodg.training import devices, sampling

DEVICE = os.environ.get("NANODG_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else None)
pytestmark = pytest.mark.skipif(DEVICE is None, reason="no CUDA card")
card_only = pytest.mark.skipif(DEVICE != "cuda", reason="no CUDA card")


@pytest.mark.parametrize("precision", ["auto", pytest.param("float16", marks=card_only)])
@pytest.mark.parametrize("method", DEEP + SHALLOW)
def test_every_method_trains(train, method, precision):
    flags = dict(samples=200, anchors=100, autoencoder_epochs=2) if method in SHALLOW else {}
    flags["backbone"] = "digits-pooled"  # the recipe's own; at its rate, some adversaries kill a smaller one
    folder = train(method, device=DEVICE, precision=precision, steps=120, batch_size=64, **flags)
    assert result(folder)["in_domain_accuracy"] > 20


@pytest.mark.parametrize("method", ["conditional", "ciddg"])
@pytest.mark.parametrize("mode", ["off", "on"])
def test_steps_match_the_cpus(train, method, mode):
    if mode == "on" and not devices.can_compile(torch.device(DEVICE)):
        pytest.skip("no compiler")
    flags = dict(augment=["none"], optimiser="sgd", validation=0)
    on_card = weights(train(method, device=DEVICE, compile=mode, out="card", **flags))
    torch.testing.assert_close(on_card, weights(train(method, **flags)), atol=1e-4, rtol=1e-3)


@card_only
@pytest.mark.parametrize("method", ["conditional", "ciddg"])
def test_a_step_reads_nothing_back(train, method, monkeypatch, tmp_path):
    prepare = supervisor.Supervisor.before_batch

    def strict(run, step):
        torch.cuda.set_sync_debug_mode("error" if 3 <= step < 8 else "default")
        prepare(run, step)

    monkeypatch.setattr(supervisor.Supervisor, "before_batch", strict)
    flags = own(tree(tmp_path / "set"), backbone="resnet18", weights="none", image_size=32, steps=10, evaluations=1)
    try:
        folder = train(method, device="cuda", precision="auto", clip=1, **flags)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    analyze.main([str(folder)])
    assert (folder / "grad-cam.png").exists()


@card_only
def test_pinned_streaming_gives_the_resident_batches(tmp_path, monkeypatch):
    root, s, card = tree(tmp_path / "set"), resolve(batch_size=5, augment=["none"]), torch.device("cuda", 0)
    expected = list(sampling.for_training(load(root, "c").train, s, range(9), card, False))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    torch.testing.assert_close(list(sampling.for_training(load(root, "c").train, s, range(9), card, False)), expected)


@card_only
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one card")
def test_nccl():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
    python(*torchrun, ROOT / "ciddg.py", "--dataset", "rotated-digits", "--target", 30, "--steps", 200)
    assert result(reading.finished("runs")[0])["in_domain_accuracy"] > 50
