"""Do the defaults for your own images lose to plain training? It needs MNIST, PACS and DINOv2's weights.

    python benchmarks/awkward.py --record results/awkward.json

Each dataset is a folder with an awkward mix of sites and classes, and a site `new` that has equal classes. The plain
classifier trains on it twice: with the defaults, and with --no-balance-classes. A seed draws the images too.
"""

import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nanodg import console, evaluate, files, runner, settings
from nanodg.datasets import benchmarks
from nanodg.reports import tables
from nanodg.runs import opening

Cell = tuple[str, str, int]  # a site, a class, and its number of images
Record = dict[str, Any]
PACS_CLASSES = ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]
PACS_SITES = ["art_painting", "photo", "sketch"]  # `new` is cartoon


def cells(sites: Sequence[str], classes: Sequence[str], count: int) -> list[Cell]:
    return [(site, label, count) for site, label in product(sites, classes)]


def numbered(name: str, count: int) -> list[str]:
    return [f"{name}{k}" for k in range(count)]


def shifted(sites: Sequence[str], classes: Sequence[str], at_home: int, elsewhere: int) -> list[Cell]:
    home_of = {label: sites[j % len(sites)] for j, label in enumerate(classes)}
    return [(site, label, at_home if site == home_of[label] else elsewhere) for site, label in product(sites, classes)]


DIGITS = {
    "sites with one class": [("hospital", "9", 1500), ("hospital", "4", 150), *cells(numbered("clinic", 10), "4", 150)],
    "a rare class": cells("ab", "35", 700) + cells("ab", "8", 20),
    "one huge site": cells(["huge"], "358", 1000) + cells(numbered("tiny", 5), "358", 4),
    "many tiny pairs": cells(numbered("site", 20), "0123456789", 3),
    "a strong prior shift": shifted(["dark", "grey", "bright"], "358", 1000, 20),
}
PHOTOS = {
    "a tiny set": cells(PACS_SITES, PACS_CLASSES, 4),
    "a rare class": cells(PACS_SITES, PACS_CLASSES[1:], 40) + cells(PACS_SITES, PACS_CLASSES[:1], 3),
    "one huge site": cells(["photo"], PACS_CLASSES, 150) + cells(["art_painting", "sketch"], PACS_CLASSES, 3),
    "a strong prior shift": shifted(PACS_SITES, PACS_CLASSES, 80, 3),
}
BACKGROUNDS = {"dark": 34, "bright": 94}  # any other site has 64


def write_digits(root: Path, wanted: list[Cell], rng: np.random.Generator) -> None:
    """Under this noise, digits are hard enough for the classes' shares to matter."""
    x, y, _, _ = benchmarks.mnist(settings.request(settings.Shared(dataset="mnist")))
    unused = {str(digit): list(rng.permutation(np.flatnonzero(y == digit))) for digit in range(10)}
    classes = sorted({label for _, label, _ in wanted})
    for site, label, count in wanted + cells(["new"], classes, 1500 // len(classes)):
        (root / site / label).mkdir(parents=True)
        for k in range(count):
            pixels = BACKGROUNDS.get(site, 64) + x[unused[label].pop()] / 2 + rng.normal(0, 55, (28, 28))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / site / label / f"{k}.png")


def write_photos(root: Path, wanted: list[Cell], rng: np.random.Generator) -> None:
    pacs = benchmarks.read(settings.request(settings.Shared(dataset="pacs")))
    paths = defaultdict(list)
    for row in pacs.rows:
        paths["new" if row.domain == "cartoon" else row.domain, row.label].append(pacs.root / row.path)
    for site, label, count in wanted + cells(["new"], PACS_CLASSES, 100):
        (root / site / label).mkdir(parents=True)
        for k in rng.permutation(len(paths[site, label]))[:count]:
            shutil.copy(paths[site, label][k], root / site / label)


def measure(kind: str, name: str, seed: int, cache: str) -> Record:
    rng = np.random.default_rng(seed)
    record: Record = {"data": f"{kind}, {name}", "seed": seed}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "images")
        flags: dict[str, Any] = dict(dataset=root, target="new", seed=seed, precision="float32")
        flags |= dict(out=Path(scratch, "runs"), cache_dir=cache)
        if kind == "digits":
            write_digits(root, DIGITS[name], rng)
            flags |= dict(backbone="digits-small", image_size=28)
        else:
            write_photos(root, PHOTOS[name], rng)
            flags |= dict(preset="frozen")
        for column, more in ("default", {}), ("plain", {"balance_classes": False}):
            (folder,) = runner.train("unconditional", **flags, **more)
            record[column] = opening.read_json(folder / "result.json")["balanced_target_accuracy"]
        config = opening.read_json(folder / "config.json")
    return record | {key: config[key] for key in ("commit", "device")}


def summary(records: list[Record]) -> list[list[str]]:
    by_data = defaultdict(list)
    for record in records:
        by_data[record["data"]].append(record)
    rows = [["data", "plain", "default", "gain"]]
    for name, same in by_data.items():
        means = [f"{np.mean([record[column] for record in same]):.1f}" for column in ("plain", "default")]
        gain, half_width = evaluate.interval([record["default"] - record["plain"] for record in same])
        rows.append([name, *means, f"{gain:+.1f}" if half_width is None else f"{gain:+.1f} ± {half_width:.1f}"])
    return rows


def main() -> None:
    parser = console.parser(__doc__)
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[3, 4, 5], help="the rule for balancing was chosen on 0, 1 and 2"
    )
    parser.add_argument("--record", type=Path, metavar="FILE", help="write every run's accuracy as JSON")
    parser.add_argument("--cache-dir", help="a cache that may hold PACS's features (default: a temporary one)")
    args = parser.parse_args()
    datasets = [("digits", name) for name in DIGITS] + [("photos", name) for name in PHOTOS]
    records = []
    with tempfile.TemporaryDirectory() as cache:
        for (kind, name), seed in product(datasets, args.seeds):
            records.append(measure(kind, name, seed, args.cache_dir or cache))
            console.say(json.dumps(records[-1]))
    if args.record:
        files.write_json(args.record, records)
    print(tables.grid(summary(records)))


if __name__ == "__main__":
    with console.command():
        main()
