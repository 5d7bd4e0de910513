"""Splits a table into training, validation and test images, so that nothing leaks from one side to another.

Images that must stay together form a unit: the copies of a photo, and the images of a group. Units are ranked by a
hash of their names, so no seed, layout or machine changes the split.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from nanodg import Error, console
from nanodg.console import Ask, Offer
from nanodg.sources import names
from nanodg.sources.table import Row

Unit = list[int]  # positions in the table
ALWAYS_KEPT = {"train": 2, "validation": 1, "test": 1}  # images of a class in each source, whatever the prior shift


class Rules(NamedTuple):
    validation: float  # the share of the sources that is held out for it
    test: float
    by_pair: bool  # these are shares of each pair of domain and class, and otherwise of each domain
    own_data: bool
    shared_groups: bool = False  # the target's groups may be trained on


def split(rows: list[Row], target: str | None, rules: Rules) -> list[str]:
    """The side of each row: "train", "validation", "test", "target" or "dropped"."""
    sides = []
    for row in rows:
        if row.domain != target:
            sides.append("train")
        else:  # DomainNet scores only the test list of a target
            sides.append("target" if rules.own_data or row.split != "train" else "dropped")
    _drop_what_the_target_has(rows, sides, target, rules.shared_groups)
    _drop_what_many_groups_have(rows, sides)
    free = []
    clashes = 0
    for unit in _units(rows, [i for i, side in enumerate(sides) if side == "train"]):
        # The data's own split is kept. Where it parts a unit, the held-out side wins and the rest is dropped.
        given = {rows[i].split for i in unit}
        side = next((name for name in ("test", "validation") if name in given), None)
        if side is None:
            free.append(unit)
            continue
        for i in unit:
            sides[i] = side if rows[i].split in (side, "") else "dropped"
            clashes += sides[i] == "dropped"
    if clashes:
        console.say(f"dropped {clashes:,} images that are copies of held-out images, or in a group with one")
    if not free:
        raise Error("no source image is left to train on, as all are held out; correct the split or the groups")
    _hold_out(rows, sides, free, rules)
    return sides


def _drop_what_the_target_has(rows: list[Row], sides: list[str], target: str | None, shared_groups: bool) -> None:
    """Drops source images that are copies of a target image, or in a group with one."""
    in_target = [row for row, side in zip(rows, sides, strict=True) if side == "target"]
    sources = [i for i, side in enumerate(sides) if side == "train"]
    photos = {row.photo for row in in_target}
    groups = {row.group for row in in_target if row.group and not shared_groups}
    copies = [i for i in sources if rows[i].photo in photos]
    relatives = [i for i in sources if rows[i].group in groups]
    if copies:
        console.say(f"dropped {len(copies):,} source images that are copies of images of the target {target}")
    if len(relatives) > len(sources) / 2:
        raise Ask(
            f"most source images are in a group that the target {target} has too, so they would be dropped.",
            [
                Offer("If each domain names its own groups", {"--groups-per-domain": []}),
                Offer("If the same objects recur in every domain by design", {"--shared-groups": []}),
            ],
        )
    if relatives:
        console.say(
            f"dropped {len(relatives):,} source images whose group is in the target {target} too; "
            "if each domain names its own groups, give --groups-per-domain"
        )
    for i in copies + relatives:
        sides[i] = "dropped"


def _drop_what_many_groups_have(rows: list[Row], sides: list[str]) -> None:
    """A blank frame or a test card in every patient would join them all into one unit. One group keeps it."""
    groups_of = defaultdict(set)
    for row, side in zip(rows, sides, strict=True):
        if side == "train" and row.group:
            groups_of[row.photo].add(row.group)
    keeper_of = {photo: min(groups) for photo, groups in groups_of.items() if len(groups) > 2}
    dropped = 0
    for i, row in enumerate(rows):
        if sides[i] == "train" and row.group != keeper_of.get(row.photo, row.group):
            sides[i] = "dropped"
            dropped += 1
    if dropped:
        console.say(f"dropped {dropped:,} copies of images that three groups or more have, such as blank frames")


def _links(row: Row) -> list[Hashable]:
    """Rows with a link in common stay on one side."""
    links: list[Hashable] = [("photo", row.photo)]
    if row.group:
        links.append(("group", row.group))
    original, is_version, _ = row.name.partition(".rf.")  # Roboflow names a photo's augmented versions so
    if is_version:
        links.append(("version", row.domain, row.label, row.split, original))
    return links


def _units(rows: list[Row], chosen: list[int]) -> list[Unit]:
    """The chosen rows as units, in the order of their hashes."""
    from scipy.cluster.hierarchy import DisjointSet

    joined = DisjointSet(chosen)
    first_with: dict[Hashable, int] = {}
    for i in chosen:
        for link in _links(rows[i]):
            joined.merge(i, first_with.setdefault(link, i))
    units = defaultdict(list)
    for i in sorted(chosen, key=lambda i: _rank(rows[i])):
        units[joined[i]].append(i)
    return list(units.values())


def _rank(row: Row) -> bytes:
    name = names.fold(f"{row.domain}/{row.label}/{row.name}")
    return hashlib.sha256(name.encode(errors="surrogatepass")).digest()


def _hold_out(rows: list[Row], sides: list[str], free: list[Unit], rules: Rules) -> None:
    """Moves units from training to validation and test, as far as the data's own split leaves that open."""
    given = {(row.domain, row.split) for row, side in zip(rows, sides, strict=True) if side != "target"}
    has_validation = any(side == "validation" for _, side in given)

    def may_move(row: Row, side: str) -> bool:
        if row.split == "train":  # it stays there, unless a checkpoint could not be selected otherwise
            return side == "validation" and not has_validation
        return (row.domain, side) not in given

    domains = [row.domain for row in rows]
    classes = [row.label for row in rows]
    pairs = list(zip(domains, classes, strict=True))
    in_training = [Stock(domains, free), Stock(classes, free)]
    shares = [("test", rules.test), ("validation", rules.validation)]
    if rules.by_pair:  # a tiny pair serves validation first
        shares.reverse()
    for side, share in shares:
        if share == 0:
            continue
        candidates = [unit for unit in free if all(may_move(rows[i], side) for i in unit)]
        if rules.by_pair:
            _move(candidates, sides, side, share, pairs, [*in_training, Stock(pairs, _still_training(free, sides))])
            # Where groups leave no pair of a class a unit to spare, the class is still scored.
            _move(candidates, sides, side, 0, classes, in_training)
        else:
            _move(candidates, sides, side, share, domains, in_training)


def _still_training(units: list[Unit], sides: list[str]) -> list[Unit]:
    return [unit for unit in units if sides[unit[0]] == "train"]


class Stock:
    """How many training images each cell has left. A cell is a domain, a class, or a pair of them."""

    def __init__(self, cell_of: Sequence[Hashable], units: list[Unit]) -> None:
        self.cell_of = cell_of
        self.sizes = Counter(cell_of[i] for unit in units for i in unit)

    def can_spare(self, unit: Unit) -> bool:
        counts = Counter(self.cell_of[i] for i in unit)
        return all(count < self.sizes[cell] for cell, count in counts.items())

    def remove(self, unit: Unit) -> None:
        self.sizes.subtract(self.cell_of[i] for i in unit)


def _move(
    units: list[Unit], sides: list[str], side: str, share: float, cell_of: Sequence[Hashable], stocks: list[Stock]
) -> None:
    """Moves units to `side` until it has this share of each cell, and one image at least. No stock is emptied."""
    sizes = Counter(cell_of[i] for unit in units for i in unit)
    taken = Counter(cell_of[i] for unit in units for i in unit if sides[i] == side)
    for unit in _still_training(units, sides):
        counts = Counter(cell_of[i] for i in unit)
        cell = cell_of[unit[0]]
        has_enough = taken[cell] >= max(1, round(share * sizes[cell]))
        fills_a_gap = any(taken[other] == 0 for other in counts)  # a group may hold the only images of a rare pair
        if has_enough and not fills_a_gap:
            continue
        if counts[cell] > sizes[cell] / 2 or not all(stock.can_spare(unit) for stock in stocks):
            continue
        for stock in stocks:
            stock.remove(unit)
        taken.update(counts)
        for i in unit:
            sides[i] = side


def shift_priors(rows: list[Row], sides: list[str], p: float, seed: int) -> list[str]:
    """--prior-shift p: each class has a home among the sources, and elsewhere a share p of its images is dropped."""
    rng = np.random.default_rng([seed, 5])
    cells = defaultdict(list)
    for i in sorted(range(len(rows)), key=lambda i: _rank(rows[i])):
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
