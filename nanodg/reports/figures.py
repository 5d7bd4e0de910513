"""The figures of analyze.py. With too many classes to show, a figure keeps the commonest or the most affected."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nanodg.reports import plots

Array = NDArray[Any]


def commonest(y: Array) -> list[int]:
    """The ten commonest classes, in their usual order."""
    by_count = np.argsort(-np.bincount(y), kind="stable")
    return sorted(by_count[:10].tolist())


def _image(axes: Any, x: Tensor) -> None:
    axes.imshow(x.permute(1, 2, 0).clamp(0, 1).cpu().numpy())
    axes.set(xticks=[], yticks=[], frame_on=False)


def _matrix(axes: Any, percent: Array, rows: Sequence[str], columns: Sequence[str]) -> Any:
    """A heat map. Up to 40 rows it has names, and up to 12 it has numbers."""
    image = axes.imshow(percent, cmap="cividis", vmin=0, vmax=100, aspect="auto", interpolation="nearest")
    if max(percent.shape) <= 40:
        axes.set_yticks(range(len(rows)), [plots.short(name) for name in rows])
        names = [plots.short(name) for name in columns]
        axes.set_xticks(range(len(columns)), names, rotation=40, ha="right", rotation_mode="anchor")
    if max(percent.shape) <= 12:
        for (row, column), value in np.ndenumerate(percent):
            if np.isfinite(value):
                colour = "black" if value > 55 else "white"
                axes.text(column, row, f"{value:.0f}", ha="center", va="center", color=colour)
    return image


def _scatter(axes: Any, points: Array, labels: Array, names: Mapping[int, str], rest: str) -> None:
    """Each label that has a name gets a colour, and the rest are grey."""
    others = points[~np.isin(labels, list(names))]
    if len(others):
        axes.scatter(*others.T, s=12, linewidths=0.8, label=plots.short(rest), color="grey", marker="x")
    for k, (label, name) in enumerate(names.items()):
        style = dict(s=14, linewidths=0, color=plots.colour(k), marker=plots.marker(k))
        axes.scatter(*points[labels == label].T, label=plots.short(name), **style)


class Figures(NamedTuple):
    folder: Path
    classes: list[str]
    domains: list[str]
    target: str | None

    @contextmanager
    def _figure(self, name: str, width: float, height: float, title: str) -> Iterator[Any]:
        with plots.figure(self.folder / f"{name}.png", width, height, title) as figure:
            yield figure
        print(self.folder / f"{name}.png")

    def probes(self, probes: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
        with self._figure("probes", 8, 1.8 + 0.3 * len(probes), "What a linear classifier can read") as figure:
            for axes, question in zip(figure.subplots(1, 2, sharey=True), ("domain", "class"), strict=True):
                means, _, chances, lows, highs = np.array([row[question] for row in probes.values()]).T
                sides = np.abs([means - lows, highs - means])
                axes.barh(list(probes), means, xerr=sides, color=plots.colour(4), capsize=3)
                line = axes.axvline(chances[0], color="black", linestyle="--", label="chance")
                axes.set(title=f"the {question}", xlim=(0, 102), xlabel="five-fold accuracy (%), with its 95% interval")
            axes.invert_yaxis()
            figure.legend(handles=[line], loc="outside upper right")

    def confusion(self, y: Array, predicted: Array) -> None:
        counts = np.zeros((len(self.classes), len(self.classes)), int)
        np.add.at(counts, (y, predicted), 1)
        totals = counts.sum(1, keepdims=True)
        percent = 100 * counts / np.where(totals > 0, totals, np.nan)
        errors = [(true, wrong) for true, wrong in np.argwhere(counts) if true != wrong]
        worst = sorted(errors, key=lambda pair: -counts[pair])[:12]
        names = [" → ".join(plots.short(self.classes[j], 14) for j in pair) for pair in worst]
        with self._figure("confusion", 11, 5.5, f"Confusion on {len(y):,} images of {self.target}") as figure:
            left, right = figure.subplots(1, 2, width_ratios=(3, 1.4))
            figure.colorbar(_matrix(left, percent, self.classes, self.classes), label="% of the true class")
            left.set(xlabel="predicted class", ylabel="true class")
            right.barh(range(len(worst)), [counts[pair] for pair in worst], tick_label=names, color=plots.colour(0))
            right.set(title="The commonest errors", xlabel="images", ylabel="true → predicted")
            right.invert_yaxis()

    def grad_cam(self, x: Tensor, maps: Mapping[str, Tensor], captions: Sequence[tuple[str, int]]) -> None:
        """captions: each image's domain and predicted class."""
        title = "Grad-CAM: yellow is the evidence for each network's answer"
        with self._figure("grad-cam", max(6, 1.5 + 1.25 * len(x)), 2.1 + 1.25 * len(maps), title) as figure:
            panels = figure.subplots(1 + len(maps), len(x), squeeze=False)
            for k, (domain, j) in enumerate(captions):
                caption = f"{plots.short(domain, 21)}\nread as {plots.short(self.classes[j], 12)}"
                _image(panels[0, k], x[k])
                panels[0, k].set_title(caption, fontsize=8)
                grey = x[k].mean(0).expand(3, -1, -1)
                for axes, heat in zip(panels[1:, k], maps.values(), strict=True):
                    _image(axes, grey)
                    axes.imshow(heat[k].cpu().numpy(), cmap="viridis", alpha=0.6, vmin=0, vmax=1)
            for axes, name in zip(panels[:, 0], ["image", *maps], strict=True):
                axes.set_ylabel(name)

    def projection(self, what: str, method: str, columns: Mapping[str, tuple[Array, Array, Array]]) -> None:
        """columns: under each title, the points, their domains and their classes."""
        _, _, source_classes = columns["sources"]
        shown = commonest(source_classes)
        with self._figure(f"projection-{what}", 2.5 + 4 * len(columns), 8, f"{method} of {what}") as figure:
            panels = figure.subplots(2, len(columns), squeeze=False)
            for column, (title, (points, d, y)) in enumerate(columns.items()):
                _scatter(panels[0, column], points, d, dict(enumerate(self.domains)), f"{self.target} (target)")
                _scatter(panels[1, column], points, y, {j: self.classes[j] for j in shown}, "other classes")
                panels[0, column].set_title(f"{title}, by domain")
                panels[1, column].set_title(f"{title}, by class")
            for axes in panels.flat:
                axes.set(xticks=[], yticks=[], xlabel=f"{method} 1", ylabel=f"{method} 2")
            for axes in panels[:, -1]:
                axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), markerscale=1.6)

    def swap(self, swaps: Mapping[str, tuple[Array, Array]], z_domains: Array, target_called: Array | None) -> None:
        """swaps: each domain's true classes, and its predictions with each z. The last domain is also shown by class.

        z_domains: the sources that give a z. target_called: the domain that M_domain gives each target image.
        """
        columns = ["its own", *(self.domains[m] for m in z_domains)]
        by_domain = [100 * (predicted == y[:, None]).mean(0) for y, predicted in swaps.values()]
        last = list(swaps)[-1]
        y, predicted = swaps[last]
        by_class = {j: 100 * (predicted[y == j] == j).mean(0) for j in np.unique(y)}
        most_affected = sorted(by_class, key=lambda j: -np.ptp(by_class[j]))
        shown = sorted(most_affected[:12])
        count = 2 if target_called is None else 3
        images = max(len(y) for y, _ in swaps.values())
        title = f"Give an image the z of another domain (up to {images} images of each)"
        with self._figure("swap", 4.4 * count, 4.4, title) as figure:
            panels = figure.subplots(1, count)
            _matrix(panels[0], np.array(by_domain), list(swaps), columns)
            panels[0].set(title="Accuracy (%)", xlabel="z from", ylabel="image from")
            _matrix(panels[1], np.array([by_class[j] for j in shown]), [self.classes[j] for j in shown], columns)
            panels[1].set(title=f"Accuracy (%) on {plots.short(last)}", xlabel="z from", ylabel="class")
            if target_called is not None:
                share = 100 * np.bincount(target_called, minlength=len(self.domains)) / len(target_called)
                labels = [plots.short(name) for name in self.domains]
                panels[2].barh(range(len(share)), share, tick_label=labels, color=plots.colour(0))
                panels[2].set(title="What M_domain calls the target (Eq. 6)", xlabel="% of its images", xlim=(0, 100))
                panels[2].invert_yaxis()
