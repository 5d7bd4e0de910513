"""DomainBed's protocol on PACS. Its 2,400 runs get a short line each. As a script, it records them:

python results/search.py runs
"""

import csv
import statistics
from functools import cache

import records
from photos import PACS
from records import Record, by_seed, short

from nanodg import console
from nanodg.compare import grouping, measures, selection

FILE = records.HERE / "pacs-search.csv"
METHODS = ["unconditional", "conditional", "ciddg", "dann", "irm", "rex", "coral", "mixup", "groupdro", "swad"]
ACCURACIES = ["validation_accuracy", "in_domain_accuracy", "target_accuracy"]


def add(paths: list[str]) -> None:
    found = [run for run in grouping.read(paths) if run.get("drawn")]
    chosen = {run["folder"] for run in selection.best_draws(found)}
    lines = []
    for run in sorted(found, key=lambda run: (run["method"], run["target"], run["seed"], run["settings"]["draw"])):
        values = run["config"]["settings"]
        line = {key: run[key] for key in ("method", "target", "seed")}
        line |= {"draw": values["draw"], "chosen": int(run["folder"] in chosen)}
        line |= {key: round(run[key], 4) for key in ACCURACIES}
        line["settings"] = " ".join(f"{name}={values[name]:g}" for name in run["drawn"] if name != "draw")
        lines.append(line | {"commit": run["config"]["commit"][:7], "device": run["config"]["device"]})
    with FILE.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(lines[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(lines)


@cache
def _find(method: str, column: str, value: str) -> list[Record]:
    with FILE.open(encoding="utf-8", newline="") as file:
        lines = [line for line in csv.DictReader(file) if line["method"] == method and line[column] == value]
    return [line | {"seed": int(line["seed"])} | {key: float(line[key]) for key in ACCURACIES} for line in lines]


def tuned() -> list[list[str]]:
    rows = [["method", *PACS, "mean", "gain", "untuned mean", "untuned gain"]]
    for method in METHODS:
        row = [method]
        for target in PACS:
            on_target = [line for line in _find(method, "chosen", "1") if line["target"] == target]
            row.append(f"{statistics.fmean(by_seed(on_target).values()):.1f}")
        for which in ("chosen", "1"), ("draw", "0"):
            own = by_seed(_find(method, *which))
            gain = measures.paired_difference(own, by_seed(_find(METHODS[0], *which)))
            row += [short(own), "baseline" if method == METHODS[0] else short(gain, signed=True)]
        rows.append(row)
    return rows


if __name__ == "__main__":
    parser = console.parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUNS")
    with console.command():
        add(parser.parse_args().runs)
