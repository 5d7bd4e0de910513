"""Does a small set's final model gain from training on all of its images? It needs MNIST, PACS and DINOv2's weights.

    python benchmarks/all_images.py --record results/all-images.json

The plain classifier trains on three sites, and is scored on a fourth. First it has the default split, which keeps a
fifth of the images out of training. Then it trains on all of them, and its last weights are scored. That takes the
number of steps that validation selected, or the full number. A seed draws the images too.
"""

import json
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

import awkward
import numpy as np

from nanodg import console, evaluate, files, runner
from nanodg.reports import tables
from nanodg.runs import opening

Record = dict[str, Any]
SIZES = {"photos": [4, 12, 40], "digits": [4, 20]}  # images of each class at each site
ALL_IMAGES = dict(validation=0, test=0)


def measure(kind: str, count: int, seed: int, cache: str) -> Record:
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "images")
        flags: dict[str, Any] = dict(dataset=root, target="new", seed=seed, precision="float32")
        flags |= dict(out=Path(scratch, "runs"), cache_dir=cache)
        if kind == "digits":
            cells = awkward.cells("abc", "0123456789", count)
            awkward.write_digits(root, cells, rng)
            flags |= dict(backbone="digits-small", image_size=28)
        else:
            cells = awkward.cells(awkward.PACS_SITES, awkward.PACS_CLASSES, count)
            awkward.write_photos(root, cells, rng)
            flags |= dict(preset="frozen")

        def train(**more: Any) -> Record:
            (folder,) = runner.train("unconditional", **flags, **more)
            return opening.read_json(folder / "config.json") | opening.read_json(folder / "result.json")

        split = train()
        runs = {
            "split": split,
            "selected": train(**ALL_IMAGES, steps=split["selected_step"]),
            "full": train(**ALL_IMAGES),
        }
    record = {"data": f"{len(cells) * count} {kind}", "seed": seed}
    record |= {name: run["balanced_target_accuracy"] for name, run in runs.items()}
    return record | {key: split[key] for key in ("selected_step", "steps", "commit", "device")}


def summary(records: list[Record]) -> list[list[str]]:
    by_data = defaultdict(list)
    for record in records:
        by_data[record["data"]].append(record)
    rows = [["data", "default split", "gain: all images, selected steps", "gain: all images, all steps"]]
    for name, same in [*by_data.items(), ("all of them", records)]:
        rows.append([name, f"{np.mean([record['split'] for record in same]):.1f}"])
        for column in "selected", "full":
            gain, half_width = evaluate.interval([record[column] - record["split"] for record in same])
            rows[-1].append(f"{gain:+.1f}" if half_width is None else f"{gain:+.1f} ± {half_width:.1f}")
    return rows


def main() -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--record", type=Path, metavar="FILE", help="write every run's accuracy as JSON")
    parser.add_argument("--cache-dir", help="a cache that may hold PACS's features (default: a temporary one)")
    args = parser.parse_args()
    datasets = [(kind, count) for kind, counts in SIZES.items() for count in counts]
    records = []
    with tempfile.TemporaryDirectory() as cache:
        for (kind, count), seed in product(datasets, args.seeds):
            records.append(measure(kind, count, seed, args.cache_dir or cache))
            console.say(json.dumps(records[-1]))
    if args.record:
        files.write_json(args.record, records)
    print(tables.grid(summary(records)))


if __name__ == "__main__":
    with console.command():
        main()
