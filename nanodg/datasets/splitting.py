"""Splits a benchmark into training, validation and test images, and gives its sources a prior shift."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from nanodg import Error, console
from nanodg.datasets import names
from nanodg.datasets.table import Row

ALWAYS_KEPT = {"train": 2, "validation": 1, "test": 1}  # images of a class in each source, whatever the prior shift


def split(
    rows: list[Row], targets: list[str], validation: float, test: float, by_class: bool, seed: int | None
) -> list[str]:
    """Sorts the source images by a hash of their names, and holds out the first ones of each domain.

    Returns the side of each row: "train", "validation", "test", "target" or "dropped".
    `by_class` takes the shares from each class of each domain. With a `seed`, the order is random.
    """
    sides = _before_the_split(rows, targets)
    in_order = sorted(on(sides, "train"), key=lambda i: rank(rows[i]))
    copy_sets = shuffled(sharing(in_order, lambda i: rows[i].content), seed)  # identical images stay on one side
    cell = [(row.domain, row.label) if by_class else row.domain for row in rows]
    stock = Stock(rows, in_order)
    # A class may have too few images in a domain for both sides. Then validation comes first.
    shares = {"validation": validation, "test": test} if by_class else {"test": test, "validation": validation}
    for side, share in shares.items():
        if share == 0:
            continue
        # DomainNet has its own test images, so its training list gives only the validation images.
        candidates = [same for same in copy_sets if side == "validation" or not any(rows[i].split for i in same)]
        sizes = Counter(cell[i] for copies in candidates for i in copies)
        taken: Counter[Hashable] = Counter()
        for copies in candidates:
            first = copies[0]
            is_short = taken[cell[first]] < max(1, round(share * sizes[cell[first]]))
            if sides[first] == "train" and is_short and stock.take(copies, keep_pairs=by_class):
                taken.update(cell[i] for i in copies)
                move(sides, copies, side)
    return sides


def _before_the_split(rows: list[Row], targets: list[str]) -> list[str]:
    """Sets the target aside, and DomainNet's official test images. Their exact copies are dropped from the sources."""
    sides = ["train"] * len(rows)
    for i, row in enumerate(rows):
        if row.domain in targets:  # DomainNet scores only the test list of a target
            sides[i] = "dropped" if row.split == "train" else "target"
    drop_copies_of_the_target(rows, sides, "+".join(targets))
    keep_the_given_split(rows, sides, sharing(on(sides, "train"), lambda i: rows[i].content))
    return sides


class Stock:
    """The number of training images that each domain, each class, and each class of each domain has left."""

    def __init__(self, rows: list[Row], training: Iterable[int]) -> None:
        self.rows = rows
        self.left = self._count(training)

    def _count(self, chosen: Iterable[int]) -> Counter[tuple[str | None, str | None]]:
        counts: Counter[tuple[str | None, str | None]] = Counter()
        for i in chosen:
            row = self.rows[i]
            counts.update([(row.domain, None), (None, row.label), (row.domain, row.label)])
        return counts

    def take(self, chosen: list[int], keep_pairs: bool) -> bool:
        """Takes these images out of training, unless they are the last of a domain or of a class.

        With `keep_pairs`, each pair of a domain and a class keeps an image too.
        """
        counts = self._count(chosen)
        guarded = [key for key in counts if keep_pairs or None in key]
        if any(counts[key] == self.left[key] for key in guarded):
            return False
        self.left.subtract(counts)
        return True


def rank(row: Row) -> bytes:
    """The order in which images are held out. No seed, layout or machine changes it."""
    name = names.fold(f"{row.domain}/{row.label}/{row.name}")
    return hashlib.sha256(name.encode(errors="surrogatepass")).digest()


def sharing(chosen: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """The rows that have each value of the key. An empty value counts as no value."""
    found = defaultdict(list)
    for i in chosen:
        found[key(i)].append(i)
    return [members for value, members in found.items() if value != ""]


def shuffled(order: list[list[int]], seed: int | None) -> list[list[int]]:
    """In a search, each seed draws its own split."""
    if seed is None:
        return order
    return [order[k] for k in np.random.default_rng([seed, 7]).permutation(len(order))]


def on(sides: list[str], *wanted: str) -> list[int]:
    """The rows on these sides."""
    return [i for i, side in enumerate(sides) if side in wanted]


def move(sides: list[str], chosen: list[int], side: str) -> None:
    for i in chosen:
        sides[i] = side


def drop(sides: list[str], chosen: list[int], what: str) -> None:
    move(sides, chosen, "dropped")
    if chosen:
        console.say(f"dropped {len(chosen):,} {what}")


def drop_copies_of_the_target(rows: list[Row], sides: list[str], target: str) -> None:
    contents = {rows[i].content for i in on(sides, "target")}
    copies = [i for i in on(sides, "train") if rows[i].content in contents]
    drop(sides, copies, f"source images that are copies of images of the target {target}")


def keep_the_given_split(rows: list[Row], sides: list[str], related: list[list[int]]) -> None:
    """Where the data's own split separates related images, the held-out ones stay and the others are dropped."""
    clashes = []
    for members in related:
        given = {rows[i].split for i in members}
        side = next((name for name in ("test", "validation") if name in given), None)
        if side is not None:
            move(sides, members, side)
            clashes += [i for i in members if rows[i].split not in (side, "")]
    drop(sides, clashes, "images that are copies of held-out images, or in a group with one")
    if "train" not in sides:
        raise Error("no source image is left to train on, as all are held out; correct the split or the groups")


def shift_priors(rows: list[Row], sides: list[str], p: float, seed: int) -> list[str]:
    """--prior-shift p: each class has a home among the sources, and elsewhere a share p of its images is dropped."""
    rng = np.random.default_rng([seed, 5])
    cells = defaultdict(list)
    for i in sorted(range(len(rows)), key=lambda i: rank(rows[i])):
        if sides[i] in ALWAYS_KEPT:
            cells[rows[i].domain, rows[i].label, sides[i]].append(i)
    home_of = _homes({(domain, label) for domain, label, side in cells if side == "train"}, rng)
    shifted = list(sides)
    for (domain, label, side), members in sorted(cells.items()):
        shuffled = rng.permutation(members)
        if domain != home_of.get(label):
            kept = max(ALWAYS_KEPT[side], round((1 - p) * len(members)))
            for i in shuffled[kept:]:
                shifted[i] = "dropped"
    return shifted


def _homes(pairs: set[tuple[str, str]], rng: np.random.Generator) -> dict[str, str]:
    """Deals the classes to the sources in a random order. Each goes to the source that has it and the fewest so far."""
    sources = sorted({domain for domain, _ in pairs})
    classes = sorted({label for _, label in pairs})
    if len(sources) < 2:
        raise Error(f"--prior-shift needs two source domains or more, and there is only {sources[0]}; leave it out")
    sources = [sources[m] for m in rng.permutation(len(sources))]
    home_of: dict[str, str] = {}
    dealt: Counter[str] = Counter()
    for j in rng.permutation(len(classes)):
        holders = [domain for domain in sources if (domain, classes[j]) in pairs]
        home = min(holders, key=lambda domain: dealt[domain])
        home_of[classes[j]] = home
        dealt[home] += 1
    return home_of
