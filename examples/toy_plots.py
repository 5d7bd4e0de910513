"""The pictures of toy.py. The colours are Okabe and Ito's, which colour-blind readers can tell apart."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from torch import Tensor, nn

from nanodg.reports import plots

Points = tuple[Tensor, Tensor, Tensor]  # the coordinates, the classes and the domains
CLASS_COLOURS = ["#0072B2", "#E69F00"]
CLASS_MARKERS = ["o", "^"]
SOURCE_LINES = ["solid", "dashed"]
BOX = (-4.5, 4.5, -2.8, 5.8)  # left, right, bottom, top
POSITIONS = torch.linspace(-5, 5, 200)  # of the feature


def draw_points(axes: Axes, points: Points, is_target: bool = False, most: int = 800) -> None:
    """At most `most` of the points, evenly spaced. The target's have a black edge."""
    stride = max(len(points[0]) // most, 1)
    x, y, _ = (tensor[::stride].numpy() for tensor in points)
    for j in 0, 1:
        edges = "black" if is_target else "none"
        style: dict[str, Any] = dict(color=CLASS_COLOURS[j], marker=CLASS_MARKERS[j], edgecolors=edges, linewidths=0.4)
        axes.scatter(x[y == j, 0], x[y == j, 1], s=14 if is_target else 9, **style)


@torch.no_grad()
def draw_decision(axes: Axes, model: nn.Module, box: Sequence[float], domain: int = 0, shade: bool = True) -> None:
    """The boundary between the predicted classes, inside the box."""
    horizontal, vertical = np.meshgrid(np.linspace(box[0], box[1], 150), np.linspace(box[2], box[3], 150))
    x = torch.tensor(np.stack([horizontal.ravel(), vertical.ravel()], 1), dtype=torch.float32)
    logits = model(x, torch.full([len(x)], domain))
    margin = (logits[:, 1] - logits[:, 0]).view(150, 150).numpy()
    if shade:
        axes.contourf(horizontal, vertical, margin, [-np.inf, 0, np.inf], colors=CLASS_COLOURS, alpha=0.13, zorder=0)
    if margin.min() < 0 < margin.max():
        axes.contour(horizontal, vertical, margin, [0], colors="black", linewidths=1.3)


def density(features: Tensor) -> Tensor:
    """A smoothed histogram of the features, which are (N, 1), at POSITIONS."""
    return torch.distributions.Normal(features, 0.25).log_prob(POSITIONS).exp().mean(0)


def class_legend() -> list[Line2D]:
    return [Line2D([], [], color=CLASS_COLOURS[j], marker=CLASS_MARKERS[j], ls="", label=f"class {j}") for j in (0, 1)]


def source_legend() -> list[Line2D]:
    return [Line2D([], [], color="black", ls=line, label=f"source {m + 1}") for m, line in enumerate(SOURCE_LINES)]


@torch.no_grad()
def draw_projection(panels: Sequence[Axes], model: Any, sources: Points, target: Points) -> None:
    """Three panels: the points and the feature's direction, then each source's P(T(X)), then its P(T(X)|Y)."""
    plane, marginal, by_class = panels
    draw_points(plane, sources)
    draw_points(plane, target, is_target=True, most=200)
    tip = (2.8 * model.angle.cos().item(), 2.8 * model.angle.sin().item())
    plane.annotate("", tip, (0, 0), arrowprops=dict(arrowstyle="-|>", linewidth=2.2, color="black"))
    plane.text(tip[0] + 0.1, tip[1], "T(x)", va="center", fontweight="bold")
    plane.set(xlim=BOX[:2], ylim=BOX[2:], aspect="equal", xticks=[])
    plane.set_yticks([-1, 1, 4], ["source 1", "source 2", "target"])

    x, y, d = sources
    features = model.features(x)
    for m, line in enumerate(SOURCE_LINES):
        marginal.plot(POSITIONS, density(features[d == m]), color="black", linestyle=line, linewidth=1.8)
        for j, colour in enumerate(CLASS_COLOURS):
            by_class.plot(POSITIONS, density(features[(d == m) & (y == j)]), color=colour, ls=line, linewidth=1.8)
    marginal.set(xlim=BOX[:2], ylim=(0, 0.6), xticks=[], yticks=[])
    by_class.set(xlim=BOX[:2], ylim=(0, 0.65), xlabel="the feature T(x)", yticks=[])


def three_columns(figure: Any) -> Any:
    """The panels for `draw_projection`, as one list for each of three methods."""
    panels = figure.subplots(3, 3, sharey="row", height_ratios=[3.4, 1, 1])
    panels[1, 0].set_ylabel("all classes\nP(T(X))")
    panels[2, 0].set_ylabel("each class\nP(T(X) | Y)")
    figure.legend(handles=class_legend() + source_legend(), loc="outside lower center", ncols=4)
    return panels.T


def prior_shift(models: Mapping[str, nn.Module], sources: Points, target: Points, path: Path) -> None:
    with plots.figure(path, 9, 5.6) as figure:
        for panels, (title, model) in zip(three_columns(figure), models.items(), strict=True):
            draw_decision(panels[0], model, BOX)
            draw_projection(panels, model, sources, target)
            panels[0].set_title(title, fontsize=9.5)


def _draw_ring_row(panels: Sequence[Axes], models: Mapping[str, nn.Module], sources: Points, label: str) -> None:
    x, _, d = sources
    limit = x.abs().max().item()
    for axes, (title, model) in zip(panels, models.items(), strict=True):
        draw_points(axes, sources)
        if getattr(model, "told_the_domain", False):  # it has one boundary for each source
            for m in d.unique().tolist():
                across, up = x[d == m].mean(0).tolist()
                draw_decision(axes, model, (across - 1, across + 1, up - 1, up + 1), m, shade=False)
        else:
            draw_decision(axes, model, (-limit, limit, -limit, limit))
        axes.set(xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal", xticks=[], yticks=[], title=title)
    panels[0].set_ylabel(label, fontsize=10)


def ring(
    upper_row: Mapping[str, nn.Module],
    apart: Points,
    target: Points,
    lower_row: Mapping[str, nn.Module],
    overlapping: Points,
    path: Path,
) -> None:
    with plots.figure(path, 9, 5.7) as figure:
        upper, lower = figure.subplots(2, len(upper_row))
        _draw_ring_row(upper, upper_row, apart, "the domains lie apart")
        _draw_ring_row(lower, lower_row, overlapping, "the domains overlap")
        for axes in upper[:-1]:
            draw_points(axes, target, is_target=True, most=40)
        in_target = Line2D([], [], marker="o", ls="", color="white", markeredgecolor="black", label="target")
        figure.legend(handles=[*class_legend(), in_target], loc="outside lower center", ncols=3)
