"""Both ideas on points in the plane. It needs no download, and saves two pictures in runs/toy.

    python examples/toy.py

1. Remove the domain, class by class (Li et al.). The sources have different class frequencies.
2. Condition on the domain (Monteiro et al.). The rule that separates the classes turns with the domain.

ERM, empirical risk minimisation, is ordinary training on the pooled sources. We designed both problems to show
these effects. The tutorial in docs/ explains the outcomes.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import toy_plots
from torch import Tensor, nn

from nanodg import ciddg, conditional, console, files, film

STEPS = 400  # each on all of the points


class Points(NamedTuple):
    x: Tensor  # (N, 2)
    y: Tensor  # (N,), the classes, 0 or 1
    d: Tensor  # (N,), the domains


def accuracy(model: nn.Module, points: Points) -> float:
    predicted = model(points.x, points.d).argmax(1)
    return 100 * (predicted == points.y).float().mean().item()


# 1. Remove the domain. A point's first coordinate carries its class, and the second carries its domain.

SOURCE_HEIGHTS = [-1.0, 1.0]
SOURCE_PRIORS = [0.15, 0.85]  # each source's share of class 1
TARGET_HEIGHT = 4.0
NOISE = (0.8, 0.5)  # the standard deviation of each coordinate
LAMBDAS = {"ERM": 0.0, "marginal adversary": 2.0, "CIDDG": 1.0}  # CIDDG's loss has three times as many terms


def stripes(heights: Sequence[float], priors: Sequence[float], n: int) -> Points:
    """n points of each domain. Class 0 lies around x = -1, and class 1 around x = 1."""
    d = torch.arange(len(heights)).repeat_interleave(n)
    y = torch.cat([torch.arange(n) < prior * n for prior in priors]).long()
    horizontal = 2 * y - 1 + NOISE[0] * torch.randn(len(y))
    vertical = torch.tensor(heights)[d] + NOISE[1] * torch.randn(len(y))
    return Points(torch.stack([horizontal, vertical], 1), y, d)


class Projection(nn.Module):
    """The feature T(x) is one number: the position of x along a learnt direction. At 0 degrees, that is horizontal."""

    def __init__(self, degrees: float = 45.0) -> None:
        super().__init__()
        self.angle = nn.Parameter(torch.tensor(math.radians(degrees)))
        self.classifier = nn.Linear(1, 2)

    def features(self, x: Tensor) -> Tensor:
        return x[:, :1] * self.angle.cos() + x[:, 1:] * self.angle.sin()

    def forward(self, x: Tensor, d: Tensor | None = None) -> Tensor:
        return self.classifier(self.features(x))


def remove_domain(method: str, sources: Points) -> tuple[Projection, list[float]]:
    """Trains with Li et al.'s Eq. 17. Returns the model, and its angle in degrees before each step."""
    x, y, d = sources
    counts = (F.one_hot(d).T @ F.one_hot(y)).float()  # (domains, classes)
    betas = ciddg.beta(counts) if method == "CIDDG" else torch.ones_like(counts)

    model = Projection()
    marginal = nn.Linear(1, 2)  # predicts the domain from the feature
    per_class = ciddg.Heads(2, (1, 2))  # the same, once for each class
    linear_layers = [*model.classifier.parameters(), *marginal.parameters(), *per_class.parameters()]
    optimiser = torch.optim.SGD([{"params": [model.angle], "lr": 0.02}, {"params": linear_layers, "lr": 0.1}])

    angles = []
    for _ in range(STEPS):
        angles.append(model.angle.rad2deg().item())
        features = model.features(x)
        l_cla = F.cross_entropy(model.classifier(features), y)
        features = ciddg.reverse(features)  # so the angle learns to increase the two domain losses
        l_norm, _ = ciddg.marginal_loss(marginal(features), y, d, counts, betas)
        l_con = torch.zeros(())
        if method == "CIDDG":
            l_con, _ = ciddg.conditional_loss(per_class(features, y), y, d, counts)
        loss = ciddg.total_loss(l_cla, l_con, l_norm, LAMBDAS[method])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return model, angles


# 2. Condition on the domain. Each domain is a cluster on a ring, and class 1 is the outer half of the cluster.

SOURCE_ANGLES = [0, 45, 90, 135, 180, 225, 270, 315]
TARGET_ANGLE = 200
RADIUS = 3.0
Z_WIDTH = 16


def ring(angles: Sequence[float], radius: float, n: int) -> Points:
    """n points of each domain. With a radius of 0 the clusters overlap, and each keeps its own rule."""
    d = torch.arange(len(angles)).repeat_interleave(n)
    radians = torch.tensor(angles).deg2rad()[d]
    outwards = torch.stack([radians.cos(), radians.sin()], 1)
    offset = 0.5 * torch.randn(len(d), 2)
    y = ((offset * outwards).sum(1) > 0).long()
    return Points(radius * outwards + offset, y, d)


class Plain(nn.Module):
    """A classifier for ERM, which ignores the domain."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor, d: Tensor | None = None) -> Tensor:
        return self.layers(x)


class Conditional(nn.Module):
    """M_task is FiLM on the two coordinates, and then a linear classifier. So for one z, its boundary is straight."""

    def __init__(self, told_the_domain: bool) -> None:
        super().__init__()
        self.told_the_domain = told_the_domain
        self.z_of_point = nn.Sequential(nn.Linear(2, Z_WIDTH), nn.Tanh())  # M_domain, up to its last layer
        self.domain_classifier = nn.Linear(Z_WIDTH, len(SOURCE_ANGLES))
        self.z_of_domain = nn.Embedding(len(SOURCE_ANGLES), Z_WIDTH)
        self.film = film.FiLM(Z_WIDTH, (2,))
        self.classifier = nn.Linear(2, 2)

    def z(self, x: Tensor, d: Tensor) -> Tensor:
        return self.z_of_domain(d) if self.told_the_domain else self.z_of_point(x)

    def forward(self, x: Tensor, d: Tensor) -> Tensor:
        return self.classifier(self.film(x, self.z(x, d)))


RING_MODELS: dict[str, Callable[[], nn.Module]] = {
    "linear ERM": lambda: Plain(nn.Linear(2, 2)),
    "ERM with a hidden layer": lambda: Plain(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)),
    "FiLM, z from the point": lambda: Conditional(told_the_domain=False),
    "FiLM, z from the true domain": lambda: Conditional(told_the_domain=True),
}


def is_told_the_domain(model: nn.Module) -> bool:
    return isinstance(model, Conditional) and model.told_the_domain


def fit(model: nn.Module, sources: Points) -> nn.Module:
    """Trains on the task loss. A model that infers z also learns to predict the domain, by Monteiro et al.'s Eq. 8."""
    x, y, d = sources
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(STEPS):
        loss = F.cross_entropy(model(x, d), y)
        if isinstance(model, Conditional) and not model.told_the_domain:
            z = model.z(x, d)
            domain_loss = F.cross_entropy(model.domain_classifier(z), d)
            omega = film.penalty([(x, model.film(x, z))])
            loss = conditional.total_loss(loss, domain_loss, omega, lam=0.5, gamma=0.0)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return model


# The two experiments


def prior_shift_experiment(folder: Path) -> None:
    sources = stripes(SOURCE_HEIGHTS, SOURCE_PRIORS, 400)
    new_points = stripes(SOURCE_HEIGHTS, SOURCE_PRIORS, 2000)
    target = stripes([TARGET_HEIGHT], [0.5], 4000)
    print("1. The sources have different class frequencies. Accuracy, and the feature's angle, which should be 0:")
    print(f"{'':30}{'sources':>10}{'target':>10}{'angle':>10}")
    models = {}
    for method in LAMBDAS:
        model, angles = remove_domain(method, sources)
        print(f"{method:30}{accuracy(model, new_points):9.0f}%{accuracy(model, target):9.0f}%{round(angles[-1]):+10}")
        models[f"{method}: {accuracy(model, target):.0f}% on the target"] = model
    toy_plots.prior_shift(models, sources, target, folder / "toy-prior-shift.png")


def ring_experiment(folder: Path) -> None:
    apart = ring(SOURCE_ANGLES, RADIUS, 100)
    overlapping = ring(SOURCE_ANGLES, 0.0, 100)
    target = ring([TARGET_ANGLE], RADIUS, 4000)
    print("\n2. The rule turns with the domain. Accuracy if the domains lie apart, and if they overlap:")
    print(f"{'':30}{'sources':>10}{'target':>10}{'overlap':>10}")
    upper_row = {}
    lower_row = {}
    for name, make_model in RING_MODELS.items():
        model = fit(make_model(), apart)
        on_sources = accuracy(model, ring(SOURCE_ANGLES, RADIUS, 500))
        on_target = "none" if is_told_the_domain(model) else f"{accuracy(model, target):.0f}%"  # it has no new z
        upper_row[f"{name}\nsources {on_sources:.0f}%, target {on_target}"] = model

        model = fit(make_model(), overlapping)
        with_overlap = accuracy(model, ring(SOURCE_ANGLES, 0.0, 500))
        lower_row[f"{name}\nsources {with_overlap:.0f}%"] = model
        print(f"{name:30}{on_sources:9.0f}%{on_target:>10}{with_overlap:9.0f}%")
    toy_plots.ring(upper_row, apart, target, lower_row, overlapping, folder / "toy-ring.png")


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="runs/toy", help="the folder for the pictures")
    args = parser.parse_args(argv)
    folder = files.folder("--out", args.out)
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    prior_shift_experiment(folder)
    ring_experiment(folder)
    print(f"\npictures: {folder / 'toy-prior-shift.png'} and {folder / 'toy-ring.png'}")


if __name__ == "__main__":
    with console.command():
        main()
