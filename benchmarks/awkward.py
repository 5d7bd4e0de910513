"""Do the defaults for your own images lose to plain training? It needs MNIST, PACS and DINOv2's weights.

    python benchmarks/awkward.py --record results/awkward.json

Each dataset is a folder with an awkward mix of sites and classes, and a site `new` that has equal classes. The plain
classifier trains on it twice: with the defaults, and with --no-balance-classes. A seed draws the images too.
The seeds are 3, 4 and 5, since the rule for balancing was chosen on 0, 1 and 2.
"""

import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nanodg import console, evaluate, files, runner, settings
from nanodg.compare import grouping
from nanodg.datasets import benchmarks, mnist
from nanodg.reports import tables
from nanodg.runs import reading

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
    x, y, _, _ = mnist.read(settings.request(settings.Shared(dataset="mnist")))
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


def write_dataset(kind: str, wanted: list[Cell], seed: int, scratch: str, cache: str) -> dict[str, Any]:
    """Writes the images into the scratch folder. Returns the flags that train on them."""
    rng = np.random.default_rng(seed)
    root = Path(scratch, "images")
    flags: dict[str, Any] = dict(dataset=root, target="new", seed=seed, precision="float32")
    flags |= dict(out=Path(scratch, "runs"), cache_dir=cache)
    if kind == "digits":
        write_digits(root, wanted, rng)
        return flags | dict(backbone="digits-small", image_size=28)
    write_photos(root, wanted, rng)
    return flags | dict(preset="frozen")


def train(**flags: Any) -> Record:
    """The plain classifier's config.json and result.json, as one."""
    (folder,) = runner.train("unconditional", **flags)
    return reading.read_json(folder / "config.json") | reading.read_json(folder / "result.json")


def measure(kind: str, name: str, seed: int, cache: str) -> Record:
    wanted = DIGITS[name] if kind == "digits" else PHOTOS[name]
    with tempfile.TemporaryDirectory() as scratch:
        flags = write_dataset(kind, wanted, seed, scratch, cache)
        runs = {"default": train(**flags), "plain": train(**flags, balance_classes=False)}
    record: Record = {"data": f"{kind}, {name}", "seed": seed}
    record |= {column: run["balanced_target_accuracy"] for column, run in runs.items()}
    return record | {key: runs["plain"][key] for key in ("commit", "device")}


def mean(records: list[Record], column: str) -> str:
    return f"{np.mean([record[column] for record in records]):.1f}"


def gain(records: list[Record], column: str, baseline: str) -> str:
    difference, half_width = evaluate.interval([record[column] - record[baseline] for record in records])
    if half_width is None:
        return f"{difference:+.1f}"
    return f"{difference:+.1f} ± {half_width:.1f}"


def summary(records: list[Record]) -> list[list[str]]:
    rows = [["data", "plain", "default", "gain"]]
    for same in grouping.group(records, lambda record: record["data"]):
        rows.append([same[0]["data"], mean(same, "plain"), mean(same, "default"), gain(same, "default", "plain")])
    return rows


def command(
    description: str | None, datasets: Sequence[tuple[str, Any]], seeds: list[int], measure_one: Callable[..., Record]
) -> list[Record]:
    """Reads the flags, and measures each dataset with each seed. all_images.py does that too."""
    parser = console.parser(description)
    parser.add_argument("--seeds", type=int, nargs="+", default=seeds)
    parser.add_argument("--record", type=Path, metavar="FILE", help="write every run's accuracy as JSON")
    parser.add_argument("--cache-dir", help="a cache that may hold PACS's features (default: a temporary one)")
    args = parser.parse_args()
    records = []
    with tempfile.TemporaryDirectory() as cache:
        for (kind, which), seed in product(datasets, args.seeds):
            records.append(measure_one(kind, which, seed, args.cache_dir or cache))
            console.say(json.dumps(records[-1]))
    if args.record:
        files.write_json(args.record, records)
    return records


def main() -> None:
    datasets = [("digits", name) for name in DIGITS] + [("photos", name) for name in PHOTOS]
    print(tables.grid(summary(command(__doc__, datasets, [3, 4, 5], measure))))


if __name__ == "__main__":
    with console.command():
        main()
