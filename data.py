"""The datasets: what their domains are, and how they are split.

The two papers' digit sets are built here, from MNIST or from the small digits that scikit-learn bundles.
nanodg/datasets reads and splits the benchmarks, and nanodg/own a user's own images.

As a script, it shows what a run would read, and saves a sheet of sample images. It also fetches the dataset and the
pretrained weights, for machines without internet:

    python data.py --dataset pacs
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nanodg import console, files
from nanodg.datasets import data_root, mnist

Index = NDArray[np.int64]
TRAIN, VALIDATION, TEST = range(3)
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


# How a digit looks in a domain. x: (N, 1, 28, 28) in [0, 1], and y: (N,), the classes.


def turn(x: Tensor, y: Index, domain: str) -> Tensor:
    """Li et al.'s Figure 2, anticlockwise. The domain's name is the angle in degrees."""
    from torchvision.transforms.v2 import InterpolationMode, functional

    return functional.rotate(x, int(domain), InterpolationMode.BILINEAR)


def turn_clockwise(x: Tensor, y: Index, domain: str) -> Tensor:
    """--clockwise. The paper names no direction, and it matters, because handwriting slants to the right."""
    return turn(x, y, str(-int(domain)))


def transform(x: Tensor, y: Index, domain: str) -> Tensor:
    """Monteiro et al.'s Figure 1, with the values of their notebook."""
    from torchvision.transforms.v2 import InterpolationMode, functional

    if domain == "rotated":
        return functional.rotate(x, 60, InterpolationMode.NEAREST)
    if domain == "blurred":
        return blur(x, before=3, after=4)
    if domain == "inverted":
        return 1 - x
    if domain == "mirrored":
        return x.flip(3)
    return x


def blur(x: Tensor, before: int = 3, after: int = 3) -> Tensor:
    """A Gaussian blur of width 1, with taps from -before to after, and reflected edges. x: (B, C, H, W)."""
    offsets = torch.arange(-before, after + 1, device=x.device)
    taps = (-(offsets**2) / 2).softmax(0)

    def matrix(n: int) -> Tensor:
        """The filter along one axis. A matrix product is faster than a convolution with one channel."""
        padded = F.pad(torch.eye(n, device=x.device), (before, after), mode="reflect")
        return (padded.unfold(1, len(taps), 1) * taps).sum(2)

    return matrix(x.shape[2]).T @ x @ matrix(x.shape[3])


def paint(x: Tensor, y: Index, domain: str) -> Tensor:
    """Each domain colours the classes in its own way. So colour predicts the class there, but not in a new domain."""
    number = int(domain.removeprefix("palette-")) - 1
    palette = torch.tensor(COLOURS)[np.random.default_rng(number).permutation(10)]
    return (x * palette[y].view(-1, 3, 1, 1) * 255).round().byte()  # as floats, three channels take 0.7 GB


class DigitSet(NamedTuple):
    domains: list[str]
    target: str | None  # it is never a source; with None, each domain is held out in turn
    transform: Callable[[Tensor, Index, str], Tensor]  # it returns floats in [0, 1], or bytes
    recipe: str  # a key of recipes.DIGITS
    deal: str = "shares"  # a source gets a random share of the images, or "all" of them, or Li et al.'s "counts"
    labels: Callable[[Index], Index] | None = None  # from the digits to other classes, numbered from 0


MONTEIRO = DigitSet(["rotated", "blurred", "inverted", "mirrored", "clean"], "clean", transform, "transformed")
LI = DigitSet(["0", "30", "60", "90"], None, turn, "rotated", deal="counts")
# These two are in neither paper. Circle was designed to favour conditioning, and painted to favour CIDDG.
CIRCLE = DigitSet(["0", "45", "90", "135", "180", "225", "270", "315", "200"], "200", turn, "dense")
PAINTED = DigitSet(["palette-1", "palette-2", "palette-3", "palette-4"], "palette-4", paint, "dense")
# A name that ends in "digits" gets the bundled digits, which need no download. Any other gets MNIST.
DIGIT_SETS: dict[str, DigitSet] = {
    "mnist": MONTEIRO,
    "digits": MONTEIRO,
    "rotated-mnist": LI,
    "rotated-digits": LI,
    "circle-mnist": CIRCLE,
    "circle-digits": CIRCLE._replace(deal="all"),  # they are too few to share
    "painted-mnist": PAINTED,
    "painted-digits": PAINTED._replace(deal="all"),
}


class Domain(NamedTuple):
    """One domain's images, split."""

    images: NDArray[Any]  # (N, H, W, C): bytes, or floats in [0, 1]
    labels: NDArray[np.int64]
    parts: NDArray[np.int64]  # TRAIN, VALIDATION or TEST for each image, or -1 to leave it out
    contents: NDArray[Any] | None = None  # for image files, a hash of each one's pixels


class Digits(NamedTuple):
    x: Tensor  # (N, 1, 28, 28) in [0, 1]
    y: Index
    train_size: int  # the images after these are the test images
    fingerprint: str


def load_digits(wanted: data_root.Request) -> Digits:
    """The digits before any transformation: MNIST, or scikit-learn's, which need no download."""
    if not wanted.dataset.endswith("digits"):
        train_x, train_y, test_x, test_y = mnist.read(wanted)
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


def digit_domains(s: Any, digits: Digits, sources: list[str], targets: list[str]) -> dict[str, Domain]:
    """Gives each source its training, validation and test digits, at random. A target gets all the test images."""
    digit_set = DIGIT_SETS[s.dataset]
    if s.clockwise:
        digit_set = digit_set._replace(transform=turn_clockwise)
    if digit_set.labels is not None:
        digits = digits._replace(y=np.asarray(digit_set.labels(digits.y), np.int64))
    rng = np.random.default_rng([s.seed, 1])
    held_out = round(digits.train_size * s.validation)
    shuffled = rng.permutation(digits.train_size)
    train = shuffled[held_out:]
    validation = shuffled[:held_out]
    test = np.arange(digits.train_size, len(digits.x))
    source_of = rng.integers(len(sources), size=len(digits.x))

    def shares(images: Index) -> list[Index]:
        return [images[source_of[images] == m] for m in range(len(sources))]

    if digit_set.deal == "counts":  # Li et al. take 80 to 160 training images for each angle and class
        counts = rng.integers(80, 161, (len(digit_set.domains), 10))
        if s.dataset.endswith("digits"):
            counts //= 2  # the bundled set is small
        validation_counts = np.ceil(counts * len(validation) / len(train)).astype(int)
        angles = [digit_set.domains.index(name) for name in sources]
        trains = [_take_by_class(train, digits.y, counts, angle) for angle in angles]
        validations = [_take_by_class(validation, digits.y, validation_counts, angle) for angle in angles]
    elif digit_set.deal == "all":
        trains = [train] * len(sources)
        validations = [validation] * len(sources)
    else:
        trains = shares(train)
        validations = shares(validation)
    trains = shift_priors(trains, digits.y, s.prior_shift, rng)
    validations = shift_priors(validations, digits.y, s.prior_shift, rng)
    tests = shift_priors(shares(test), digits.y, s.prior_shift, rng)

    def domain(name: str, train: Index, validation: Index, test: Index) -> Domain:
        rows = np.concatenate([train, validation, test])
        parts = np.repeat([TRAIN, VALIDATION, TEST], [len(train), len(validation), len(test)])
        chunks = np.split(rows, range(2048, len(rows), 2048))
        images = torch.cat([digit_set.transform(digits.x[chunk], digits.y[chunk], name) for chunk in chunks])
        return Domain(images.permute(0, 2, 3, 1).numpy(), digits.y[rows], parts)

    result = {name: domain(name, trains[m], validations[m], tests[m]) for m, name in enumerate(sources)}
    nothing = np.arange(0)
    for name in targets:
        result[name] = domain(name, nothing, nothing, test)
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


def _take_by_class(pool: Index, y: Index, counts: Index, angle: int) -> Index:
    """One angle's images of each class. It starts where the angles before it stopped, so on MNIST they share none."""
    taken = []
    for j in range(10):
        in_class = pool[y[pool] == j]
        start = counts[:angle, j].sum()
        taken.append(np.roll(in_class, -start)[: counts[angle, j]])
    return np.concatenate(taken)


def main(argv: Sequence[str] | None = None) -> None:
    from nanodg import settings  # these come after data.py, so only the command imports them
    from nanodg.backbones import frozen, weights
    from nanodg.datasets import benchmarks
    from nanodg.reports import overview, samples
    from nanodg.runs import registry
    from nanodg.training import loading

    parser = settings.parser([settings.Shared], list(registry.methods()), __doc__)
    flags = {"method": "conditional", **settings.parse(parser, settings.Shared, argv)}
    module, _ = registry.find(flags["method"])  # the method's preset names the weights
    s, _ = settings.resolve(module, flags)
    if s.dataset == "domainnet":
        benchmarks.download_domainnet(settings.request(s))
    splits = loading.load(replace(s, target=s.target or ""))
    console.say(overview.of_data(splits, None))
    training, validation, test = np.sum([counts for _, _, counts in splits.sizes], 0)
    print(
        f"{splits.name}: {training:,} training, {validation:,} validation and "
        f"{test:,} test images of {len(splits.classes)} classes in {console.join(splits.domains)}"
    )
    sheet = files.folder("--out", s.out) / files.safe_name(splits.name) / "samples.png"
    print(f"samples: {console.join(samples.draw(splits, sheet), 2)}")
    if s.weights != "none" and not s.backbone.endswith(".py"):
        model = module.build(s, len(splits.classes), len(splits.domains))
        name = frozen.backbone_names(model)[0]
        print(f"{s.weights}: {weights.locate(s.weights, name, weights.offline_remedy(s.backbone, name))}")


if __name__ == "__main__":
    with console.command():
        main()
