"""Time to the first step, and memory, on stand-ins with DomainNet's six domains and 345 classes.

    python benchmarks/scale.py

It uses the `quick` preset with random weights, and needs 6 GB of temporary disk space.
"""

import argparse
import json
import tempfile
from io import BytesIO
from pathlib import Path

import harness
import numpy as np
from PIL import Image

from nanodg import console, devices, tables
from nanodg.sources import catalogue


def generate(root: Path, files: int) -> None:
    """Small JPEGs, each with different bytes, shared among the domains as DomainNet's are; and each domain's lists."""
    rng = np.random.default_rng(0)
    jpegs = []
    for _ in range(100):
        jpeg = BytesIO()
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((64, 64)).save(jpeg, "JPEG")
        jpegs.append(jpeg.getvalue())
    sizes = catalogue.BENCHMARKS["domainnet"].images
    for domain, size in sizes.items():
        count = round(files * size / sum(sizes.values()))
        names = [f"{domain}/class{k % 345:03}/{k}.jpg" for k in range(count)]
        for k, name in enumerate(names):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(jpegs[k % 100] + name.encode())
        lines = [f"{name} 0\n" for name in names]
        (root / f"{domain}_train.txt").write_text("".join(lines[: count * 7 // 10]))
        (root / f"{domain}_test.txt").write_text("".join(lines[count * 7 // 10 :]))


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
            for start, method in ("first", "conditional"), ("second", "conditional"), ("second", "ciddg"):
                figures = harness.measure(__file__, task | dict(method=method, warm=2, steps=8, score=False))
                keys = "first_output", "first_step", "train", "memory"
                rows.append([f"{files:,}", f"{start}, {method}", *(f"{figures[key]:.1f}" for key in keys)])
    print(f"{harness.machine(devices.pick(args.device))}\n\n{tables.grid(rows)}")


if __name__ == "__main__":
    main()
