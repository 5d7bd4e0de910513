import csv
import functools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import forking
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from nanodg import console, settings, supervisor
from nanodg.datasets.table import Row
from nanodg.own import dealing, decoder, estimates, look_alikes
from nanodg.reports import closing
from nanodg.runs import opening, registry
from nanodg.training import loading

ROOT = Path(__file__).resolve().parents[1]
REAL = os.environ.get("NANODG_DATA") and Path(os.environ["NANODG_DATA"]).resolve()
SHALLOW = [method for method, file in registry.methods().items() if file == "shallow"]
ADAPTING = [method for method, file in registry.methods().items() if file == "adaptation"]
DEEP = [method for method in registry.methods() if method not in SHALLOW]
SITES = ("day", "dusk", "night")
SMALL = ["--image-size", "16", "--backbone", "digits-small", "--target", "none"]
KINDS_OF_LOOP = ["unconditional", "conditional", "context", "ciddg", "irm", "dann", "mcd", "svm"]


def result(folder):
    return json.loads((folder / "result.json").read_text())


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def same_weights(a, b):
    return (a / "model.safetensors").read_bytes() == (b / "model.safetensors").read_bytes()


def resolve(method="conditional", **flags):
    module = registry.module(registry.methods()[method])
    return settings.resolve(module, {"method": method} | flags)[0]


def build(method, classes=10, domains=3, **flags):
    torch.manual_seed(0)
    return registry.module(registry.methods()[method]).build(resolve(method, **flags), classes, domains)


def load(dataset, target, **flags):
    return loading.load(resolve(dataset=str(dataset), target=target, **{"image_size": 8} | flags))


def decode(items, size, scaling="each"):
    return decoder.Decoder(size, scaling).decode_all(items)


def closing_table(folder):
    s = opening.load(folder).settings
    return closing.table([folder], loading.dataset(s), s.method, {})


def rows_and_looks(rows, photo_of=None):
    """For rows without pixels. `photo_of` says which contents look alike."""
    looks = look_alikes.Looks.__new__(look_alikes.Looks)
    looks.photo_of = {row.content: row.content for row in rows} | (photo_of or {})
    return rows, looks


def deal(rows, targets=(), photo_of=None, **flags):
    """The sides of a user's own rows."""
    s = settings.Shared(dataset="mine", **{"look_alikes": "drop"} | flags)
    return dealing.split(*rows_and_looks(rows, photo_of), list(targets), s)[0]


def unrelated(n):
    """The trials of images that have nothing to do with each other."""
    return np.stack([np.arange(n)] * 2, 1)


def python(*words, check=True, cold=False, **options):
    """Runs a script, or -c or -m, in a new process. With `cold`, Python really starts from nothing."""
    run = subprocess.run if cold or not forking.CAN_FORK else forking.run
    done = run([sys.executable, *map(str, words)], capture_output=True, encoding="utf-8", **options)
    assert not check or done.returncode == 0, done.stderr
    return done


def clone_of_the_code():
    """A copy that a test may edit."""
    shutil.copytree(ROOT / "nanodg", "clone/nanodg", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "tools", "clone/tools")
    for path in [
        *ROOT.glob("*.py"),
        *(ROOT / name for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE")),
    ]:
        shutil.copy(path, "clone")
    return Path("clone").resolve()


def edit(path, old, new):
    text = Path(path).read_text("utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new), "utf-8")


def picture(seed, label=0, domain=0, size=16):
    """Noise, with a bright stripe that tells the class and a tint that tells the domain."""
    pixels = np.random.default_rng(seed).integers(0, 100, (size, size, 3), dtype=np.uint8)
    pixels[4 * label % size :][:4] += 120
    pixels[..., domain % 3] += 30
    return Image.fromarray(pixels)


def tree(root, domains=("a", "b", "c"), classes=("cat", "dog"), n=10, seed=0):
    for m, domain in enumerate(domains):
        for j, name in enumerate(classes):
            (root / domain / name).mkdir(parents=True, exist_ok=True)
            for k in range(n):
                picture([seed, m, j, k], j, m).save(root / domain / name / f"{j}-{k}.png")
    return root


def own(root, target="c", **flags):
    """The flags for a folder made by `tree`."""
    return dict(dataset=root, target=target, image_size=16, head_lr=1) | flags


def small_weights(path, seed=0):
    """Random weights for timm's smallest transformer, test_vit."""
    import timm

    torch.manual_seed(seed)
    torch.save(timm.create_model("test_vit.r160_in1k").state_dict(), path)
    return str(path)


def interval(is_right, trials):
    return estimates.rates(is_right, np.zeros(len(trials), int), np.stack([trials] * 2, 1))[0].interval()


def rows_of(n, domain="a", label="x", **fields):
    rows = [Row(f"{k}", domain, label, f"{k}.jpg", content=f"{domain}{label}{k}")._replace(**fields) for k in range(n)]
    return rows


def saved_split(folder):
    with open(folder / "split.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read(words):
    """The rows and the classes that a command's flags give."""
    flags = vars(settings.parser([settings.Shared], ()).parse_args(words))
    splits = loading.load(settings.from_dict(settings.Shared, flags))
    return [row for row, _ in splits.assignments], splits.classes


def offered(call, words):
    """The commands in the message that `call(words)` stops with, as a shell would split them."""
    with pytest.raises(console.Ask) as question:
        call(words)
    lines = question.value.with_command(["script", *words]).splitlines()
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("  script ")]
    assert len(commands) == len(question.value.offers) > 0
    return commands


@functools.cache
def sizes_of(seed):
    """(sites, classes). Pairs may be missing, tiny or huge, and a site may have one class."""
    rng = np.random.default_rng(seed)
    shape = round(30 ** rng.random()), round(2 * 25 ** rng.random())
    typical = rng.choice([1, 3, 8, 30]) if np.prod(shape) < 60 else rng.choice([1, 3])
    sizes = np.ceil(typical * rng.lognormal(0, rng.choice([0, 0.5, 1.2]), shape)).astype(int)
    sizes[rng.random(shape) < rng.choice([0, 0.3, 0.8])] = 0
    if rng.random() < 0.3:
        sizes[rng.integers(shape[0]), rng.integers(shape[1])] = 400
    for j in np.flatnonzero(sizes.sum(0) == 0):
        sizes[rng.integers(shape[0]), j] = typical
    return sizes[sizes.any(1)]


def interrupt(monkeypatch, train, method, step, number=signal.SIGTERM, where="before_batch", **flags):
    """Sends a signal at the start of a step, or of the evaluation after it."""
    original = getattr(supervisor.Supervisor, where)

    def signalled(run, *args):
        if run.done == step:
            signal.raise_signal(number)
        return original(run, *args)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(supervisor.Supervisor, where, signalled)
        train(method, **flags)
    assert stop.value.code == 128 + number


def fill(root, classes, make, sites=SITES, n=12, suffix="png"):
    rng = np.random.default_rng(0)
    for site in sites:
        for name in classes:
            Path(root, site, name).mkdir(parents=True, exist_ok=True)
            for k in range(n):
                make(rng, site, name).save(Path(root, site, name, f"{k}.{suffix}"))
    return Path(root)


def run_the_docs_snippet(path):
    text = (ROOT / "docs" / "running.md").read_text("utf-8")
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if "classes.json" in block]
    names = {"print": lambda label: names.update(label=label)}
    exec(code.replace("photo.jpg", path).replace("126", "16"), names)
    return names


def outcomes(dataset):
    """The number of images and the classes, for each command offered."""
    found = [read(words) for words in offered(read, ["--dataset", str(dataset), *SMALL])]
    return [(len(rows), classes) for rows, classes in found]
