"""Which shift calls for which method: four methods on two datasets, then one table and one figure.

    python results/crossover.py

`make run` runs this. `--digits` uses the bundled digits in place of MNIST, and needs no download.
"""

import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nanodg import console, data, plots, runner, runs, settings, tables  # noqa: E402

METHODS = {
    "unconditional": "plain classifier",
    "conditional": "condition on the domain",
    "context": "condition on its context\n(sees unlabelled target images)",
    "ciddg": "remove the domain",
}
TITLES = {
    "circle": "Circle: the domain tells how to read the image",
    "painted": "Painted: the domain carries a false cue",
}
Accuracies = dict[str, dict[str, list[float]]]  # by family, then by method: one for each seed


def _samples(family: str) -> np.ndarray:
    """The digits 6, 9 and 2 in three sources and in the target, as one picture. They are scikit-learn's."""
    digits = data.load_digits(settings.Shared(dataset="digits"))
    rows = np.array([np.flatnonzero(digits.y == j)[0] for j in (6, 9, 2)])
    domains = ["0", "90", "180", "200"] if family == "circle" else data.DIGIT_DOMAINS[family]
    strips = []
    for name in domains:
        x = data.transform(digits.x[rows], name)
        if family == "painted":
            x = data.paint(x, digits.y[rows], name)
        strips += list(x.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).clamp(0, 1).numpy())
        strips.append(np.ones((28, 8, 3)))  # a gap between domains
    return np.concatenate(strips[:-1], axis=1)


def _draw_accuracies(axes: Any, by_method: dict[str, list[float]]) -> None:
    for k, method in enumerate(METHODS):
        seeds = by_method[method]
        axes.barh(k, statistics.fmean(seeds), color=plots.colour(k), height=0.6)
        axes.text(max(seeds) + 1.5, k, f"{statistics.fmean(seeds):.1f}", va="center")
        if len(seeds) > 1:
            axes.plot(seeds, [k] * len(seeds), "k|", markersize=6)
    axes.set_yticks(range(len(METHODS)), [f"{method}: {idea}" for method, idea in METHODS.items()])
    axes.set(xlim=(0, 108), ylim=(len(METHODS) - 0.5, -0.5), xlabel="accuracy on the unseen domain (%)")


def draw(accuracies: Accuracies, path: Path) -> None:
    with plots.figure(path, 10.5, 3.3) as figure:
        panels = figure.subplots(2, 2, height_ratios=(1, 4))
        for column, (family, title) in enumerate(TITLES.items()):
            picture = _samples(family)
            width = picture.shape[1]
            panels[0, column].imshow(picture)
            panels[0, column].set(title=title, yticks=[], frame_on=False)
            panels[0, column].set_xticks([width * (k + 0.5) / 4 for k in range(4)], ["source"] * 3 + ["target"])
            panels[0, column].tick_params(length=0)
            _draw_accuracies(panels[1, column], accuracies[family])
        panels[1, 1].set_yticklabels([])


def main(argv: list[str] | None = None) -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--digits", action="store_true", help="use the bundled digits in place of MNIST")
    parser.add_argument("--steps", type=int, help="length of each run (default: the preset's)")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="root of the run folders")
    args = parser.parse_args(argv)
    datasets = {family: f"{family}-digits" if args.digits else f"{family}-mnist" for family in TITLES}
    accuracies: Accuracies = {family: {} for family in TITLES}
    rows = [["method", *datasets.values()]]
    for method in METHODS:
        for family, dataset in datasets.items():
            folder = runner.train(method, dataset=dataset, steps=args.steps, out=args.out)[0]
            accuracies[family][method] = [runs.read_json(folder / "result.json")["target_accuracy"]]
        label = "context (sees unlabelled target)" if method == "context" else method
        rows.append([label, *(f"{accuracies[family][method][0]:.2f}" for family in TITLES)])
    draw(accuracies, args.out / "crossover.png")
    print("Accuracy (%) on the unseen domain, seed 0, selected on source validation data\n")
    print(tables.grid(rows))
    print(f"\nfigure: {args.out / 'crossover.png'}")


if __name__ == "__main__":
    with console.command():
        main()
