"""How analyze.py draws. A figure shows the commonest or most affected classes when there are too many for all."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nanodg import _plots

_Array = NDArray[Any]


def _image(axes: Any, x: Tensor | None) -> None:
    if x is not None:
        axes.imshow(x.permute(1, 2, 0).clamp(0, 1).cpu().numpy())
    axes.set(xticks=[], yticks=[], frame_on=False)


def _matrix(axes: Any, percent: _Array, rows: Sequence[str], columns: Sequence[str]) -> Any:
    """Names up to 40 rows, and numbers in the cells up to 12."""
    image = axes.imshow(percent, cmap="cividis", vmin=0, vmax=100, aspect="auto", interpolation="nearest")
    if max(percent.shape) <= 40:
        axes.set_yticks(range(len(rows)), map(_plots.short, rows))
        axes.set_xticks(
            range(len(columns)), map(_plots.short, columns), rotation=40, ha="right", rotation_mode="anchor"
        )
    for (r, c), value in np.ndenumerate(percent) if max(percent.shape) <= 12 else []:
        if np.isfinite(value):
            axes.text(c, r, f"{value:.0f}", ha="center", va="center", color="black" if value > 55 else "white")
    return image


class Figures(NamedTuple):
    folder: Path
    classes: list[str]
    domains: list[str]
    target: str | None

    @contextmanager
    def _figure(self, name: str, width: float, height: float, title: str) -> Iterator[Any]:
        with _plots.figure(self.folder / f"{name}.png", width, height, title) as figure:
            yield figure
        print(self.folder / f"{name}.png")

    def probes(self, probes: Mapping[str, Mapping[str, tuple[float, float, float]]]) -> None:
        with self._figure("probes", 8, 1.8 + 0.3 * len(probes), "What a linear classifier can read") as figure:
            for axes, question in zip(figure.subplots(1, 2, sharey=True), ("domain", "class"), strict=True):
                mean, half, chance = zip(*(row[question] for row in probes.values()), strict=True)
                axes.barh(list(probes), mean, xerr=half, color=_plots.colour(4), capsize=3)
                line = axes.axvline(chance[0], color="black", linestyle="--", label="chance")
                axes.set(title=f"the {question}", xlim=(0, 102), xlabel="five-fold accuracy (%) ± 95%")
            axes.invert_yaxis()
            figure.legend(handles=[line], loc="outside upper right")

    def samples(self, grid: Mapping[str, Mapping[int, Tensor | None]]) -> None:
        columns = len(next(iter(grid.values())))
        title = "Images by domain and class" + f" ({columns} of {len(self.classes)})" * (columns < len(self.classes))
        with self._figure("samples", 2 + columns, 0.8 + len(grid), title) as figure:
            panels = figure.subplots(len(grid), columns, squeeze=False)
            for row, (domain, cells) in zip(panels, grid.items(), strict=True):
                row[0].set_ylabel(_plots.short(domain), rotation=0, ha="right", va="center")
                for axes, top, (j, x) in zip(row, panels[0], cells.items(), strict=True):
                    _image(axes, x)
                    top.set_title(_plots.short(self.classes[j], 12), fontsize=9)

    def confusion(self, y: _Array, guess: _Array) -> None:
        n = len(self.classes)
        counts = np.bincount(y * n + guess, minlength=n * n).reshape(n, n)
        errors = counts * (1 - np.eye(n, dtype=int))
        worst = [divmod(k, n) for k in np.argsort(-errors, None, "stable")[:12] if errors.flat[k]]
        with self._figure("confusion", 11, 5.5, f"Confusion on {len(y):,} images of {self.target}") as figure:
            left, right = figure.subplots(1, 2, width_ratios=(3, 1.4))
            percent = 100 * counts / np.where(counts.any(1), counts.sum(1), np.nan)[:, None]
            figure.colorbar(_matrix(left, percent, self.classes, self.classes), label="% of the true class")
            left.set(xlabel="predicted class", ylabel="true class")
            names = [" → ".join(_plots.short(self.classes[j], 14) for j in pair) for pair in worst]
            right.barh(range(len(worst)), [errors[pair] for pair in worst], tick_label=names, color=_plots.colour(0))
            right.set(title="The commonest errors", xlabel="images", ylabel="true → predicted")
            right.invert_yaxis()

    def grad_cam(self, x: Tensor, maps: Mapping[str, Tensor], captions: Sequence[tuple[str, int]]) -> None:
        title = "Grad-CAM: yellow is the evidence for each network's answer"
        with self._figure("grad-cam", max(6, 1.5 + 1.25 * len(x)), 2.1 + 1.25 * len(maps), title) as figure:
            panels = figure.subplots(1 + len(maps), len(x), squeeze=False)
            for k, (domain, j) in enumerate(captions):
                _image(panels[0, k], x[k])
                panels[0, k].set_title(
                    f"{_plots.short(domain, 21)}\nread as {_plots.short(self.classes[j], 12)}", fontsize=8
                )
                for axes, heat in zip(panels[1:, k], maps.values(), strict=True):
                    _image(axes, x[k].mean(0).expand(3, -1, -1))
                    axes.imshow(heat[k].cpu().numpy(), cmap="viridis", alpha=0.6, vmin=0, vmax=1)
            for axes, name in zip(panels[:, 0], ["image", *maps], strict=True):
                axes.set_ylabel(name)

    def projection(self, what: str, method: str, columns: Mapping[str, tuple[_Array, ...]]) -> None:
        names = [*self.domains, f"{self.target} (target)"]  # the target's number is -1
        shown = np.argsort(-np.bincount(columns["sources"][2]), kind="stable")[:10]
        with self._figure(f"projection-{what}", 2.5 + 4 * len(columns), 8, f"{method} of {what}") as figure:
            panels = figure.subplots(2, len(columns), squeeze=False)
            for (top, bottom), (title, (points, d, y)) in zip(panels.T, columns.items(), strict=True):
                for m in np.unique(d):
                    style = (
                        {"color": _plots.colour(m), "marker": _plots.marker(m)}
                        if m >= 0
                        else {"color": "grey", "marker": "x"}
                    )
                    top.scatter(
                        *points[d == m].T, s=12, linewidths=0.8 * (m < 0), label=_plots.short(names[m]), **style
                    )
                if not np.isin(y, shown).all():
                    bottom.scatter(*points[~np.isin(y, shown)].T, s=4, color="lightgrey", label="other classes")
                for k, j in enumerate(sorted(shown)):
                    style = {"color": _plots.colour(k), "marker": _plots.marker(k)}
                    bottom.scatter(*points[y == j].T, s=14, linewidths=0, label=_plots.short(self.classes[j]), **style)
                for axes, by in (top, "domain"), (bottom, "class"):
                    axes.set(
                        title=f"{title}, by {by}", xticks=[], yticks=[], xlabel=f"{method} 1", ylabel=f"{method} 2"
                    )
            for axes in panels[:, -1]:
                axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), markerscale=1.6)

    def swap(self, swaps: Mapping[str, tuple[_Array, _Array]], lenders: _Array, named: _Array | None) -> None:
        """swaps: each domain's true classes, and its predictions with each z. The last domain gets a closer look."""
        columns, (last, (y, guesses)) = ["its own", *(self.domains[m] for m in lenders)], list(swaps.items())[-1]
        by_class = {j: 100 * (guesses[y == j] == j).mean(0) for j in np.unique(y)}
        shown = sorted(sorted(by_class, key=lambda j: -np.ptp(by_class[j]))[:12])
        count = 2 + (named is not None)
        title = f"Give an image the z of another domain (up to {max(len(s[0]) for s in swaps.values())} images of each)"
        with self._figure("swap", 4.4 * count, 4.4, title) as figure:
            panels = figure.subplots(1, count)
            accuracy = np.array([100 * (guess == true[:, None]).mean(0) for true, guess in swaps.values()])
            _matrix(panels[0], accuracy, list(swaps), columns)
            panels[0].set(title="Accuracy (%)", xlabel="z from", ylabel="image from")
            _matrix(panels[1], np.array([by_class[j] for j in shown]), [self.classes[j] for j in shown], columns)
            panels[1].set(title=f"Accuracy (%) on {_plots.short(last)}", xlabel="z from", ylabel="class")
            if named is not None:
                share = 100 * np.bincount(named, minlength=len(self.domains)) / len(named)
                labels = list(map(_plots.short, self.domains))
                panels[2].barh(range(len(share)), share, tick_label=labels, color=_plots.colour(0))
                panels[2].set(title="What M_domain calls the target (Eq. 6)", xlabel="% of its images", xlim=(0, 100))
                panels[2].invert_yaxis()
