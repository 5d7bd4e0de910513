"""Real MNIST, PACS and hub weights. These run only with NANODG_DATA."""

from pathlib import Path

import numpy as np
import pytest
from helpers import load, result

from nanodg import predict, runs


def test_mnist(real, train):
    folder = train("conditional", dataset="mnist", target="clean", data_root=real, steps=200, batch_size=100)
    assert result(folder)["n_target"] == 10_000 and result(folder)["in_domain_accuracy"] > 85


def test_the_authors_set_up_takes_steps(real, train):
    flags = dict(dataset="mnist", target="clean", preset="paper", backbone="digits-monteiro", batch_size=100)
    folder = train("unconditional", data_root=real, steps=30, evaluations=3, **flags)
    first, _, last = runs.read_log(folder)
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
