"""Which shift calls for which method: four methods on three datasets, then one table and one figure.

    python results/crossover.py

`make run` runs this. `--digits` uses the bundled digits in place of MNIST, and needs no download.
"""

import statistics
import sys
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nanodg import Error, console, data, settings  # noqa: E402
from nanodg.compare import workers  # noqa: E402
from nanodg.compare.jobs import Job  # noqa: E402
from nanodg.reports import plots, tables  # noqa: E402
from nanodg.runs import reading, registry  # noqa: E402
from nanodg.training import batches  # noqa: E402

METHODS = {
    "deep-all": "ordinary training",
    "conditional": "condition on the domain",
    "deep-domain": "remove the domain",
    "ciddg": "remove it class by class",
}


class Panel(NamedTuple):
    title: str
    family: str
    prior_shift: float

    def dataset(self, digits: str) -> str:
        return f"{self.family}-{digits}"


PANELS = [
    Panel("The angle helps to classify:\ncondition on the domain", "circle", 0.0),
    Panel("The colour is a spurious cue:\nremove the domain", "painted", 0.0),
    Panel("The class frequencies differ too:\nremove the domain class by class", "painted", 0.9),
]
Accuracies = dict[Panel, dict[str, list[float]]]  # by panel, then by method: one for each seed


def _samples(panel: Panel) -> np.ndarray:
    """Three of scikit-learn's digits in three sources and in the target, as one picture."""
    digits = data.load_digits(settings.request(settings.Shared(dataset="digits")))
    digit_set = data.DIGIT_SETS[panel.dataset("digits")]
    domains = ["0", "90", "180", "200"] if panel.family == "circle" else digit_set.domains
    strips = []
    for m, name in enumerate(domains):
        classes = [2, 4, 7] if panel.family == "circle" else [3, 4, 5]
        if panel.prior_shift and name != digit_set.target:  # a source mostly has the classes that it favours
            classes = [m, m + 3, m + 6]
        rows = np.array([np.flatnonzero(digits.y == j)[0] for j in classes])
        x = digit_set.transform(digits.x[rows], digits.y[rows], name)
        strips += list(batches.to_images(x.permute(0, 2, 3, 1), 28).permute(0, 2, 3, 1).clamp(0, 1).numpy())
        strips.append(np.ones((28, 8, 3)))  # a gap between domains
    return np.concatenate(strips[:-1], axis=1)


def _draw_accuracies(axes: Any, by_method: dict[str, list[float]]) -> None:
    for k, method in enumerate(METHODS):
        seeds = by_method[method]
        axes.barh(k, statistics.fmean(seeds), color=plots.colour(k), height=0.6)
        axes.text(max(seeds) + 1.5, k, f"{statistics.fmean(seeds):.1f}", va="center")
        if len(seeds) > 1:
            axes.plot(seeds, [k] * len(seeds), "k|", markersize=6)
    axes.set_yticks(
        range(len(METHODS)), [f"{idea}\n({tables.method_name(method)})" for method, idea in METHODS.items()]
    )
    axes.set(xlim=(0, 108), ylim=(len(METHODS) - 0.5, -0.5), xlabel="accuracy on the unseen domain (%)")


def draw(accuracies: Accuracies, path: Path) -> None:
    with plots.figure(path, 11.5, 3.3) as figure:
        axes = figure.subplots(2, len(PANELS), height_ratios=(1, 4))
        for column, panel in enumerate(PANELS):
            picture = _samples(panel)
            width = picture.shape[1]
            axes[0, column].imshow(picture)
            axes[0, column].set(title=panel.title, yticks=[], frame_on=False)
            axes[0, column].set_xticks([width * (k + 0.5) / 4 for k in range(4)], ["source"] * 3 + ["target"])
            axes[0, column].tick_params(length=0)
            _draw_accuracies(axes[1, column], accuracies[panel])
            if column > 0:
                axes[1, column].set_yticklabels([])


def _train(digits: str, steps: int | None, out: Path) -> Accuracies:
    """Runs every method on every panel's dataset, with one seed."""
    jobs = {}
    for panel, method in product(PANELS, METHODS):
        flags = {"dataset": panel.dataset(digits), "prior_shift": panel.prior_shift, "out": out}
        if steps is not None:
            flags["steps"] = steps
        module, _ = registry.find(method)
        jobs[panel, method] = Job(method, registry.script(module), method, flags)

    # Two runs at once, each on half of the cores, are faster than one on all: the networks are too small to share well.
    slots = workers.device_slots("auto", jobs_each=2)
    folders = workers.run_all(list(jobs.values()), slots)

    accuracies: Accuracies = {panel: {} for panel in PANELS}
    for (panel, method), folder in zip(jobs, folders, strict=True):
        if not isinstance(folder, Path):
            raise Error(f"this run failed, and its message is above: {jobs[panel, method].command()}")
        result = reading.read_json(folder / "result.json")
        accuracies[panel][method] = [result["target_accuracy"]]
    return accuracies


def main(argv: list[str] | None = None) -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--digits", action="store_true", help="use the bundled digits in place of MNIST")
    parser.add_argument("--steps", type=int, help="length of each run (default: the preset's)")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="root of the run folders")
    args = parser.parse_args(argv)
    digits = "digits" if args.digits else "mnist"
    accuracies = _train(digits, args.steps, args.out)
    rows = [["dataset", "prior shift", *map(tables.method_name, METHODS)]]
    for panel in PANELS:
        cells = [f"{accuracies[panel][method][0]:.2f}" for method in METHODS]
        rows.append([panel.dataset(digits), str(panel.prior_shift), *cells])
    draw(accuracies, args.out / "crossover.png")
    print("Accuracy (%) on the unseen domain, seed 0, selected on source validation data\n")
    print(tables.grid(rows))
    print(f"\nfigure: {args.out / 'crossover.png'}")


if __name__ == "__main__":
    with console.command():
        main()
