"""Li et al.'s kernel and linear baselines, on fixed features: a pretrained backbone's, or else those of deep-all.

    python shallow.py --dataset rotated-mnist --target 90 --method sca

Each step of the run fits one choice of a method's settings, and source validation data chooses among them.
The default run departs from the paper in its features: on images they are DINOv2's, not AlexNet's. Every run fits
a sample of at most 10,000 images, of which 2,000 (the anchors) make the kernel matrix.

There are N images of L classes and C domains. K is their centred RBF kernel matrix, and K B are the new features.
"""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from nanodg import Error, ciddg, console, files, networks, runner, settings
from nanodg.runs import opening
from nanodg.training import devices, distributed, features, loading, sampling

METHODS = ("svm", "kda", "undo-bias", "dica", "sca", "mtae")
KERNEL_METHODS = ("kda", "undo-bias", "dica", "sca")
Matrix = NDArray[Any]
Labels = NDArray[np.int64]


def _one_hot(labels: Labels) -> Matrix:
    """(N, number of different labels)"""
    return (labels[:, None] == np.unique(labels)).astype(float)


def class_scatter(K: Matrix, y: Labels) -> tuple[Matrix, Matrix]:
    """P, the scatter between the classes, and W, the scatter within them. Each is (N, N), and P + W = K^2."""
    member = _one_hot(y)
    means = K @ member / np.sqrt(member.sum(0))  # sqrt(N_j) mu_j; the overall mean is 0, since K is centred
    P = means @ means.T
    return P, K @ K - P


def domain_scatter(K: Matrix, d: Labels) -> Matrix:
    """KQK, (N, N): tr(B' KQK B) is the variance of the domains' means of KB."""
    member = _one_hot(d)
    means = K @ (member / member.sum(0))
    means -= means.mean(1, keepdims=True)
    return means @ means.T / means.shape[1]


def _top_eigenvectors(left: Matrix, right: Matrix | None, count: int) -> tuple[Matrix, Matrix]:
    """The `count` largest gamma that solve left b = gamma right b, and their b. Those at zero are left out."""
    from scipy import linalg

    first = max(len(left) - count, 0)
    values, vectors = linalg.eigh(left, right, subset_by_index=(first, len(left) - 1))  # in rising order
    kept = np.flatnonzero(values > 1e-10 * values[-1])[::-1]
    return values[kept], vectors[:, kept]


# svm: Fan et al. 2008. One linear classifier for each class against the rest.
# It ignores the domains. kda, dica, sca and mtae use it on their own features.


def svm(x: Matrix, y: Labels, c: float) -> tuple[Matrix, Matrix]:
    """LIBLINEAR's objective, for each class: |w|^2 / 2 + c sum_i max(0, 1 - t_i w'x_i)^2.

    t_i is 1 in the class and -1 outside. Returns w, which is (features, classes present), and the biases.
    """
    return _liblinear(_with_ones(x), y, np.full(len(x), c), "squared_hinge", x.shape[1])


def _with_ones(x: Matrix) -> Matrix:
    """A constant feature gives the bias."""
    return np.hstack([x, np.ones((len(x), 1))])


def _liblinear(x: Any, y: Labels, costs: Matrix, loss: str, features: int) -> tuple[Matrix, Matrix]:
    """The weights of the first `features` columns of x, and those of the next, which is constant."""
    from sklearn.svm import LinearSVC

    classifier = LinearSVC(loss=loss, dual=loss == "hinge", fit_intercept=False, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # a cost that does not converge loses on validation data
        w = classifier.fit(x, y, costs).coef_.T
    if len(classifier.classes_) == 2:  # for two classes, scikit-learn gives one column
        w = np.hstack([-w, w])
    return w[:features], w[features]


# kda: Mika et al. 1999. Fisher's discriminant in the kernel's space.
# It keeps the L - 1 directions in which the classes lie far apart, compared with their spread.


def kda(K: Matrix, y: Labels, epsilon: float) -> Matrix:
    """Solves P b = gamma (W + epsilon I) b. Returns B."""
    P, W = class_scatter(K, y)
    count = max(len(np.unique(y)) - 1, 1)
    _, B = _top_eigenvectors(P, W + epsilon * np.eye(len(K)), count)
    return B


# undo-bias: Khosla et al. 2012. Each domain's classifier is a shared w plus that domain's bias, Delta_m.
# Both must fit the data, and w alone is used on the target.


def undo_bias(x: Matrix, y: Labels, d: Labels, c1: float, c2: float, lam: float) -> tuple[Matrix, Matrix]:
    """Minimises |w|^2 / 2 + lam / 2 sum_m |Delta_m|^2 + c1 sum_i hinge(w'x_i) + c2 sum_i hinge((w + Delta_m)'x_i).

    That is one SVM in (w, sqrt(lam) Delta_1, ...), on two copies of each image. Returns w and its biases.
    """
    from scipy import sparse

    shared = sparse.csr_matrix(_with_ones(x))
    by_domain = [shared.multiply(in_domain[:, None] / lam**0.5) for in_domain in _one_hot(d).T]
    zeros = [None] * len(by_domain)
    copies = sparse.bmat([[shared, *zeros], [shared, *by_domain]], "csr")
    copies.eliminate_zeros()
    costs = np.repeat([float(c1), float(c2)], len(x))
    return _liblinear(copies, np.tile(y, 2), costs, "hinge", x.shape[1])


# dica: Muandet et al. 2013. It keeps the directions that predict the class.
# Among them it prefers those in which the domains' means agree.


def dica(K: Matrix, y: Labels, d: Labels, lam: float, epsilon: float = 1e-4) -> Matrix:
    """Solves Y (Y + N epsilon I)^-1 K^2 b = gamma (KQK + K + lam I) b, where Y is the centred kernel of the labels.

    Y = ZZ' has rank L - 1, so writing b = right^-1 Z a turns this into an L by L problem in a. Returns B.
    """
    from scipy import linalg

    N = len(K)
    Z = _one_hot(y) - _one_hot(y).mean(0)
    L = Z.shape[1]
    right = domain_scatter(K, d) + K + lam * np.eye(N)
    basis = linalg.solve(right, Z, assume_a="pos")
    small_problem = linalg.solve(Z.T @ Z + N * epsilon * np.eye(L), (K @ Z).T @ (K @ basis))
    values, a = linalg.eig(small_problem)
    values = values.real
    largest = np.argsort(-values)[: L - 1]
    kept = largest[values[largest] > 1e-10 * values.max()]
    B = basis @ a[:, kept].real
    return B / np.linalg.norm(B, axis=0) / np.sqrt(values[kept])


# sca: Ghifary et al. 2017. It keeps the directions with much scatter overall and between the classes,
# and little scatter within the classes and between the domains.


def sca(K: Matrix, y: Labels, d: Labels, beta: float, delta: float, count: int) -> Matrix:
    """Solves ((1 - beta) K^2 / N + beta P) b = gamma (delta KQK + K + W + epsilon I) b. Returns B."""
    P, W = class_scatter(K, y)
    left = (1 - beta) * (P + W) / len(K) + beta * P
    right = delta * domain_scatter(K, d) + K + W + 1e-5 * np.eye(len(K))
    values, B = _top_eigenvectors(left, right, count)
    return B / np.sqrt(values)


# mtae: Ghifary et al. 2015. A denoising autoencoder with a decoder for each domain.
# From an image it must rebuild one of the same class in every domain, so its code keeps what they share.

MTAE_WIDTH = 500


def partners(y: Tensor, d: Tensor) -> Tensor:
    """(N, C): for each image, a random image of its class in each domain, or -1 if there is none.

    In its own domain, an image is its own partner.
    """
    result = torch.full((len(y), int(d.max()) + 1), -1)
    for j, m in torch.stack([y, d], 1).unique(dim=0).tolist():
        in_class = y == j
        candidates = (in_class & (d == m)).nonzero()[:, 0]
        draws = torch.randint(len(candidates), (int(in_class.sum()),))
        result[in_class, m] = candidates[draws]
    everyone = torch.arange(len(y))
    result[everyone, d] = everyone
    return result


def mtae(x: Tensor, y: Tensor, d: Tensor, epochs: int, width: int = MTAE_WIDTH) -> nn.Linear:
    """x: (N, features) in [0, 1]. Returns the encoder's layer. The code is the sigmoid of its output."""
    domains = int(d.max()) + 1
    encoder = nn.Linear(x.shape[1], width)
    decoders = nn.Linear(width, domains * x.shape[1])  # all of them, side by side
    parameters = [*encoder.parameters(), *decoders.parameters()]
    optimiser = torch.optim.RMSprop(parameters, lr=3e-3, alpha=0.9, weight_decay=3e-6)
    with console.progress("autoencoder", epochs, unit="epoch") as bar:
        for _ in range(epochs):
            pairs = partners(y, d)
            for rows in torch.randperm(len(x)).split(16):
                kept = torch.rand(len(rows), x.shape[1]) >= 0.3  # the noise sets 30% of the inputs to 0
                code = encoder(x[rows] * kept).sigmoid()
                rebuilt = decoders(code).sigmoid().view(len(rows), domains, -1)
                errors = F.mse_loss(rebuilt, x[pairs[rows]], reduction="none").mean(2)
                has_partner = pairs[rows] >= 0
                loss = (errors * has_partner).sum(1).mean()
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            bar.update()
    return encoder


# The model that holds a fitted method, and the search over its settings


class Model(nn.Module):
    """A backbone; then a projected kernel row, MTAE's code or nothing; then a linear classifier.

    The buffers have room for the largest solution, and unused rows and columns are 0.
    """

    def __init__(self, s: Settings, classes: int) -> None:
        super().__init__()
        self.method = s.method
        self.task = networks.without_new_layers(s, classes).requires_grad_(False)
        inner_rows = 0
        projection_rows = 0
        width = self.task.width
        if s.method in KERNEL_METHODS:
            inner_rows = s.anchors
            projection_rows = s.anchors
            width = max(4 * classes, 128)
        if s.method == "mtae":
            inner_rows = MTAE_WIDTH
            width = MTAE_WIDTH
        self.inner = nn.Buffer(torch.zeros(inner_rows, self.task.width))  # the anchors, or the encoder's weights
        self.inner_bias = nn.Buffer(torch.zeros(inner_rows))  # the anchors' mean kernel row, or the encoder's bias
        self.bandwidth = nn.Buffer(torch.ones(()))
        self.projection = nn.Buffer(torch.zeros(projection_rows, width))  # B
        self.weight = nn.Buffer(torch.zeros(width, classes))
        self.bias = nn.Buffer(torch.zeros(classes))

    def transform(self, x: Tensor) -> Tensor:
        """From the backbone's features to the method's."""
        if self.method in KERNEL_METHODS:
            kernel_rows = (-torch.cdist(x, self.inner).square() / self.bandwidth).exp()
            # Centred with the anchors' mean row. The new images' own mean would leak the target's statistics.
            return (kernel_rows - self.inner_bias) @ self.projection
        if self.method == "mtae":
            return F.linear(x, self.inner, self.inner_bias).sigmoid()
        return x

    def forward(self, x: Tensor, domain: Tensor | None = None) -> networks.Output:
        """x: (B, 3, H, W) images, or (B, width, 1, 1) if the backbone's features have been extracted already."""
        with torch.autocast(x.device.type, enabled=False):  # a projection can magnify rounding errors
            if x.shape[1:] != (self.task.width, 1, 1):
                x = self.task.eval().embed(x)
            features = self.transform(x.flatten(1))
            return networks.Output(features @ self.weight + self.bias, features)


def build(s: Settings, classes: int, domains: int) -> Model:
    return Model(s, classes)


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    if s.method not in ("svm", "kda"):
        run.need_domains()
    if len(run.splits.validation) == 0:
        raise Error(f"{s.method} chooses its settings on source validation data; raise --validation")
    model = run.setup(build(s, run.classes, run.domains))
    if s.weights == "none":
        _load_deep_all(s, model)
    with devices.tf32(False):  # a projection would magnify its rounding
        x, y, d = _extract_features(run, model)
        if s.method in KERNEL_METHODS:
            kernel = Kernel(model, x[: s.anchors].cpu().double().numpy(), y[: s.anchors], d[: s.anchors])
        if s.method == "mtae":
            _fit_encoder(s, model, x, y, d)
        grid = GRIDS[s.method]
        choices = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        for choice in run.trials(choices):
            width = kernel.fit_projection(choice) if s.method in KERNEL_METHODS else len(model.weight)
            transformed = model.transform(x)[:, :width].cpu().double().numpy()
            _fit_classifier(model, transformed, y, d, choice)
            run.log(**{f"setting_{name}": value for name, value in choice.items()})


def _load_deep_all(s: Settings, model: Model) -> None:
    """Without pretrained weights, the features come from a deep-all run. All six methods share it, in the cache."""
    flags = {name: value for name, value in settings.only_shared(vars(s)).items() if value is not None}
    flags.update(method="deep-all", out=settings.cache_folder(s) / "deep-all")
    lock = files.lock(flags["out"] / f"{files.safe_name(str(s.target))}-{s.seed}")
    with lock if distributed.rank() == 0 else nullcontext():  # jobs that start together wait for the first
        plain, layers = settings.resolve(ciddg, flags)
        folder = runner.launch(ciddg, plain, layers, loading.dataset(plain))[0]
    deep_all = opening.load(distributed.broadcast(folder), None, s.backbone).model  # it waits for the first process
    model.task.load_state_dict(deep_all.get_submodule("task").state_dict())


def _extract_features(run: runner.Run[Settings], model: Model) -> tuple[Tensor, Labels, Labels]:
    """The features, classes and domains of a random sample of the training images, without augmentation."""
    s = run.settings
    train = run.splits.train
    rows = np.random.default_rng([s.seed, 4]).permutation(sampling.pool_of(train, s).epoch(0))[: s.samples]
    if len(np.unique(train.y[rows[: s.anchors]])) < 2:
        raise Error("the images to fit have one class only; add a class, or raise --samples and --anchors")
    embed = model.task.eval().embed
    # These two splits are scored for every choice of settings, so they pass through the backbone only once.
    run.splits.validation = features.in_memory(embed, run.splits.validation, run.device)
    if run.splits.target:
        run.splits.target = features.in_memory(embed, run.splits.target, run.device)
    x = np.concatenate(list(features.extract(embed, train, rows, run.device)))
    return torch.from_numpy(x).flatten(1).to(run.device), train.y[rows], train.d[rows]


class Kernel:
    """The centred kernel matrix of the anchors x. It stores the anchors in the model, and fits the model's B."""

    def __init__(self, model: Model, x: Matrix, y: Labels, d: Labels) -> None:
        from scipy.spatial.distance import pdist, squareform

        distances = pdist(x, "sqeuclidean")
        if not distances.any():
            raise Error("all images have the same features; train longer, or give pretrained --weights")
        bandwidth = float(np.median(distances[distances > 0]))
        raw = np.exp(-squareform(distances) / bandwidth)
        self.K = raw - raw.mean(0) - raw.mean(1, keepdims=True) + raw.mean()
        self.model = model
        self.y = y
        self.d = d
        self._problem: dict[str, float] | None = None  # the last one solved
        _fill(model.inner, x)
        _fill(model.inner_bias, raw.mean(0))
        model.bandwidth.fill_(bandwidth)

    def fit_projection(self, choice: dict[str, float]) -> int:
        """Stores B for one choice of settings. Returns its number of columns."""
        problem = {name: value for name, value in choice.items() if name not in ("c", "dimension")}
        if problem != self._problem:  # the next choice often differs only in the SVM's cost
            self._problem = problem
            self._solution = self._solve(problem)
        B = self._solution
        if "dimension" in choice:
            B = B[:, : int(choice["dimension"] * len(self.model.bias))]
        _fill(self.model.projection, B - B.mean(0))  # subtracting the mean completes the centring of a kernel row
        return B.shape[1]

    def _solve(self, choice: dict[str, float]) -> Matrix:
        most_columns = len(self.model.weight)
        if self.model.method == "kda":
            return kda(self.K, self.y, choice["epsilon"])
        if self.model.method == "dica":
            return dica(self.K, self.y, self.d, choice["lam"])
        if self.model.method == "sca":
            return sca(self.K, self.y, self.d, choice["beta"], choice["delta"], most_columns)
        values, B = _top_eigenvectors(self.K, None, most_columns)  # undo-bias: a Nystrom map of the kernel
        return B / np.sqrt(values)


def _fit_encoder(s: Settings, model: Model, x: Tensor, y: Labels, d: Labels) -> None:
    torch.manual_seed(s.seed)
    low = x.amin(0)
    span = (x.amax(0) - low).clamp(min=1e-3 * float(x.std()) + 1e-12)
    scaled = (x - low) / span
    encoder = mtae(scaled.cpu(), torch.from_numpy(y), torch.from_numpy(d), s.autoencoder_epochs)
    encoder.requires_grad_(False).to(x.device)
    # The scaling to [0, 1] folds into the encoder's weights.
    _fill(model.inner, encoder.weight / span)
    _fill(model.inner_bias, encoder.bias - model.inner @ low)


def _fit_classifier(model: Model, features: Matrix, y: Labels, d: Labels, choice: dict[str, float]) -> None:
    if model.method == "undo-bias":
        w, bias = undo_bias(features, y, d, choice["c"], choice["c"] / 2, choice["lam"])
    else:
        centre = features.mean(0)
        scale = np.sqrt(features.var(0).mean()) + 1e-12  # one for all features, so a cost means the same everywhere
        w, bias = svm((features - centre) / scale, y, choice["c"])
        bias = bias - centre @ w / scale
        w = w / scale
    classes = len(model.bias)
    all_weights = np.zeros((len(w), classes))
    all_biases = np.full(classes, -1e4)  # a class without an image is never predicted
    all_weights[:, np.unique(y)] = w
    all_biases[np.unique(y)] = bias
    _fill(model.weight, all_weights)
    _fill(model.bias, all_biases)


def _fill(buffer: Tensor, values: Matrix | Tensor) -> None:
    """Puts the values in the buffer's top left corner, and zeros elsewhere."""
    corner = tuple(slice(0, length) for length in values.shape)
    buffer.zero_()
    buffer[corner] = torch.as_tensor(values).to(buffer)


# Settings

SVM_COSTS = tuple(10 ** (k / 2) for k in range(-8, 1))  # on standardised features, a higher cost overfits
GRIDS: dict[str, dict[str, tuple[float, ...]]] = {  # c is the SVM's cost
    "svm": {"c": SVM_COSTS},
    "kda": {"epsilon": (1e-3, 1e-2, 0.1, 1), "c": (0.01, 0.1, 1)},
    "undo-bias": {"lam": (0.3, 1, 3), "c": (1, 10, 100, 1000)},
    "dica": {"lam": (1e-4, 1e-3, 1e-2, 0.1, 1), "c": (0.01, 1)},
    "sca": {"beta": (0.1, 0.9), "delta": (1e-3, 1, 1e3), "dimension": (1, 4), "c": (0.1,)},  # dimension: times L
    "mtae": {"c": SVM_COSTS},
}


@dataclass(frozen=True)
class Settings(settings.Shared):
    samples: int = settings.option(10_000, "fit to a random subsample of this many images at most", low=2, high=10**5)
    anchors: int = settings.option(2000, "of those, this many at most make the kernel matrix", low=2, high=10**4)
    autoencoder_epochs: int = settings.option(100, "mtae: passes over the features", low=1)


def preset(s: settings.Shared) -> dict[str, Any]:
    """deep-all's recipe, for the features."""
    recipe = settings.only_shared(ciddg.preset(s))
    if s.preset == "frozen":  # about as many passes as the deep methods make
        recipe["autoencoder_epochs"] = 10
    if recipe.get("validation") == 0:  # Li et al. train on everything there, but these methods have settings to choose
        recipe["validation"] = 0.2
    return recipe


def unread(s: Settings) -> list[str]:
    """The settings that a sweep need not vary."""
    names = [] if s.method == "mtae" else ["autoencoder_epochs"]
    if s.method in ("svm", "mtae"):
        names.append("anchors")
    if s.weights != "none":  # then no deep-all is trained
        names += ["steps", "epochs", "min_epochs", "batch_size", "fixed_batches", "augment", "freeze", "average"]
        names += ["optimiser", "lr", "head_lr", "beta1", "beta2", "warmup", "schedule", "l2", "label_smoothing", "clip"]
    return names


if __name__ == "__main__":
    runner.main(__name__)
