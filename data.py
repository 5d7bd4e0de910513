"""The datasets: what their domains are, and how they are split.

The two papers' digit sets are built here, from MNIST or from the small digits that scikit-learn bundles.
Images on disk are read by nanodg/sources, and nanodg/batches.py turns a split into batches.

As a script, it fetches a dataset and the pretrained weights ahead, for machines without internet:

    python data.py --dataset pacs
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanodg import Error, augment, console, registry, settings, weights
from nanodg.batches import TEST, TRAIN, VALIDATION, Domain, Index, Split
from nanodg.batches import Batch as Batch
from nanodg.sources import catalogue, domains, folders

DIGIT_DOMAINS = {
    "transformed": ["rotated", "blurred", "inverted", "mirrored", "clean"],  # Monteiro et al., section 5
    "rotated": ["0", "30", "60", "90"],  # Li et al., section 5.1
    # These two are in neither paper. They were designed so that each paper's idea wins on one and fails on the other.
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
        train_x, train_y, test_x, test_y = folders.mnist(s)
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
    """Shares the digits among the sources, at random. The target gets all the test images."""
    rng = np.random.default_rng([s.seed, 1])
    held_out = round(digits.train_size * s.validation)
    shuffled = rng.permutation(digits.train_size)
    train = shuffled[held_out:]
    validation = shuffled[:held_out]
    test = np.arange(digits.train_size, len(digits.x))
    source_of = rng.integers(len(sources), size=len(digits.x))  # each image goes to one source

    result = {}
    if s.family == "rotated":  # Li et al. take a set number of images for each angle and class
        train_counts = rotated_counts(s, sources, rng)
        validation_counts = np.ceil(train_counts * len(validation) / len(train)).astype(int)
    for m, name in enumerate(sources):
        if s.family == "rotated":
            own_train = _take_by_class(train, digits.y, train_counts, name)
            own_validation = _take_by_class(validation, digits.y, validation_counts, name)
        elif s.dataset in ("circle-digits", "painted-digits"):  # they are too few to share, so each source has all
            own_train = train
            own_validation = validation
        else:
            own_train = train[source_of[train] == m]
            own_validation = validation[source_of[validation] == m]
        result[name] = _digit_domain(digits, name, own_train, own_validation, test[source_of[test] == m])
    if target is not None:
        nothing = np.arange(0)
        result[target] = _digit_domain(digits, target, nothing, nothing, test)
    return result


def rotated_counts(s: settings.Shared, sources: list[str], rng: np.random.Generator) -> Index:
    """(4 angles, 10 classes): Li et al.'s 80 to 160 training images for each.

    With --prior-shift p, a share p of each class's images moves to one source, which is then said to favour it.
    """
    counts = rng.integers(80, 161, (4, 10))
    if not s.dataset.endswith("mnist"):
        counts //= 2  # the bundled set is small
    for m, name in enumerate(sources):
        favoured = np.arange(10) % len(sources) == m
        # Every source keeps 1 - p of a class. The source that favours it also gets every source's p.
        factor = 1 - s.prior_shift + s.prior_shift * len(sources) * favoured
        angle = DIGIT_DOMAINS["rotated"].index(name)
        counts[angle] = (counts[angle] * factor).round()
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


# Sources and target


def domain_names(s: settings.Shared) -> list[str]:
    """The domains that are not excluded. It downloads nothing."""
    if s.dataset in settings.DIGIT_SETS:
        return folders.kept(s, DIGIT_DOMAINS[s.family])
    if s.dataset in catalogue.BENCHMARKS:
        return folders.kept(s, catalogue.BENCHMARKS[s.dataset].images)
    return list(folders.scan(s))


def targets(s: settings.Shared, names: list[str]) -> list[str | None]:
    """The domains to hold out, one after another. None holds out nothing."""
    if s.target is None:
        if DEFAULT_TARGETS.get(s.family) in names:
            return [DEFAULT_TARGETS[s.family]]
        return [*names] if len(names) > 1 else [None]
    if s.target.lower() == "none" and s.target not in names:
        return [None]
    if s.target in s.exclude:
        raise Error(f"{s.target} is both --target and --exclude; hold out another domain")
    return [folders.choose("--target", s.target, names)]


@dataclass
class Splits:
    """The data of one run. Only the labels of `train` are trained on, and only `validation` selects a checkpoint."""

    name: str
    fingerprint: str  # a hash of the images and labels
    classes: list[str]
    domains: list[str]  # the sources
    held_out: str | None  # the target's name
    all_targets: list[str | None]  # the targets of a full row of results
    train: Split
    validation: Split
    test: Split  # source images that give the in-domain accuracy
    target: Split | None = None
    unlabelled: Split | None = None  # what an adaptation method may see of the target

    @property
    def counts(self) -> Tensor:
        """(source domains, classes): the number of training images."""
        counts = np.zeros((len(self.domains), len(self.classes)), np.int64)
        np.add.at(counts, (self.train.d, self.train.y), 1)
        return torch.from_numpy(counts)


class Dataset:
    """What --dataset names. Its files are listed once, and it is then split for each target."""

    def __init__(self, s: settings.Shared) -> None:
        self.settings = s
        self.name = s.dataset
        if s.dataset in settings.DATASETS:
            self.domains = domain_names(s)
            targets(s, self.domains)  # a mistyped --target is refused before any download
        else:
            self.name = Path(s.dataset).expanduser().resolve().name
            if self.name in settings.DATASETS:  # so that a user's folder is never taken for the benchmark
                self.name += "/"
        if s.family == "images":
            console.say(f"listing the images of {s.dataset}")
            self.folders = folders.scan(s)
            self.domains = list(self.folders)

    def split(self, target: str | None) -> Splits:
        s = self.settings
        sources = [name for name in self.domains if name not in (target, DEFAULT_TARGETS.get(s.family))]
        if not sources:
            raise Error("no source domain is left to train on; give --target none, or --exclude less")
        digests: list[str] = []
        if s.family == "images":
            loaded, classes, fingerprint, digests = domains.load(s, self.folders, target)
        else:
            digits = load_digits(s)
            loaded = digit_domains(s, digits, sources, target)
            classes = list("0123456789")
            fingerprint = digits.fingerprint

        def part(names: list[str], which: int) -> Split:
            members = [loaded[name] for name in names]
            rows = [np.flatnonzero(domain.parts == which) for domain in members]
            return Split(members, rows, s.image_size, is_source=target not in names)

        splits = Splits(
            name=self.name,
            fingerprint=fingerprint,
            classes=classes,
            domains=sources,
            held_out=target,
            all_targets=targets(replace(s, target=None), self.domains),
            train=part(sources, TRAIN),
            validation=part(sources, VALIDATION),
            test=part(sources, TEST),
        )
        if target is not None:
            splits.target = part([target], TEST)
            splits.unlabelled = _unlabelled(loaded[target], digests, s.image_size)
        return splits


def _unlabelled(target: Domain, digests: list[str], size: int) -> Split:
    """The target's training list where it has one, as in DomainNet. Otherwise, the images that it is scored on."""
    rows = np.flatnonzero(target.parts == TRAIN)
    if len(rows) == 0:
        rows = np.flatnonzero(target.parts == TEST)
    if digests:  # sorted by content, because the order of the files would give away their classes
        rows = np.array(sorted(rows, key=lambda row: digests[row]))
    hidden_labels = np.full_like(target.labels, -1)
    return Split([target._replace(labels=hidden_labels)], [rows], size, is_source=False)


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
        folders.download_domainnet(s)
    splits = load(replace(s, target=s.target or "none"))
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
