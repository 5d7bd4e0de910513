"""The measured runs, one JSON line each. As a script, it records finished runs under an experiment's name:

    python results/records.py mnist runs/mnist

That replaces the experiment's earlier runs of the same methods. A line holds the run's result.json, its config.json
(with the commit, the device and the precision), the accuracies of its log, and its probes.json if it has one.
"""

import json
import statistics
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from nanodg import console, evaluate  # noqa: E402
from nanodg.compare import grouping, measures, scores  # noqa: E402
from nanodg.runs import reading  # noqa: E402

Record = dict[str, Any]
LOGGED = ("step", "validation_accuracy", "validation_loss", "target_accuracy")


def read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@cache
def everything() -> list[Record]:
    return [record for path in sorted(HERE.glob("*.jsonl")) for record in read(path)]


def find(experiments: str, method: str, **wanted: object) -> list[Record]:
    """A method's runs in these experiments, which are separated by spaces, that have the wanted settings."""
    found = []
    for record in everything():
        values = record["config"]["settings"]
        has_settings = all(values.get(name) == value for name, value in wanted.items())
        if record["experiment"] in experiments.split() and record["method"] == method and has_settings:
            found.append(record)
    return found


def by_seed(found: Sequence[Record], key: str = "target_accuracy") -> measures.BySeed:
    """Each seed's figure, as the mean over the targets that these runs have."""
    cells: dict[str, measures.BySeed] = {}
    for record in found:
        if record[key] is not None:
            cell = cells.setdefault(record["target"], {})
            assert record["seed"] not in cell, f"two runs of {record['method']} have the same target and seed"
            cell[record["seed"]] = record[key]
    seeds = {seed for cell in cells.values() for seed in cell}
    if any(cell.keys() != seeds for cell in cells.values()):
        return {}
    return {seed: statistics.fmean(cell[seed] for cell in cells.values()) for seed in sorted(seeds)}


def by_target(found: Sequence[Record], targets: Sequence[str]) -> list[measures.BySeed]:
    """The accuracy on each target, and then their mean."""
    on_each = [by_seed([record for record in found if record["target"] == target]) for target in targets]
    return [*on_each, by_seed(found)]


def gain(
    experiment: str, method: str, baseline: str, key: str = "target_accuracy", **wanted: object
) -> measures.BySeed:
    """The method's figure minus the baseline's, paired by seed."""
    own = by_seed(find(experiment, method, **wanted), key)
    base = by_seed(find(experiment, baseline, **wanted), key)
    return measures.paired_difference(own, base)


def text(values: measures.BySeed, signed: bool = False) -> str:
    return scores.cell_text(measures.Measured(values).cell(), signed)


def short(values: measures.BySeed, signed: bool = False) -> str:
    """One decimal, for a table whose caption has the number of seeds."""
    mean, half_width = evaluate.interval(list(values.values()))
    number = f"{mean:+.1f}" if signed else f"{mean:.1f}"
    return number if half_width is None else f"{number} ± {half_width:.1f}"


def add(experiment: str, paths: Sequence[str]) -> None:
    new = []
    for run in grouping.read(paths):
        folder = run.pop("folder")
        for name in "origin", "out", "reference_logits":
            run.pop(name, None)
        run["log"] = [{key: row[key] for key in LOGGED} for row in reading.read_log(folder)]
        if (folder / "probes.json").exists():
            run["probes"] = json.loads((folder / "probes.json").read_text("utf-8"))
        for name in "data_root", "cache_dir", "out":
            run["config"]["settings"].pop(name, None)
        if run["config"].get("method_file"):
            run["config"]["method_file"] = Path(run["config"]["method_file"]).name
        new.append({"experiment": experiment, **run})
    replaced = {(experiment, record["method"]) for record in new}
    for same_dataset in grouping.group(new, lambda record: record["dataset"]):
        path = HERE / f"{same_dataset[0]['dataset']}.jsonl"
        old = read(path) if path.exists() else []
        kept = [record for record in old if (record["experiment"], record["method"]) not in replaced]
        path.write_text("".join(json.dumps(record) + "\n" for record in kept + same_dataset), "utf-8")


if __name__ == "__main__":
    parser = console.parser(__doc__)
    parser.add_argument("experiment")
    parser.add_argument("runs", nargs="+", metavar="RUNS")
    args = parser.parse_args()
    with console.command():
        add(args.experiment, args.runs)
