"""Does a small set's final model gain from training on all of its images? It needs MNIST, PACS and DINOv2's weights.

    python benchmarks/all_images.py --record results/all-images.json

ERM trains on three sites, and is scored on a fourth. First it has the default split, which keeps a
fifth of the images out of training. Then it trains on all of them, and its last weights are scored.
A seed draws the images too.
"""

import tempfile

import awkward

from nanodg import console
from nanodg.compare import grouping
from nanodg.reports import tables

SIZES = [("photos", 4), ("photos", 12), ("photos", 40), ("digits", 4), ("digits", 20)]  # of each class at each site


def measure(kind: str, count: int, seed: int, cache: str) -> awkward.Record:
    if kind == "digits":
        cells = awkward.cells("abc", "0123456789", count)
    else:
        cells = awkward.cells(awkward.PACS_SITES, awkward.PACS_CLASSES, count)
    with tempfile.TemporaryDirectory() as scratch:
        flags = awkward.write_dataset(kind, cells, seed, scratch, cache)
        split = awkward.train(**flags)
        flags |= dict(validation=0, test=0)
        full = awkward.train(**flags)
    record = {"data": f"{len(cells) * count} {kind}", "seed": seed}
    for column, run in ("split", split), ("full", full):
        record[column] = run["balanced_target_accuracy"]
    return record | {key: split[key] for key in ("selected_step", "steps", "commit", "device")}


def summary(records: list[awkward.Record]) -> list[list[str]]:
    by_data = {same[0]["data"]: same for same in grouping.group(records, lambda record: record["data"])}
    by_data["all of them"] = records
    rows = [["data", "default split", "gain from all images"]]
    for name, same in by_data.items():
        rows.append([name, awkward.mean(same, "split"), awkward.gain(same, "full", "split")])
    return rows


def main() -> None:
    print(tables.grid(summary(awkward.command(__doc__, SIZES, [0, 1, 2, 3, 4], measure))))


if __name__ == "__main__":
    with console.command():
        main()
