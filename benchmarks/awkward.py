"""Do the defaults for your own images lose to plain training? It needs MNIST, PACS and DINOv2's weights.

    python benchmarks/awkward.py --record results/awkward.json

Each dataset is a folder with an awkward mix of sites and classes. It goes through the five commands of docs/data.md,
with ERM and one seed, and the final model is scored on a new site that has equal classes. Plain training has all of
the same images, and --no-balance-classes. A seed draws the images too. The seeds are 3, 4 and 5, since the rule for
balancing was chosen on 0, 1 and 2.
"""

import csv
import io
import json
import os
import shlex
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import chdir, redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nanodg import baselines, console, data, evaluate, files, predict, runner, settings, sweep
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


KINDS = {"4": 300, "2": 120, "3": 90, "0": 60, "9": 30}  # 4 is the class `ok`, and the others are kinds of `defect`
DIGITS = {
    "sites with one class": [("hospital", "9", 1500), ("hospital", "4", 150), *cells(numbered("clinic", 10), "4", 150)],
    "a rare class": cells("ab", "35", 700) + cells("ab", "8", 20),
    "one huge site": cells(["huge"], "358", 1000) + cells(numbered("tiny", 5), "358", 4),
    "many tiny pairs": cells(numbered("site", 20), "0123456789", 3),
    "a strong prior shift": shifted(["dark", "grey", "bright"], "358", 1000, 20),
    "kinds in the names": [(site, kind, count) for site in "abc" for kind, count in KINDS.items()],
}
PHOTOS = {
    "a tiny set": cells(PACS_SITES, PACS_CLASSES, 4),
    "a rare class": cells(PACS_SITES, PACS_CLASSES[1:], 40) + cells(PACS_SITES, PACS_CLASSES[:1], 3),
    "one huge site": cells(["photo"], PACS_CLASSES, 150) + cells(["art_painting", "sketch"], PACS_CLASSES, 3),
    "a strong prior shift": shifted(PACS_SITES, PACS_CLASSES, 80, 3),
    "a mistyped label": cells(PACS_SITES, PACS_CLASSES, 12),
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
    """ERM's config.json and result.json, as one."""
    (folder,) = runner.train("unconditional", **flags)
    return reading.read_json(folder / "config.json") | reading.read_json(folder / "result.json")


def name_the_kinds(root: Path) -> None:
    """From a/9/0.png to a/defect/kind9_0.png."""
    for path in list(root.glob("*/*/*.png")):
        label = "ok" if path.parent.name == "4" else "defect"
        os.renames(path, path.parents[1] / label / f"kind{path.parent.name}_{path.name}")


def mistype_a_label(root: Path) -> None:
    path = min((root / "photo" / "horse").iterdir())
    os.renames(path, root / "photo" / "hrose" / path.name)


def printed(main: Callable[[list[str]], None], *words: object) -> list[str]:
    """The lines that a command prints."""
    with redirect_stdout(io.StringIO()) as output:
        main([str(word) for word in words])
    return output.getvalue().splitlines()


def score(run: Path, site: Path, cache: str) -> float:
    lines = printed(evaluate.main, run, "--on", site, "--format", "csv", "--cache-dir", cache)
    return float(next(csv.DictReader(lines))["balanced accuracy"])


def five_commands(flags: dict[str, Any], new_site: Path) -> float | None:
    """The final model's balanced accuracy, or None if the sweep recommends no model."""
    words = settings.words(flags)
    printed(data.main, *words)
    last_line = printed(sweep.main, *words, "--methods", "erm")[-1]
    if "--target none" not in last_line:
        return None
    ending = printed(partial(runner.main, baselines.__name__), *shlex.split(last_line)[2:])
    final = Path(ending[-1].removeprefix("run: "))
    printed(predict.main, final, "--export", "model.pt2")
    return score(final, new_site, flags["cache_dir"])


def measure(kind: str, name: str, seed: int, cache: str) -> Record:
    wanted = DIGITS[name] if kind == "digits" else PHOTOS[name]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        flags = write_dataset(kind, wanted, seed, scratch, cache)
        if name == "kinds in the names":
            name_the_kinds(flags["dataset"])
        if name == "a mistyped label":
            mistype_a_label(flags["dataset"])
        new_site = (flags["dataset"] / flags.pop("target")).rename("new")
        (plain,) = runner.train("erm", **flags, target="none", validation=0, test=0, balance_classes=False)
        record: Record = {"data": f"{kind}, {name}", "seed": seed}
        record |= {"plain": score(plain, new_site, cache), "default": five_commands(flags, new_site)}
        config = reading.read_json(plain / "config.json")
    return record | {key: config[key] for key in ("commit", "device")}


def mean(records: list[Record], column: str) -> str:
    return f"{np.mean([record[column] for record in records]):.1f}"


def gain(records: list[Record], column: str, baseline: str) -> str:
    difference, half_width = evaluate.interval([record[column] - record[baseline] for record in records])
    if half_width is None:
        return f"{difference:+.1f}"
    return f"{difference:+.1f} ± {half_width:.1f}"


def summary(records: list[Record]) -> list[list[str]]:
    rows = [["data", "plain", "final model", "gain", "sweeps that gave a model"]]
    for same in grouping.group(records, lambda record: record["data"]):
        with_a_model = [record for record in same if record["default"] is not None]
        figures = ["none", "none"]
        if with_a_model:
            figures = [mean(with_a_model, "default"), gain(with_a_model, "default", "plain")]
        rows.append([same[0]["data"], mean(same, "plain"), *figures, f"{len(with_a_model)} of {len(same)}"])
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
