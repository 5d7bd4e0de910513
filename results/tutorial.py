"""Redraws every figure of docs/tutorial.md into docs/tutorial.

    python results/tutorial.py

It trains four small networks on MNIST, in a few minutes. `--digits` uses the bundled digits, and needs no download.
The figures of this file come from trained networks and recorded runs. tutorial_toy.py has those of the toy.
"""

import csv
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import photos
import records
import search
import torch
import tutorial_toy

from nanodg import analyze, console, data, runner, settings
from nanodg.compare import grouping
from nanodg.reports import plots
from nanodg.runs import opening, reading
from nanodg.training import batches, loading

DIGIT_SETS = {"digits": "mnist", "rotated-digits": "rotated-mnist", "circle-digits": "circle-mnist"}
DIGIT_SETS |= {"painted-digits": "painted-mnist"}
ON_PAINTED = {"erm": "ERM", "deep-domain": "marginal adversary", "ciddg": "CIDDG"}
CHOSEN_ON = {"validation_accuracy": "source validation data", "target_accuracy": "the target (oracle)"}
POINTS = 450  # from the sources, and a third as many from the target


def digit_sets(path: Path) -> None:
    """A row for each set, and three of scikit-learn's digits for each of its domains."""
    digits = data.load_digits(settings.request(settings.Shared(dataset="digits")))
    rows = np.array([np.flatnonzero(digits.y == j)[0] for j in (2, 4, 7)])
    with plots.figure(path, 7.5, 3.7) as figure:
        grid = figure.subplots(5, 5)
        for axes in grid.flat:
            axes.set(xticks=[], yticks=[], frame_on=False)
        places = [grid[0], grid[1], grid[2:4].flatten(), grid[4]]  # the circle takes two rows
        for panels, (name, title) in zip(places, DIGIT_SETS.items(), strict=True):
            digit_set = data.DIGIT_SETS[name]
            for axes, domain in zip(panels, digit_set.domains, strict=False):
                x = digit_set.transform(digits.x[rows], digits.y[rows], domain)
                images = batches.to_images(x.permute(0, 2, 3, 1), 28).permute(0, 2, 3, 1).clamp(0, 1)
                axes.imshow(torch.cat(list(images), 1).numpy())
                label = f"{domain}°" if domain.isdigit() else domain
                if domain == digit_set.target:
                    axes.set_xlabel(f"{label} (target)", fontsize=8, fontweight="bold")
                else:
                    axes.set_xlabel(label, fontsize=8)
            panels[0].set_ylabel(title, rotation=0, ha="right", va="center")


def analysis_of(method: str, **flags: Any) -> analyze.Analysis:
    (folder,) = runner.train(method, **flags)
    run = opening.load(folder)
    with torch.no_grad():
        return analyze.Analysis(folder, run.model, loading.load(run.settings), torch.device("cpu"))


def _draw_classes(axes: Any, points: Any, y: Any, in_target: Any) -> None:
    """The colours repeat, so each class of the sources also gets a label. A target image is drawn as its digit."""
    for j in np.unique(y[~in_target]):
        of_class = points[~in_target & (y == j)]
        colour = plots.colour(j % 6)  # the seventh is black
        axes.scatter(*of_class.T, color=colour, s=12, alpha=0.45, linewidths=0)
        box = dict(boxstyle="circle,pad=0.15", facecolor="white", edgecolor=colour, linewidth=1.5)
        axes.annotate(str(j), np.median(of_class, 0), (-17, 6), textcoords="offset points", bbox=box, fontsize=10)
    for (across, up), j in zip(points[in_target][::2], y[in_target][::2], strict=True):
        axes.text(across, up, str(j), fontsize=7.5, ha="center", va="center")


def features(path: Path, **flags: Any) -> None:
    """As Li et al.'s Figure 3: t-SNE of three methods' features, by class and by domain."""
    with plots.figure(path, 9, 6.2) as figure:
        columns = figure.subplots(2, len(ON_PAINTED)).T
        for (by_class, by_domain), (method, name) in zip(columns, ON_PAINTED.items(), strict=True):
            analysis = analysis_of(method, prior_shift=0.9, **flags)
            assert analysis.target is not None
            parts = [analysis.sources.take(slice(POINTS)), analysis.target.take(slice(POINTS // 3))]
            points = analyze.project(np.concatenate([part.outputs["features"] for part in parts]), "t-SNE")
            y = np.concatenate([part.y for part in parts])
            d = np.concatenate([part.d for part in parts])
            _draw_classes(by_class, points, y, in_target=d == -1)
            for m in range(3):
                style = dict(color=plots.colour(m), marker=plots.marker(m), s=9, label=f"source {m + 1}")
                by_domain.scatter(*points[d == m].T, **style)
            by_domain.scatter(*points[d == -1].T, color="black", marker="x", s=12, linewidths=0.8, label="target")
            by_domain.margins(0.1)
            by_class.set(xlim=by_domain.get_xlim(), ylim=by_domain.get_ylim())
            accuracy = reading.read_json(analysis.folder / "result.json")["target_accuracy"]
            by_class.set_title(f"{name}: {accuracy:.0f}% on the target", fontsize=9.5)
        for axes in columns.flat:
            axes.set(xticks=[], yticks=[])
        columns[0, 0].set_ylabel("by class", fontsize=10)
        columns[0, 1].set_ylabel("by domain", fontsize=10)
        figure.legend(*by_domain.get_legend_handles_labels(), loc="outside lower center", ncols=4, markerscale=2)


@torch.no_grad()
def _accuracy_with_other_z(analysis: analyze.Analysis, shift: int) -> float:
    """Each source image gets the z of an image from the source that is `shift` places further round the circle."""
    sources = analysis.sources
    is_right = []
    for m in range(8):
        sample = sources.take(sources.d == m)
        predicted = analysis.predict_with_z_of((m + shift) % 8, sample.images(analysis.device))
        is_right += list(predicted == sample.y)
    return 100 * float(np.mean(is_right))


def z_on_the_circle(path: Path, **flags: Any) -> None:
    analysis = analysis_of("conditional", **flags)
    assert analysis.target is not None
    parts = [analysis.sources.take(slice(2 * POINTS)), analysis.target.take(slice(POINTS // 3))]
    points = analyze.project(np.concatenate([part.outputs["z"] for part in parts]), "t-SNE")
    d = np.concatenate([part.d for part in parts])
    with plots.figure(path, 9, 3.8) as figure:
        left, right = figure.subplots(1, 2)
        for m, angle in enumerate(analysis.splits.domains):
            colour = matplotlib.colormaps["cividis"](m / 7)
            left.scatter(*points[d == m].T, color=colour, marker=plots.marker(m), s=8)
            box = dict(facecolor="white", edgecolor="none", alpha=0.85, pad=1)
            left.text(*np.median(points[d == m], 0), f"{angle}°", ha="center", va="center", bbox=box)
        left.scatter(*points[d == -1].T, color=plots.colour(5), marker="x", s=14, linewidths=0.9, label="target, 200°")
        left.set(xticks=[], yticks=[], title="z of each image, by t-SNE")
        left.legend(loc="upper left")

        shifts = range(-4, 5)
        accuracies = [_accuracy_with_other_z(analysis, shift) for shift in shifts]
        bars = right.bar([f"{45 * shift}°" for shift in shifts], accuracies, color=plots.colour(0))
        right.bar_label(bars, fmt="%.0f")
        right.set(title="Each image is classified with another image's z", ylim=(0, 105))
        right.set(xlabel="the other image's angle, minus its own", ylabel="accuracy on the sources (%)")


def selection(path: Path) -> None:
    """ERM's recorded search on PACS. Each group of 20 draws is one target and one seed."""
    with search.FILE.open(encoding="utf-8", newline="") as file:
        lines = [line for line in csv.DictReader(file) if line["method"] == "unconditional"]
    searches = grouping.group(lines, lambda line: (line["target"], line["seed"]))
    with plots.figure(path, 9, 3.2) as figure:
        left, right = figure.subplots(1, 2)
        (shown,) = [draws for draws in searches if (draws[0]["target"], draws[0]["seed"]) == ("sketch", "0")]
        for k, (key, label) in enumerate(CHOSEN_ON.items()):
            best = max(shown, key=lambda line: float(line[key]))
            point = float(best["validation_accuracy"]), float(best["target_accuracy"])
            left.scatter(*point, s=130, color=plots.colour(k), marker=plots.marker(k), label=f"chosen on {label}")
            means = []
            for count in range(1, 21):
                picks = [max(draws[:count], key=lambda line: float(line[key])) for draws in searches]
                means.append(statistics.fmean(float(line["target_accuracy"]) for line in picks))
            right.plot(range(1, 21), means, color=plots.colour(k), marker=plots.marker(k), markersize=4)
        points = [(float(line["validation_accuracy"]), float(line["target_accuracy"])) for line in shown]
        left.scatter(*zip(*points, strict=True), s=12, color="black")
        left.set(xlabel="accuracy on source validation data (%)", ylabel="accuracy on the target (%)")
        left.set_title("20 settings of ERM, with sketch as the target")
        right.set(xlabel="number of settings tried", ylabel="reported accuracy (%)", xticks=[1, 5, 10, 15, 20])
        right.set_title("The mean over four targets and three seeds")
        figure.legend(loc="outside lower center", ncols=2, markerscale=0.6)


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--digits", action="store_true", help="use the bundled digits in place of MNIST")
    parser.add_argument("--steps", type=int, default=1000, help="length of each run")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="root of the run folders")
    parser.add_argument("--figures", type=Path, default=records.HERE.parent / "docs" / "tutorial", metavar="DIR")
    args = parser.parse_args(argv)
    digits = "digits" if args.digits else "mnist"
    args.figures.mkdir(parents=True, exist_ok=True)
    tutorial_toy.draw_all(args.figures)
    digit_sets(args.figures / "digit-sets.png")
    selection(args.figures / "selection.png")
    photos.draw_ladder(args.figures / "backbones.png")
    features(args.figures / "features.png", dataset=f"painted-{digits}", steps=args.steps, out=args.out)
    z_on_the_circle(args.figures / "z.png", dataset=f"circle-{digits}", steps=args.steps, out=args.out)


if __name__ == "__main__":
    with console.command():
        main()
