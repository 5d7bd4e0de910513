"""Real MNIST, PACS and hub weights. These run only with NANODG_DATA."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build, load, resolve, result

from nanodg import predict
from nanodg.backbones import weights
from nanodg.runs import reading


def test_mnist(real, train):
    folder = train("conditional", dataset="mnist", target="clean", data_root=real, steps=200, batch_size=100)
    assert result(folder)["n_target"] == 10_000 and result(folder)["in_domain_accuracy"] > 85


def test_the_authors_set_up_takes_steps(real, train):
    flags = dict(dataset="mnist", target="clean", preset="paper", backbone="digits-monteiro", batch_size=100)
    folder = train("unconditional", data_root=real, steps=30, evaluations=3, **flags)
    first, _, last = reading.read_log(folder)
    assert last["loss"] < first["loss"] and result(folder)["validation_accuracy"] is None


def test_rotated_mnist(real):
    splits = load("rotated-mnist", "90", data_root=str(real))
    assert splits.counts.min() >= 80 and splits.counts.max() <= 160 and len(splits.target) == 10_000


def test_pacs_with_hub_weights(real, train, capsys):
    flags = dict(dataset="pacs", target="photo", data_root=real, backbone="resnet18", image_size=48, precision="auto")
    folder = train("conditional", steps=40, batch_size=32, evaluations=1, **flags)
    assert "the benchmark has" not in capsys.readouterr().err and result(folder)["target_accuracy"] > 40
    splits = load("pacs", "photo", data_root=str(real), image_size=48)
    assert list(np.bincount(splits.target.y)) == [189, 202, 182, 186, 199, 280, 432]
    assert len(splits.train) / (2048 + 2344 + 3929) == pytest.approx(0.8, abs=1e-3)
    labelled = predict.Predictor(folder)(next(real.glob("[Pp][Aa][Cc][Ss]/**/photo")))
    assert 100 * sum(p.label == Path(p.path).parent.name for p in labelled) / 1670 == result(folder)["target_accuracy"]


@pytest.mark.parametrize("preset", ["quick", "best", "paper"])
def test_each_presets_weights_tell_the_classes_of_photos_apart(real, preset):
    s = resolve("unconditional", dataset="pacs", preset=preset)
    network = build("unconditional", dataset="pacs", preset=preset, image_size=112).eval()
    weights.load(network, s.weights)
    target = load("pacs", "photo", data_root=str(real), image_size=48).target
    rows = np.concatenate([np.flatnonzero(target.y == j)[:6] for j in range(7)])
    x = torch.nn.functional.interpolate(target.read(rows).permute(0, 3, 1, 2) / 255, 112, mode="bilinear")
    with torch.no_grad():
        features = torch.nn.functional.normalize(network.embed(x))
    nearest = (features @ features.T).fill_diagonal_(-1).argmax(1)
    assert np.mean(target.y[rows][nearest] == target.y[rows]) > 0.6  # chance is 0.12
