import math

import numpy as np
import pytest
import torch
from helpers import SHALLOW, build, result, same_weights
from scipy import linalg, optimize

from nanodg import Error, evaluate, shallow, supervisor
from nanodg.runs import opening, reading
from nanodg.training import loading

N, L, C = 60, 3, 2
RNG = np.random.default_rng(0)
Y, D = np.arange(N) % L, (np.arange(N) >= 24).astype(int)
X = RNG.normal(size=(N, 5)) + 2 * np.eye(5)[Y] + 3 * np.eye(5)[4] * D[:, None]
DISTANCES = ((X[:, None] - X) ** 2).sum(2)
H, I = np.eye(N) - 1 / N, np.eye(N)  # noqa: E741
K = H @ np.exp(-DISTANCES / np.median(DISTANCES[DISTANCES > 0])) @ H
MEANS = [K[:, j == Y].mean(1) for j in range(L)]
P = sum((j == Y).sum() * np.outer(MEANS[j] - K.mean(1), MEANS[j] - K.mean(1)) for j in range(L))
W = sum(np.outer(K[i] - MEANS[Y[i]], K[i] - MEANS[Y[i]]) for i in range(N))
E = [(m == D) / (m == D).sum() for m in range(C)]
Q = sum(np.outer(e - np.mean(E, 0), e - np.mean(E, 0)) for e in E) / C


def assert_top_solutions(B, left, right):
    values = np.sort(linalg.eigvals(left, right).real)[::-1][: B.shape[1]]
    np.testing.assert_allclose(left @ B, right @ B * values, atol=1e-6 * np.abs(left @ B).max())


def test_scatter_matrices():
    np.testing.assert_allclose(shallow.class_scatter(K, Y), [P, W], atol=1e-10)
    np.testing.assert_allclose(shallow.domain_scatter(K, D), K @ Q @ K, atol=1e-12)


def test_new_images_are_centred_as_the_anchors_were():
    model = build("kda", dataset="rotated-digits", anchors=70)
    x = np.hstack([X, np.zeros((N, model.task.width - 5))])
    kernel = shallow.Kernel(model, x, Y, D)
    assert kernel.fit_projection({"epsilon": 0.1}) == L - 1
    B = shallow.kda(kernel.K, Y, 0.1)
    alone = torch.cat([model.transform(row[None]) for row in torch.from_numpy(x).float()])  # so no batch statistics
    np.testing.assert_allclose(alone[:, : L - 1], K @ B, atol=1e-4)


def test_kda():
    assert (B := shallow.kda(K, Y, 0.01)).shape == (N, L - 1)
    assert_top_solutions(B, P, W + 0.01 * I)


def test_dica():
    labels = H @ (Y[:, None] == Y) @ H
    assert (B := shallow.dica(K, Y, D, 0.01)).shape == (N, L - 1)
    assert_top_solutions(B, labels @ linalg.inv(labels + N * 1e-4 * I) @ K @ K, K @ Q @ K + K + 0.01 * I)


def test_sca():
    B = shallow.sca(K, Y, D, 0.3, 2.0, 4)
    assert_top_solutions(B, 0.7 * K @ K / N + 0.3 * P, 2 * K @ Q @ K + K + W + 1e-5 * I)
    gaps = [np.abs((E[0] - E[1]) @ K @ shallow.sca(K, Y, D, 0.3, delta, 4)).max() for delta in (0, 1e7)]
    assert gaps[1] < 1e-3 * gaps[0]


def test_svm_minimises_its_objective():
    w, bias = shallow.svm(X, Y, 0.5)
    x, signs = np.hstack([X, np.ones((N, 1))]), np.where(Y == 1, 1, -1)
    best = optimize.minimize(lambda v: v @ v / 2 + 0.5 * (np.maximum(0, 1 - signs * (x @ v)) ** 2).sum(), np.zeros(6))
    np.testing.assert_allclose([*w[:, 1], bias[1]], best.x, atol=1e-3)


def test_undo_bias_minimises_its_objective():
    y, (c1, c2, lam) = (Y == 1).astype(int), (0.02, 0.05, 0.3)
    x, signs = torch.tensor(np.hstack([X, np.ones((N, 1))])), torch.tensor(2.0 * y - 1)
    v = torch.zeros(1 + C, 6, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.Adam([v])
    for step in range(1500):
        optimiser.param_groups[0]["lr"] = 0.05 * 0.995**step
        shared, biased = ((1 - signs * (x * w).sum(1)).relu().sum() for w in (v[0], v[0] + v[1:][D]))
        optimiser.zero_grad()
        (v[0].square().sum() / 2 + lam / 2 * v[1:].square().sum() + c1 * shared + c2 * biased).backward()
        optimiser.step()
    w, bias = shallow.undo_bias(X, y, D, c1, c2, lam)
    np.testing.assert_allclose([*w[:, 1], bias[1]], v[0].detach(), atol=0.01)
    assert np.abs(shallow.undo_bias(X, y, D, c1, c2, 1e6)[0] - w).max() > 0.03  # the biases matter here


def test_mtae_pairs_share_a_class():
    y, d = torch.tensor([0, 0, 1, 1, 2, 0, 1]), torch.tensor([0, 1, 0, 1, 1, 1, 0])
    pairs = shallow.partners(y, d)
    assert torch.equal(pairs[range(7), d], torch.arange(7)) and (pairs < 0).nonzero().tolist() == [[4, 0]]
    assert all(y[p] == y[i] and d[p] == m for i, row in enumerate(pairs) for m, p in enumerate(row) if p >= 0)


def test_mtae_keeps_the_class_over_what_one_domain_alone_has(monkeypatch):
    """Most of the variance is a style that tells nothing of a partner. One code unit can keep only one thing."""
    torch.manual_seed(0)
    y, d, style = torch.arange(320) % 2, torch.arange(320) // 40, torch.randint(2, (320,))
    x = torch.cat([y[:, None].expand(-1, 3), style[:, None].expand(-1, 9)], 1).float()

    def correlation():
        torch.manual_seed(0)
        return torch.stack([shallow.mtae(x, y, d, 25, 1)(x)[:, 0], y]).corrcoef()[0, 1].abs()

    assert correlation() > 0.8
    monkeypatch.setattr(shallow, "partners", lambda y, d: torch.arange(len(y))[:, None].expand(-1, 8))
    assert correlation() < 0.5


@pytest.mark.parametrize("method", SHALLOW)
def test_settings_are_chosen_on_validation_data(train, method, tmp_path_factory):
    shared = tmp_path_factory.getbasetemp() / "features"
    flags = dict(steps=80, batch_size=32, image_size=12, samples=300, anchors=200, autoencoder_epochs=5)
    folder = train(method, target="30", cache_dir=shared, **flags)
    rows, figures = reading.read_log(folder), result(folder)
    assert len(rows) == math.prod(map(len, shallow.GRIDS[method].values()))
    assert figures["validation_accuracy"] == max(row["validation_accuracy"] for row in rows)
    assert figures["in_domain_accuracy"] > 45 and all("setting_c" in row for row in rows)


@pytest.mark.parametrize("step", [2, 7])  # before the mean of the weights begins, and within it
def test_the_chosen_settings_are_saved_when_weights_are_averaged(train, monkeypatch, step):
    score = supervisor.Supervisor._score
    monkeypatch.setattr(
        supervisor.Supervisor, "_score", lambda run, *a: score(run, *a)._replace(accuracy=float(run.done == step))
    )
    folder, _, s, model = opening.load(train("svm", average=2 / 3, samples=200, image_size=8))
    losses = [row["validation_loss"] for row in reading.read_log(folder)]
    saved = evaluate.score(model, loading.load(s).validation, torch.device("cpu"), torch.float32)
    assert saved.loss == pytest.approx(losses[step - 1], rel=1e-4) != losses[-1]


def test_no_validation_data_is_an_error(train):
    with pytest.raises(Error, match="--validation"):
        train("svm", validation=0)


@pytest.mark.parametrize("shape, c", [((40, 60), 0.01), ((40, 60), 1), ((200, 8), 0.01), ((200, 8), 10)])
def test_svm_agrees_with_liblinear(shape, c):
    from sklearn.svm import LinearSVC

    y = np.arange(shape[0]) % 3
    x = np.random.default_rng(0).normal(size=shape) + 2 * np.eye(shape[1])[y]
    w, bias = shallow.svm(x, y, c)
    theirs = LinearSVC(C=c, tol=1e-9, max_iter=10**5).fit(x, y)
    np.testing.assert_allclose(np.vstack([w, bias]), np.vstack([theirs.coef_.T, theirs.intercept_]), atol=2e-3)


def test_a_damaged_network_in_the_cache_is_trained_again(train, tmp_path):
    first = train("svm", samples=50, image_size=8)
    (cached,) = (tmp_path / "user-cache").rglob("model.safetensors")
    cached.write_bytes(cached.read_bytes()[:-400] + bytes(400))
    assert same_weights(first, train("svm", samples=50, image_size=8, out="again"))
