"""Time to the first step, and memory, on stand-ins with DomainNet's six domains and 345 classes.

    python benchmarks/scale.py

It uses `quick` on a ResNet-18 with random weights, and needs 6 GB of temporary disk space.
"""

import argparse
import json
import tempfile
from pathlib import Path

import harness
import numpy as np
from PIL import Image

from nanodg import console
from nanodg.datasets import catalogue
from nanodg.reports import tables
from nanodg.training import devices


def generate(root: Path, files: int) -> None:
    """Small JPEGs that all differ, shared among the domains as DomainNet's are; its lists; and a CSV file of them."""
    rng = np.random.default_rng(0)
    sizes = catalogue.BENCHMARKS["domainnet"].images
    csv_rows = ["path,class,domain\n"]
    for domain, size in sizes.items():
        count = round(files * size / sum(sizes.values()))
        lines = []
        for k in range(count):
            name = f"{domain}/class{k % 345:03}/{k}.jpg"
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((64, 64)).save(root / name)
            lines.append(f"{name} 0\n")
            csv_rows.append(f"{name},class{k % 345:03},{domain}\n")
        (root / f"{domain}_train.txt").write_text("".join(lines[: count * 7 // 10]))
        (root / f"{domain}_test.txt").write_text("".join(lines[count * 7 // 10 :]))
    (root / "labels.csv").write_text("".join(csv_rows))
    (root / "ids.csv").write_text("".join(csv_rows).replace(".jpg", ""))


def main() -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(harness.ours(**args.child)))
        return
    rows = [["files", "start", "first output, s", "first step, s", "training, images/s", "memory, GB"]]
    for files in args.files:
        with tempfile.TemporaryDirectory() as scratch:
            generate(Path(scratch, "domainnet"), files)
            task = dict(dataset="domainnet", target="sketch", data_root=scratch, cache_dir=scratch, out=scratch)
            task |= dict(weights="none", device=args.device)
            folder = str(Path(scratch, "domainnet"))
            starts = {
                "first": dict(method="conditional"),
                "second": dict(method="conditional"),
                "second, ciddg": dict(method="ciddg"),
                "second, as a user's folder": dict(method="conditional", dataset=folder, layout="domain/class"),
                "second, as a CSV file": dict(method="conditional", dataset=str(Path(folder, "labels.csv"))),
                "second, with no extensions": dict(method="conditional", dataset=str(Path(folder, "ids.csv"))),
            }
            for start, flags in starts.items():
                figures = harness.measure(__file__, {**task, **flags, "warm": 2, "steps": 8, "score": False})
                keys = "first_output", "first_step", "train", "memory"
                rows.append([f"{files:,}", start, *(f"{figures[key]:.1f}" for key in keys)])
    print(f"{harness.machine(devices.pick(args.device))}\n\n{tables.grid(rows)}")


if __name__ == "__main__":
    main()
