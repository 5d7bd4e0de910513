"""Li et al.'s kernel and linear baselines, on fixed features: a pretrained backbone's, or else those of deep-all.

    python shallow.py --dataset rotated-mnist --target 90 --method sca

A step of the run fits one choice of a method's settings, so source validation data chooses among them.
N images of L classes and C domains; K is their centred RBF kernel matrix, and the columns of B project K's rows.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from nanodg import _console, _devices, _download, _store, ciddg, data, networks, runner, settings

METHODS = ("svm", "kda", "undo-bias", "dica", "sca", "mtae")
_KERNEL = ("kda", "undo-bias", "dica", "sca")
_Matrix = NDArray[Any]
_Labels = NDArray[np.int64]
_COSTS = tuple(10 ** (k / 2) for k in range(-8, 1))  # on standardised features, a higher one is slow and overfits
_GRIDS: dict[str, dict[str, tuple[float, ...]]] = {  # c is the SVM's cost
    "svm": {"c": _COSTS},
    "kda": {"epsilon": (1e-3, 1e-2, 0.1, 1), "c": (0.01, 0.1, 1)},
    "undo-bias": {"lam": (0.3, 1, 3), "c": (1, 10, 100, 1000)},
    "dica": {"lam": (1e-4, 1e-3, 1e-2, 0.1, 1), "c": (0.01, 1)},
    "sca": {"beta": (0.1, 0.9), "delta": (1e-3, 1, 1e3), "dimension": (1, 4), "c": (0.1,)},  # dimension: times L
    "mtae": {"c": _COSTS},
}


@dataclass(frozen=True)
class Settings(settings.Shared):
    samples: int = settings.option(10_000, "fit to a random subsample of this many images at most", low=2, high=10**5)
    anchors: int = settings.option(2000, "of those, this many at most make the kernel matrix", low=2, high=10**4)
    autoencoder_epochs: int = settings.option(100, "mtae: passes over the features", low=1)


def preset(s: settings.Shared) -> dict[str, Any]:
    """deep-all's recipe, for the features. Li et al. hold nothing out on PACS, but settings must be chosen."""
    recipe = settings._shared(ciddg.preset(s))
    return recipe | {"validation": recipe.get("validation", 0.1) or 0.2}


def _one_hot(labels: _Labels) -> _Matrix:
    return (labels[:, None] == np.unique(labels)).astype(float)


def class_scatter(K: _Matrix, y: _Labels) -> tuple[_Matrix, _Matrix]:
    """P between the classes and W within them, each (N, N). P + W = K^2."""
    member = _one_hot(y)
    means = K @ member / np.sqrt(member.sum(0))  # sqrt(N_j) mu_j; the overall mean is 0, since K is centred
    return means @ means.T, K @ K - means @ means.T


def domain_scatter(K: _Matrix, d: _Labels) -> _Matrix:
    """KQK, (N, N): tr(B' KQK B) is the variance of the domains' means of KB."""
    means = K @ (_one_hot(d) / _one_hot(d).sum(0))
    means -= means.mean(1, keepdims=True)
    return means @ means.T / means.shape[1]


def _top(left: _Matrix, right: _Matrix | None, count: int) -> tuple[_Matrix, _Matrix]:
    """The largest solutions of left b = gamma right b, without those at zero."""
    from scipy import linalg

    values, vectors = linalg.eigh(left, right, subset_by_index=(max(len(left) - count, 0), len(left) - 1))
    kept = np.flatnonzero(values > 1e-10 * values[-1])[::-1]
    return values[kept], vectors[:, kept]


# svm: Fan et al. 2008. One linear classifier for each class against the rest.
# It ignores the domains; kda, dica, sca and mtae use it on their own features.


def svm(x: _Matrix, y: _Labels, c: float, weights: _Matrix | None = None) -> tuple[_Matrix, _Matrix]:
    """Minimises |w|^2 / 2 + c sum_i max(0, 1 - y_i w'x_i)^2; with `weights`, the weighted plain hinge and no bias.

    Returns w (features, classes present) and the biases.
    """
    from sklearn.svm import LinearSVC

    options: dict[str, Any] = {} if weights is None else dict(loss="hinge", fit_intercept=False)
    with warnings.catch_warnings(action="ignore"):  # a cost that does not converge loses on validation data
        fit = LinearSVC(C=c, random_state=0, **options).fit(x, y, weights)
    w, bias = fit.coef_.T, fit.intercept_ + np.zeros(len(fit.coef_))
    return (np.hstack([-w, w]), np.hstack([-bias, bias])) if len(fit.classes_) == 2 else (w, bias)


# kda: Mika et al. 1999. Fisher's discriminant in the kernel's space.
# It keeps the L - 1 directions where the classes lie far apart for their spread.


def kda(K: _Matrix, y: _Labels, epsilon: float) -> _Matrix:
    """P b = gamma (W + epsilon I) b."""
    P, W = class_scatter(K, y)
    return _top(P, W + epsilon * np.eye(len(K)), max(len(np.unique(y)) - 1, 1))[1]


# undo-bias: Khosla et al. 2012. Each domain's classifier is a shared w plus that domain's bias, Delta_m.
# Both must fit the data, and w alone goes to the target.


def undo_bias(x: _Matrix, y: _Labels, d: _Labels, c1: float, c2: float, lam: float) -> tuple[_Matrix, _Matrix]:
    """|w|^2 / 2 + lam / 2 sum_m |Delta_m|^2 + c1 sum_i hinge(w'x_i) + c2 sum_i hinge((w + Delta_m)'x_i).

    That is one SVM in (w, sqrt(lam) Delta_1, ...), on two copies of each image.
    """
    from scipy import sparse

    x = np.hstack([x, np.ones((len(x), 1))])
    own = [sparse.csr_matrix(x * member[:, None] / lam**0.5) for member in _one_hot(d).T]
    copies = sparse.bmat([[sparse.csr_matrix(x), *[None] * len(own)], [sparse.csr_matrix(x), *own]], "csr")
    w = svm(copies, np.tile(y, 2), 1.0, np.repeat([float(c1), float(c2)], len(x)))[0][: x.shape[1]]
    return w[:-1], w[-1]


# dica: Muandet et al. 2013. It keeps the directions that tell the class.
# Among them it prefers those where the domains' means agree.


def dica(K: _Matrix, y: _Labels, d: _Labels, lam: float, epsilon: float = 1e-4) -> _Matrix:
    """Y (Y + N epsilon I)^-1 K^2 b = gamma (KQK + K + lam I) b, with Y the centred kernel of the labels.

    Y = ZZ' has rank L - 1, so b = right^-1 Z a turns this into an L by L problem in a.
    """
    from scipy import linalg

    Z = _one_hot(y) - _one_hot(y).mean(0)
    basis = linalg.solve(domain_scatter(K, d) + K + lam * np.eye(len(K)), Z, assume_a="pos")
    values, a = linalg.eig(linalg.solve(Z.T @ Z + len(K) * epsilon * np.eye(Z.shape[1]), (K @ Z).T @ (K @ basis)))
    kept = [k for k in np.argsort(-values.real)[: Z.shape[1] - 1] if values[k].real > 1e-10 * values.real.max()]
    B = basis @ a[:, kept].real
    return B / np.linalg.norm(B, axis=0) / np.sqrt(values[kept].real)


# sca: Ghifary et al. 2017. It keeps the directions with much scatter in all and between the classes,
# and little within the classes and between the domains.


def sca(K: _Matrix, y: _Labels, d: _Labels, beta: float, delta: float, count: int) -> _Matrix:
    """((1 - beta) K^2 / N + beta P) b = gamma (delta KQK + K + W + epsilon I) b."""
    P, W = class_scatter(K, y)
    right = delta * domain_scatter(K, d) + K + W + 1e-5 * np.eye(len(K))
    values, B = _top((1 - beta) * (P + W) / len(K) + beta * P, right, count)
    return B / np.sqrt(values)


# mtae: Ghifary et al. 2015. A denoising autoencoder with a decoder for each domain.
# From an image it must rebuild one of the same class in every domain, so its code keeps what they share.


def partners(y: Tensor, d: Tensor) -> Tensor:
    """(N, C): for each image, a random one of its class in each domain; itself in its own; -1 if there is none."""
    result = torch.full((len(y), int(d.max()) + 1), -1)
    for j, m in torch.stack([y, d], 1).unique(dim=0).tolist():
        cell = ((y == j) & (d == m)).nonzero()[:, 0]
        result[y == j, m] = cell[torch.randint(len(cell), (int((y == j).sum()),))]
    return result.scatter(1, d[:, None], torch.arange(len(y))[:, None])


def mtae(x: Tensor, y: Tensor, d: Tensor, epochs: int, width: int = 500) -> nn.Linear:
    """x: (N, features) in [0, 1]. Returns the encoder's layer, which a sigmoid follows."""
    encoder, decoders = nn.Linear(x.shape[1], width), nn.Linear(width, (int(d.max()) + 1) * x.shape[1])
    optimiser = torch.optim.RMSprop([*encoder.parameters(), *decoders.parameters()], 3e-3, 0.9, weight_decay=3e-6)
    with _console.progress("autoencoder", epochs, unit="epoch") as bar:
        for _ in range(epochs):
            pairs = partners(y, d)
            for rows in torch.randperm(len(x)).split(16):
                code = encoder(x[rows] * (torch.rand(len(rows), x.shape[1]) >= 0.3)).sigmoid()
                errors = F.mse_loss(decoders(code).sigmoid(), x[pairs[rows]].flatten(1), reduction="none")
                optimiser.zero_grad()
                (errors.view(len(rows), -1, x.shape[1]).mean(2) * (pairs[rows] >= 0)).sum(1).mean().backward()
                optimiser.step()
            bar.update()
    return encoder


class Model(nn.Module):
    """Features; then a kernel row, MTAE's code or nothing; then linear maps. Unused rows and columns are 0."""

    def __init__(self, s: Settings, classes: int) -> None:
        super().__init__()
        self.task, self.method = networks.build(s, classes).requires_grad_(False), s.method
        hidden = s.anchors if s.method in _KERNEL else 500 if s.method == "mtae" else 0
        width = max(4 * classes, 128) if s.method in _KERNEL else hidden or self.task.width
        self.inner = nn.Buffer(torch.zeros(hidden, self.task.width))  # the anchors, or the encoder's weights
        self.inner_bias, self.bandwidth = nn.Buffer(torch.zeros(hidden)), nn.Buffer(torch.ones(()))
        self.projection = nn.Buffer(torch.zeros(hidden if s.method in _KERNEL else 0, width))
        self.weight, self.bias = nn.Buffer(torch.zeros(width, classes)), nn.Buffer(torch.zeros(classes))

    def transform(self, x: Tensor) -> Tensor:
        if self.method in _KERNEL:  # centred with the anchors' mean row, never with the new images' own
            return ((-torch.cdist(x, self.inner).square() / self.bandwidth).exp() - self.inner_bias) @ self.projection
        return F.linear(x, self.inner, self.inner_bias).sigmoid() if self.method == "mtae" else x

    def forward(self, x: Tensor, domain: Tensor | None = None) -> networks.Output:
        """x: (B, 3, H, W) images, or (B, width) features."""
        with torch.autocast(x.device.type, enabled=False):  # a projection can magnify rounding errors
            features = self.transform(x if x.ndim == 2 else self.task.eval().embed(x))
            return networks.Output(features @ self.weight + self.bias, features)


def build(s: Settings, classes: int, domains: int) -> Model:
    return Model(s, classes)


def _fill(buffer: Tensor, values: _Matrix | Tensor) -> None:
    buffer.zero_()[tuple(map(slice, values.shape))] = torch.as_tensor(values).to(buffer)


def _kernel(model: Model, x: _Matrix, y: _Labels, d: _Labels) -> Callable[..., _Matrix]:
    """Makes x the anchors. Returns the method's B as a function of its settings."""
    from scipy.spatial.distance import pdist, squareform

    distances = pdist(x, "sqeuclidean")
    if not distances.any():
        raise _console.Error("all images have the same features; train longer, or give pretrained --weights")
    bandwidth = float(np.median(distances[distances > 0]))
    raw = np.exp(-squareform(distances) / bandwidth)
    K = raw - raw.mean(0) - raw.mean(1, keepdims=True) + raw.mean()
    _fill(model.inner, x)
    _fill(model.inner_bias, raw.mean(0))
    model.bandwidth.fill_(bandwidth)

    @lru_cache(1)
    def project(**setting: float) -> _Matrix:
        if model.method == "undo-bias":  # a Nystrom map, in which dot products give the kernel
            values, B = _top(K, None, len(model.weight))
            return B / np.sqrt(values)
        if model.method == "sca":
            return sca(K, y, d, count=len(model.weight), **setting)
        return kda(K, y, **setting) if model.method == "kda" else dica(K, y, d, **setting)

    return project


def _features(run: runner.Run[Settings], model: Model) -> tuple[Tensor, _Labels, _Labels]:
    """Of a random subsample of the training images, in random order and without augmentation."""
    s, split = run.settings, run._data.train
    if s.weights == "none":  # all six methods share this run
        flags = {name: value for name, value in settings._shared(vars(s)).items() if value is not None}
        flags.update(method="deep-all", out=settings._cache(s) / "deep-all")
        turn = _download.turn(flags["out"] / f"{_store._safe(str(s.target))}-{s.seed}")
        with turn if _devices.rank() == 0 else nullcontext():  # jobs that start together wait for the first
            (folder,) = runner.train(**flags)
        model.task.load_state_dict(_store.open_run(folder)[3].get_submodule("task").state_dict())
    rows = np.random.default_rng([s.seed, 4]).permutation(len(split))[: s.samples]
    if len(np.unique(split.y[rows[: s.anchors]])) < 2:
        raise _console.Error("the images to fit have one class only; add a class, or raise --samples and --anchors")
    run._data = run._data.embedded(model.task.eval().embed, run.device)  # once, and not for every choice of settings
    x = torch.cat([model.task.embed(x) for x, _, _ in data._some(split, rows, run.device)])
    return x, split.y[rows], split.d[rows]


def _fit(run: runner.Run[Settings]) -> None:
    s, grid = run.settings, _GRIDS[run.settings.method]
    if s.method not in ("svm", "kda"):
        run.need_domains()
    if not len(run._data.validation):
        raise _console.Error(f"{s.method} chooses its settings on source validation data; raise --validation")
    model = run.setup(build(s, run.classes, run.domains))
    x, y, d = _features(run, model)
    if s.method in _KERNEL:
        project = _kernel(model, x[: s.anchors].cpu().double().numpy(), y[: s.anchors], d[: s.anchors])
    if s.method == "mtae":
        torch.manual_seed(s.seed)
        low, span = x.amin(0), (x.amax(0) - x.amin(0)).clamp(min=1e-3 * float(x.std()) + 1e-12)
        encoder = mtae(((x - low) / span).cpu(), torch.from_numpy(y), torch.from_numpy(d), s.autoencoder_epochs)
        encoder.requires_grad_(False).to(run.device)
        _fill(model.inner, encoder.weight / span)
        _fill(model.inner_bias, encoder.bias - model.inner @ low)
    choices = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    run.steps = run.evaluations = len(choices)
    for _ in run:
        choice, width = choices[run.done], len(model.weight)
        if s.method in _KERNEL:
            own = {k: v for k, v in choice.items() if k not in ("c", "dimension") and s.method != "undo-bias"}
            B = project(**own)[:, : int(choice.get("dimension", width) * run.classes)]
            _fill(model.projection, B - B.mean(0))  # the last part of the kernel's centring
            width = B.shape[1]
        features = model.transform(x)[:, :width].cpu().double().numpy()
        if s.method == "undo-bias":
            w, bias = undo_bias(features, y, d, choice["c"], choice["c"] / 2, choice["lam"])
        else:  # one scale for all features, so that a cost means the same for every method
            centre, scale = features.mean(0), np.sqrt(features.var(0).mean()) + 1e-12
            w, bias = svm((features - centre) / scale, y, choice["c"])
            w, bias = w / scale, bias - centre @ w / scale
        weight, biases = np.zeros((width, run.classes)), np.full(run.classes, -1e4)  # a class that no source has
        weight[:, np.unique(y)], biases[np.unique(y)] = w, bias
        _fill(model.weight, weight)
        _fill(model.bias, biases)
        run.log(**{f"setting_{name}": torch.tensor(value, device=run.device) for name, value in choice.items()})


def train(run: runner.Run[Settings]) -> None:
    with _devices.tf32(False):  # as with 16 bits, a projection would magnify its rounding
        _fit(run)


if __name__ == "__main__":
    runner.main(__name__)
