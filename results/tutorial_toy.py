"""The tutorial's figures of the toy problem in examples/toy.py. tutorial.py calls `draw_all`."""

import io
import math
import sys
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import spatial, stats

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import toy  # noqa: E402
import toy_plots  # noqa: E402

from nanodg import ciddg  # noqa: E402
from nanodg.reports import plots  # noqa: E402

Curve = NDArray[np.float64]
T = np.linspace(-8, 8, 1601)  # values of the feature
ANGLES = range(-60, 61)
SOURCES = list(zip(toy.SOURCE_HEIGHTS, toy.SOURCE_PRIORS, strict=True))


def density(degrees: float, height: float, prior: float) -> Curve:
    """P(T(X)) in a domain whose share of class 1 is `prior`. The toy's noise is Gaussian, so this is exact."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    spread = math.hypot(toy.NOISE[0] * cos, toy.NOISE[1] * sin)
    of_class_0 = stats.norm.pdf(T, -cos + height * sin, spread)
    of_class_1 = stats.norm.pdf(T, cos + height * sin, spread)
    return (1 - prior) * of_class_0 + prior * of_class_1


def jensen_shannon(p: Curve, q: Curve) -> float:
    return float(spatial.distance.jensenshannon(p, q) ** 2)  # scipy gives its square root


def _error(degrees: float, height: float, prior: float) -> float:
    """Of the classifier that predicts class 1 where T(x) > 0."""
    wrong = (1 - prior) * density(degrees, height, 0)[T > 0].sum() + prior * density(degrees, height, 1)[T <= 0].sum()
    return float(wrong * (T[1] - T[0]))


def bound(path: Path) -> None:
    on_sources = [np.mean([_error(angle, *source) for source in SOURCES]) for angle in ANGLES]
    on_target = [_error(angle, toy.TARGET_HEIGHT, 0.5) for angle in ANGLES]
    told_apart = []
    for angle in ANGLES:
        pooled = np.mean([density(angle, *source) for source in SOURCES], 0)
        target = density(angle, toy.TARGET_HEIGHT, 0.5)
        told_apart.append(np.maximum(pooled, target).sum() * (T[1] - T[0]) / 2)
    with plots.figure(path, 9, 2.9) as figure:
        left, right = figure.subplots(1, 2)
        left.plot(ANGLES, 100 * np.array(on_sources), color=plots.colour(2), label="on the sources")
        left.plot(ANGLES, 100 * np.array(on_target), color=plots.colour(5), linestyle="dashed", label="on the target")
        left.set(title="The classifier's error", ylabel="%", ylim=(0, 60))
        left.legend(loc="upper center")
        right.plot(ANGLES, 100 * np.array(told_apart), color="black")
        right.set(title="How often the feature tells the target from the sources", ylabel="%", ylim=(45, 100))
        for axes in left, right:
            axes.set_xlabel("the feature's angle (degrees)")


def game(path: Path) -> None:
    """The best discriminator (Li et al.'s Eq. 3) for two features."""
    with plots.figure(path, 9, 3.4) as figure:
        for (above, below), angle in zip(figure.subplots(2, 2, sharex=True, sharey="row").T, (24, -28), strict=True):
            first, second = (density(angle, *source) for source in SOURCES)
            above.plot(T, first, color="black", label="source 1")
            above.plot(T, second, color="black", linestyle="dashed", label="source 2")
            above.set(title=f"At {angle:+}°, the JSD is {jensen_shannon(first, second):.2f}", yticks=[])
            below.plot(T, second / (first + second), color=plots.colour(5))
            below.axhline(0.5, color="grey", linewidth=0.6)
            below.set(xlim=(-2.5, 2.5), yticks=[0, 0.5, 1], xlabel="the feature T(x)")
        figure.axes[0].set_ylabel("P(T(X))")
        figure.axes[1].legend()
        figure.axes[2].set_ylabel("best guess that\nit is source 2")


def divergences(path: Path) -> None:
    """What each kind of discriminator measures, at each angle."""
    low, high = toy.SOURCE_HEIGHTS
    priors = {"all classes together": toy.SOURCE_PRIORS, "within one class": [1.0, 1.0]}
    priors["all classes, with β"] = [0.5, 0.5]
    with plots.figure(path, 6.5, 3) as figure:
        axes = figure.subplots()
        for k, (label, (first, second)) in enumerate(priors.items()):
            values = [jensen_shannon(density(angle, low, first), density(angle, high, second)) for angle in ANGLES]
            style = dict(color=plots.colour([5, 0, 2][k]), linestyle=["solid", "dashed", "dotted"][k], linewidth=2)
            axes.plot(ANGLES, values, label=label, **style)
            axes.plot(ANGLES[np.argmin(values)], min(values), "o", color=style["color"])
        axes.set(xlabel="the feature's angle (degrees)", ylabel="JSD between the two sources")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def beta(path: Path) -> None:
    counts = torch.tensor([[400 * (1 - prior), 400 * prior] for prior in toy.SOURCE_PRIORS]).round()
    betas = ciddg.beta(counts)
    panels = {"The number of points": counts, "times β": betas, "gives equal classes": counts * betas}
    with plots.figure(path, 9, 2.3) as figure:
        for axes, (title, values) in zip(figure.subplots(1, 3), panels.items(), strict=True):
            for j, colour in enumerate(toy_plots.CLASS_COLOURS):
                bars = axes.bar([0.4 * j, 1 + 0.4 * j], values[:, j].numpy(), 0.38, color=colour, label=f"class {j}")
                axes.bar_label(bars, fmt="%.3g")
            axes.set(title=title, yticks=[], ylim=(0, 4 if values is betas else 400))
            axes.set_xticks([0.2, 1.2], ["source 1", "source 2"])
        axes.legend(loc="upper center", ncols=2)


def animation(path: Path) -> None:
    """The three methods' features during training, from the same start."""
    torch.manual_seed(0)
    sources = toy.stripes(toy.SOURCE_HEIGHTS, toy.SOURCE_PRIORS, 400)
    target = toy.stripes([toy.TARGET_HEIGHT], [0.5], 200)
    angles = {method: toy.remove_domain(method, sources)[1] for method in toy.LAMBDAS}
    frames = []
    for step in [*range(0, 60, 5), *range(60, toy.STEPS, 40), toy.STEPS - 1]:
        png = io.BytesIO()
        with plots.figure(png, 7.5, 4.8) as figure:
            for panels, method in zip(toy_plots.three_columns(figure), angles, strict=True):
                toy_plots.draw_projection(panels, toy.Projection(angles[method][step]), sources, target)
                panels[0].set_title(f"{method}, step {step + 1}")
        frames.append(Image.open(png).convert("RGB"))
    palette = frames[0].quantize(32)
    frames = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
    durations = [1000, *[250] * (len(frames) - 2), 3000]  # in milliseconds
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations, loop=0)


def draw_all(folder: Path) -> None:
    toy.main(["--out", str(folder)])
    bound(folder / "bound.png")
    game(folder / "game.png")
    divergences(folder / "divergences.png")
    beta(folder / "beta.png")
    animation(folder / "training.gif")
