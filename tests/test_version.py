"""Holds the number in nanodg/runs/version.py to the results of a few tiny runs.

After an edit to the package: python tests/test_version.py
"""

import json
import re
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import small_weights, tree

from nanodg import runner
from nanodg.runs import code_hash, reading, version

PINNED = Path(__file__).with_name("version.json")


def fixed_weights(path):
    """Versions of torch and timm differ in how they draw a transformer's first weights."""
    rng = np.random.default_rng(0)
    weights = torch.load(small_weights(path))
    for name, tensor in sorted(weights.items()):
        if tensor.ndim > 1:
            weights[name] = torch.tensor(rng.normal(0, 0.02, tensor.shape), dtype=tensor.dtype)
        else:
            tensor.fill_(name.endswith("weight"))
    torch.save(weights, path)
    return str(path)


def tiny_runs(folder):
    """Each run's split and losses. SGD keeps another processor's rounding small."""
    images = tree(folder / "set", n=12)
    for k in range(8):  # so that balancing has work to do
        (images / "a" / "cat" / f"0-{k}.png").unlink()
    vit = dict(backbone="test_vit.r160_in1k", weights=fixed_weights(folder / "vit.pth"), image_size=32)
    runs = {
        "digits": ("conditional", dict(dataset="digits", image_size=12)),
        "rotated": ("ciddg", dict(dataset="rotated-digits", target="90", image_size=12, prior_shift=0.5)),
        "resnet": ("irm", dict(dataset=images, target="c", backbone="resnet18", weights="none", image_size=16)),
        "transformer": ("unconditional", dict(dataset=images, target="c", augment=["crop", "flip", "colour"], **vit)),
        "frozen": ("conditional", dict(dataset=images, target="c", preset="frozen", **vit)),
    }
    shared = dict(steps=4, batch_size=12, evaluations=2, optimiser="sgd", lr=0.003, head_lr=3, precision="float32")
    found = {}
    for name, (method, flags) in runs.items():
        (run,) = runner.train(method, device="cpu", out=folder / "runs", cache_dir=folder / "cache", **shared, **flags)
        split = (run / "split.csv").read_bytes() if (run / "split.csv").exists() else b""
        losses = [
            row[key] for row in reading.read_log(run) for key in ("task", "loss", "validation_loss") if key in row
        ]
        found[name] = {"split": zlib.crc32(split), "losses": [round(loss, 6) for loss in losses]}
    return found


def agree(found, pinned):
    def same(a, b):
        return a["split"] == b["split"] and a["losses"] == pytest.approx(b["losses"], rel=3e-4)

    return found.keys() == pinned.keys() and all(same(found[name], pinned[name]) for name in found)


def test_the_number_stands_for_these_results(tmp_path):
    pinned = json.loads(PINNED.read_text())
    assert pinned["number"] == version.NUMBER, "run python tests/test_version.py"
    assert agree(tiny_runs(tmp_path), pinned["runs"]), "results have changed; if that is meant, run this file"


def test_the_number_was_confirmed_for_these_files():
    assert code_hash.of_package() == version.FILES, "the package was edited; run python tests/test_version.py"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = tiny_runs(Path(scratch))
    before = json.loads(PINNED.read_text())
    number = version.NUMBER
    if agree(results, before["runs"]):
        results = before["runs"]
    else:
        number = max(number, before["number"] + 1)
    PINNED.write_text(json.dumps({"number": number, "runs": results}, indent=1) + "\n")
    text = Path(version.__file__).read_text()
    text = re.sub(r"NUMBER = \d+", f"NUMBER = {number}", text)
    Path(version.__file__).write_text(re.sub(r'FILES = "\w*"', f'FILES = "{code_hash.of_package()}"', text))
    print(f"the training code has version {number}")
