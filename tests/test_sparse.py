"""results/sparse.py must train the same weights as conditional.py."""

from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file

from nanodg import _console, conditional, runner
from results import sparse

SMALL = dict(dataset="digits", preset="paper", image_size=10, steps=8, batch_size=30, evaluations=2, device="cpu")


@pytest.fixture(autouse=True)
def compiler():
    try:
        sparse.library()
    except _console.Error as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("density", [0, 0.05, 0.5, 1])
@pytest.mark.parametrize("rows, inputs, outputs", [(1, 1, 1), (7, 130, 50), (100, 1225, 96)])
def test_the_product_and_its_step_are_the_dense_ones(density, rows, inputs, outputs):
    torch.manual_seed(0)
    z = (torch.randn(rows, inputs) * (torch.rand(rows, inputs) < density)).requires_grad_()
    matrix, g = torch.randn(inputs, outputs), torch.randn(rows, outputs)
    w = sparse.tiled(matrix)
    out = sparse.Product.apply(z, w, outputs, 0.1)
    out.backward(g)
    expected = z @ matrix, g @ matrix.T * (z != 0), matrix - 0.1 * z.T @ g
    torch.testing.assert_close((out, z.grad, sparse.untiled(w, outputs)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["conditional", "self-modulated"])
def test_a_stopped_and_resumed_run_ends_with_the_ordinary_weights(train, monkeypatch, method):
    start = {}

    def build(*args, build=conditional.build):
        model = build(*args)
        start.update(deepcopy(model.state_dict()))
        return model

    with monkeypatch.context() as spy:
        spy.setattr(conditional, "build", build)
        (ordinary,) = runner.train(method, **SMALL, out="ordinary")
    monkeypatch.setattr(conditional, "train", sparse.train)
    with monkeypatch.context() as stop, pytest.raises(SystemExit):
        stop.setattr(
            runner.Run, "_begin", lambda run, begin=runner.Run._begin: (begin(run), setattr(run, "_signal", 2))
        )
        runner.train(method, **SMALL, out="sparse")
    (fast,) = runner.train(method, **SMALL, out="sparse")
    got, expected = (load_file(folder / "model.safetensors") for folder in (fast, ordinary))
    assert got.keys() == expected.keys() == start.keys()
    # Rounding can put a ReLU's input on the other side of zero, which changes a layer's movement by a few thousandths.
    for name, weights in expected.items():
        assert (got[name] - weights).norm() <= 0.01 * (weights - start[name]).norm(), name


def test_settings_that_it_would_ignore_are_refused(monkeypatch):
    monkeypatch.setattr(conditional, "train", sparse.train)
    with pytest.raises(_console.Error, match="run conditional.py"):
        runner.train("conditional", **SMALL, beta1=0.9)
