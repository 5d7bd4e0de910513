"""The datasets: what their domains are, and how they are split.

The two papers' digit sets are built here, from MNIST or from the small digits that scikit-learn bundles.
Images on disk are read into a table and split by nanodg/sources, and nanodg/batches.py turns a split into batches.

As a script, it fetches a dataset and the pretrained weights ahead, for machines without internet:

    python data.py --dataset pacs
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanodg import Error, augment, console, registry, settings, summary, weights
from nanodg.batches import TEST, TRAIN, VALIDATION, Domain, Index, Split, Splits
from nanodg.sources import benchmarks, catalogue, folders, names, splitting, spreadsheet, table

DIGIT_DOMAINS = {
    "transformed": ["rotated", "blurred", "inverted", "mirrored", "clean"],  # Monteiro et al., section 5
    "rotated": ["0", "30", "60", "90"],  # Li et al., section 5.1
    # These two are in neither paper. Circle was designed to favour conditioning, and painted to favour CIDDG.
    "circle": ["0", "45", "90", "135", "180", "225", "270", "315", "200"],
    "painted": ["palette-1", "palette-2", "palette-3", "palette-4"],
}
DEFAULT_TARGETS = {"transformed": "clean", "circle": "200", "painted": "palette-4"}  # these are never trained on
COLOURS = [
    (1.0, 0.0, 0.0),
    (0.0, 1.0, 0.0),
    (0.0, 0.0, 1.0),
    (1.0, 1.0, 0.0),
    (1.0, 0.0, 1.0),
    (0.0, 1.0, 1.0),
    (1.0, 1.0, 1.0),
    (1.0, 0.5, 0.0),
    (0.5, 0.0, 1.0),
    (0.0, 1.0, 0.5),
]


# The digit sets


def transform(x: Tensor, domain: str) -> Tensor:
    """Digits as they look in a domain. x: (N, 1, 28, 28) in [0, 1]. Angles run anticlockwise."""
    from torchvision.transforms.v2 import InterpolationMode, functional

    if domain.isdecimal():  # Li et al.'s Figure 2. Around the whole circle, a 6 and a 9 differ only by the domain.
        return functional.rotate(x, int(domain), InterpolationMode.BILINEAR)
    # Monteiro et al.'s Figure 1, with the values of their notebook
    if domain == "rotated":
        return functional.rotate(x, 60, InterpolationMode.NEAREST)
    if domain == "blurred":
        return augment.blur(x, before=3, after=4)
    if domain == "inverted":
        return 1 - x
    if domain == "mirrored":
        return x.flip(3)
    return x


def paint(x: Tensor, y: Index, domain: str) -> Tensor:
    """Gives each class a colour, in the domain's own order. Colour tells the class in a domain, but not in the next."""
    number = DIGIT_DOMAINS["painted"].index(domain)
    palette = torch.tensor(COLOURS)[np.random.default_rng(number).permutation(10)]
    return x * palette[y].view(-1, 3, 1, 1)


class Digits(NamedTuple):
    x: Tensor  # (N, 1, 28, 28) in [0, 1]
    y: Index
    train_size: int  # the images after these are the test images
    fingerprint: str


def load_digits(s: settings.Shared) -> Digits:
    """The digits before any transformation: MNIST, or scikit-learn's, which need no download."""
    if s.dataset.endswith("mnist"):
        train_x, train_y, test_x, test_y = benchmarks.mnist(s)
        pixels = np.concatenate([train_x, test_x])
        y = np.concatenate([train_y, test_y]).astype(np.int64)
        x = torch.from_numpy(pixels)[:, None] / 255
        return Digits(x, y, len(train_x), _hash(pixels.tobytes() + y.tobytes()))
    from sklearn import datasets

    bundled = datasets.load_digits()
    y = bundled.target.astype(np.int64)
    x = torch.from_numpy(bundled.images).float()[:, None] / 16
    x = F.interpolate(x, size=20, mode="bilinear")
    x = F.pad(x, (4, 4, 4, 4))  # MNIST has this margin too
    # The labels stand in for the pixels in the fingerprint, since resizing rounds differently on some processors.
    return Digits(x, y, len(x) * 4 // 5, _hash(y.tobytes() + y.tobytes()))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def digit_domains(s: settings.Shared, digits: Digits, sources: list[str], target: str | None) -> dict[str, Domain]:
    """Gives each source its training, validation and test digits, at random. The target gets all the test images."""
    rng = np.random.default_rng([s.seed, 1])
    held_out = round(digits.train_size * s.validation)
    shuffled = rng.permutation(digits.train_size)
    train = shuffled[held_out:]
    validation = shuffled[:held_out]
    test = np.arange(digits.train_size, len(digits.x))
    source_of = rng.integers(len(sources), size=len(digits.x))  # each image goes to one source

    def deal(images: Index) -> list[Index]:
        return [images[source_of[images] == m] for m in range(len(sources))]

    if s.family == "rotated":  # Li et al. take a set number of images for each angle and class
        train_counts = rotated_counts(s, rng)
        validation_counts = np.ceil(train_counts * len(validation) / len(train)).astype(int)
        trains = [_take_by_class(train, digits.y, train_counts, name) for name in sources]
        validations = [_take_by_class(validation, digits.y, validation_counts, name) for name in sources]
    elif s.dataset in ("circle-digits", "painted-digits"):  # they are too few to share, so each source has all
        trains = [train] * len(sources)
        validations = [validation] * len(sources)
    else:
        trains = deal(train)
        validations = deal(validation)
    trains = shift_priors(trains, digits.y, s.prior_shift, rng)
    validations = shift_priors(validations, digits.y, s.prior_shift, rng)
    tests = shift_priors(deal(test), digits.y, s.prior_shift, rng)

    result = {}
    for m, name in enumerate(sources):
        result[name] = _digit_domain(digits, name, trains[m], validations[m], tests[m])
    if target is not None:
        nothing = np.arange(0)
        result[target] = _digit_domain(digits, target, nothing, nothing, test)
    return result


def shift_priors(by_source: list[Index], y: Index, p: float, rng: np.random.Generator) -> list[Index]:
    """--prior-shift p: with probability p, an image of class j moves to source j mod C, of the C sources.

    by_source: each source's images. The pooled sources keep their images, and so their class prior.
    """
    C = len(by_source)
    images = np.concatenate(by_source)
    source_of = np.repeat(np.arange(C), [len(own) for own in by_source])
    moves = rng.random(len(images)) < p
    source_of[moves] = y[images[moves]] % C
    return [images[source_of == m] for m in range(C)]


def rotated_counts(s: settings.Shared, rng: np.random.Generator) -> Index:
    """(4 angles, 10 classes): Li et al.'s 80 to 160 training images for each."""
    counts = rng.integers(80, 161, (4, 10))
    if not s.dataset.endswith("mnist"):
        counts //= 2  # the bundled set is small
    return counts


def _take_by_class(pool: Index, y: Index, counts: Index, name: str) -> Index:
    """One angle's images of each class. It starts where the angles before it stopped, so on MNIST they share none."""
    angle = DIGIT_DOMAINS["rotated"].index(name)
    taken = []
    for j in range(10):
        in_class = pool[y[pool] == j]
        start = counts[:angle, j].sum()
        taken.append(np.roll(in_class, -start)[: counts[angle, j]])
    return np.concatenate(taken)


def _digit_domain(digits: Digits, name: str, train: Index, validation: Index, test: Index) -> Domain:
    rows = np.concatenate([train, validation, test])
    parts = np.repeat([TRAIN, VALIDATION, TEST], [len(train), len(validation), len(test)])
    images = torch.cat([transform(chunk, name) for chunk in digits.x[rows].split(2048)])
    if name in DIGIT_DOMAINS["painted"]:
        images = (paint(images, digits.y[rows], name) * 255).round().byte()  # as floats, three channels take 0.7 GB
    return Domain(images.permute(0, 2, 3, 1).numpy(), digits.y[rows], parts)


# Images on disk


def read_table(
    path: str, layout: str | None, exclude: Collection[str] = (), classes: Collection[str] = ()
) -> table.Table:
    """The user's folder or CSV file. `classes` are a trained model's, which help to find a folder's layout."""
    source = Path(path).expanduser()
    if path and source.is_dir():
        return folders.read(source, layout, exclude, classes)
    if not source.is_file():
        raise Error(
            f"unknown dataset {path!r}; choose from {', '.join(settings.DATASETS)}, or give a folder or CSV file"
        )
    if source.suffix.lower() not in spreadsheet.SUFFIXES:
        raise Error(f"{source} is not a folder or a CSV file; save a spreadsheet as CSV, and unpack an archive")
    if layout:
        raise Error(f"--layout is for folders, and {source} is a file; leave the flag out")
    listed = spreadsheet.read(source)
    listed.exclude(exclude)
    return listed


def image_domains(images: table.Decoded, sides: list[str]) -> dict[str, Domain]:
    """`sides` has each row's side of the split. A target's images are its test part."""
    part_of = {"train": TRAIN, "validation": VALIDATION, "test": TEST, "target": TEST, "dropped": -1}
    number_of = {name: j for j, name in enumerate(images.classes)}
    result = {}
    for name, pixels in images.pixels.items():
        result[name] = Domain(pixels, labels=np.full(len(pixels), -1), parts=np.full(len(pixels), -1))
    for row, place, side in zip(images.rows, images.places, sides, strict=True):
        result[row.domain].labels[place] = number_of[row.label]
        result[row.domain].parts[place] = part_of[side]
    return result


# Sources and target


def domain_names(s: settings.Shared) -> list[str]:
    """The domains that are not excluded. It downloads nothing."""
    if s.own_data:
        return read_table(s.dataset, s.layout, s.exclude).domains
    if s.dataset in catalogue.BENCHMARKS:
        return names.without(catalogue.BENCHMARKS[s.dataset].images, s.exclude)
    return names.without(DIGIT_DOMAINS[s.family], s.exclude)


def targets(s: settings.Shared, domains: list[str]) -> list[str | None]:
    """The domains to hold out, one after another. None holds out nothing."""
    if s.target is None:
        if DEFAULT_TARGETS.get(s.family) in domains:
            return [DEFAULT_TARGETS[s.family]]
        return [*domains] if len(domains) > 1 else [None]
    if s.target.lower() == "none" and s.target not in domains:
        return [None]
    if s.target in s.exclude:
        raise Error(f"{s.target} is both --target and --exclude; hold out another domain")
    return [names.choose("--target", s.target, domains)]


class Dataset:
    """What --dataset names. It is read once, and then split for each target."""

    def __init__(self, s: settings.Shared) -> None:
        self.settings = s
        self.name = s.dataset
        self.images: table.Decoded | None = None
        if not s.own_data:
            self.domains = domain_names(s)
            targets(s, self.domains)  # a mistyped --target is refused before any download
        if s.family != "images":
            return
        console.say(f"listing the images of {s.dataset}")
        listed = read_table(s.dataset, s.layout, s.exclude) if s.own_data else benchmarks.read(s)
        self.name = listed.name
        self.domains = listed.domains
        targets(s, self.domains)
        if s.own_data and self.name in settings.DATASETS:  # so that a user's folder is never taken for the benchmark
            self.name += "/"
        self.images = table.decode(listed, s.image_size, settings.cache_folder(s))
        if len(self.images.classes) < 2:
            raise Error(
                f"{listed.source} has readable images of only one class, {self.images.classes[0]!r}; add another"
            )
        if not s.own_data:
            benchmarks.report_differences(s.dataset, self.images.rows, len(self.images.classes))

    def split(self, target: str | None) -> Splits:
        s = self.settings
        others = [name for name in self.domains if name not in (target, DEFAULT_TARGETS.get(s.family))]
        if not others:
            raise Error("no source domain is left to train on; give --target none, or --exclude less")
        if self.images is None:
            digits = load_digits(s)
            domains = digit_domains(s, digits, others, target)
            splits = self._splits(domains, target, list("0123456789"), digits.fingerprint)
            if target is not None:
                splits.unlabelled = _unlabelled(domains[target], np.arange(len(domains[target].labels)), s.image_size)
            return splits
        sides = splitting.split(self.images.rows, target, s)
        domains = image_domains(self.images, sides)
        splits = self._splits(domains, target, self.images.classes, self.images.fingerprint())
        splits.assignments = list(zip(self.images.rows, sides, strict=True))
        splits.empty_classes = self.images.empty_classes
        if target is not None:
            splits.unlabelled = _unlabelled(domains[target], _to_adapt_to(self.images, sides, target), s.image_size)
        return splits

    def _splits(self, domains: dict[str, Domain], target: str | None, classes: list[str], fingerprint: str) -> Splits:
        s = self.settings
        others = [name for name in domains if name != target]
        # The user's own split may keep a whole domain for validation or test. That domain is not a source.
        sources = [name for name in others if (domains[name].parts == TRAIN).any()]

        def part(chosen: list[str], which: int) -> Split:
            rows = [np.flatnonzero(domains[name].parts == which) for name in chosen]
            numbers = [sources.index(name) if name in sources else -1 for name in chosen]
            return Split([domains[name] for name in chosen], rows, s.image_size, numbers)

        sizes = []
        for name, domain in domains.items():
            role = "target" if name == target else "source" if name in sources else "not trained on"
            sizes.append((name, role, [int((domain.parts == which).sum()) for which in (TRAIN, VALIDATION, TEST)]))
        return Splits(
            name=self.name,
            fingerprint=fingerprint,
            classes=classes,
            domains=sources,
            held_out=target,
            all_targets=targets(replace(s, target=None), self.domains),
            train=part(sources, TRAIN),
            validation=part(others, VALIDATION),
            test=part(others, TEST),
            target=None if target is None else part([target], TEST),
            sizes=sizes,
        )


def _to_adapt_to(images: table.Decoded, sides: list[str], target: str) -> Index:
    """The target's images that are not scored, if it has any, as in DomainNet. Otherwise, those that are."""
    own = [i for i, row in enumerate(images.rows) if row.domain == target]
    chosen = [i for i in own if sides[i] == "dropped"] or own
    chosen.sort(key=lambda i: images.rows[i].digest)  # the order of the files would give away their classes
    return np.array([images.places[i] for i in chosen])


def _unlabelled(target: Domain, rows: Index, size: int) -> Split:
    hidden_labels = np.full_like(target.labels, -1)
    return Split([target._replace(labels=hidden_labels)], [rows], size, numbers=[-1])


def load(s: settings.Shared) -> Splits:
    """The splits for the first target that `s` names."""
    dataset = Dataset(s)
    return dataset.split(targets(s, dataset.domains)[0])


def main(argv: Sequence[str] | None = None) -> None:
    parser = settings.parser(settings.Shared, list(registry.methods()), __doc__)
    flags = {"method": "conditional", **vars(parser.parse_args(argv))}
    module, _ = registry.find(flags["method"])  # the method's preset names the weights
    s = settings.resolve(module, flags)
    if s.dataset == "domainnet":
        benchmarks.download_domainnet(s)
    splits = load(replace(s, target=s.target or "none"))
    console.say(summary.before_training(splits, None))
    print(
        f"{splits.name}: {len(splits.train):,} training, {len(splits.validation):,} validation and "
        f"{len(splits.test):,} test images of {len(splits.classes)} classes in {console.join(splits.domains)}"
    )
    if s.weights != "none":
        model = module.build(s, len(splits.classes), len(splits.domains))
        backbone = weights.backbones(model)[0]
        print(f"{s.weights}: {weights.locate(s.weights, backbone.name)}")


if __name__ == "__main__":
    with console.command():
        main()
