"""Splits a table into training, validation and test images, so that nothing leaks from one side to another.

units.py says which images stay together. Here some images are dropped, and some units are held out.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from nanodg import Error, console
from nanodg.console import Ask, Offer
from nanodg.datasets import look_alikes, units
from nanodg.datasets.table import Row
from nanodg.datasets.units import Unit

ALWAYS_KEPT = {"train": 2, "validation": 1, "test": 1}  # images of a class in each source, whatever the prior shift


class Rules(NamedTuple):
    validation: float  # the share of the sources that is held out for it
    test: float
    own_data: bool
    by_pair: bool = False  # a benchmark's shares are of each pair of domain and class, and otherwise of each domain
    shared_groups: bool = False  # the target's groups may be trained on
    keep_look_alikes: bool = False  # so may the images that look like the target's


def split(rows: list[Row], targets: list[str], rules: Rules, seed: int | None = None) -> list[str]:
    """The side of each row: "train", "validation", "test", "target" or "dropped".

    The same images are always held out, unless there is a seed to draw others.
    """
    sides = []
    for row in rows:
        if row.domain not in targets:
            sides.append("train")
        else:  # DomainNet scores only the test list of a target
            sides.append("target" if rules.own_data or row.split != "train" else "dropped")
    _drop_what_the_target_has(rows, sides, "+".join(targets), rules)
    _drop_what_many_groups_have(rows, sides)
    _keep_the_given_split(rows, sides)
    free = units.Units(rows, _on(sides, "train"))
    if not free.chosen:
        raise Error("no source image is left to train on, as all are held out; correct the split or the groups")
    if rules.own_data:
        free.join_look_alikes()
        free.join_neighbours()
    order = free.in_order()
    if seed is not None:
        order = [order[k] for k in np.random.default_rng([seed, 7]).permutation(len(order))]
    dealer = Dealer(rows, sides, order)
    if rules.own_data:
        dealer.by_class(rules.validation, rules.test)
    else:
        dealer.as_a_benchmark(rules)
    return sides


def _on(sides: list[str], *wanted: str) -> list[int]:
    return [i for i, side in enumerate(sides) if side in wanted]


def _drop(sides: list[str], chosen: list[int], what: str) -> None:
    for i in chosen:
        sides[i] = "dropped"
    if chosen:
        console.say(f"dropped {len(chosen):,} {what}")


def _drop_what_the_target_has(rows: list[Row], sides: list[str], target: str, rules: Rules) -> None:
    in_target = [rows[i] for i in _on(sides, "target")]
    sources = _on(sides, "train")
    groups = {row.group for row in in_target if row.group and not rules.shared_groups}
    relatives = [i for i in sources if rows[i].group in groups]
    if len(relatives) > len(sources) / 2:
        raise Ask(
            f"most source images are in a group that the target {target} has too, so they would be dropped.",
            [
                Offer("If each domain names its own groups", {"--groups-per-domain": []}),
                Offer("If the same objects recur in every domain by design", {"--shared-groups": []}),
            ],
        )
    remedy = "if each domain names its own groups, give --groups-per-domain"
    _drop(sides, relatives, f"source images whose group is in the target {target} too; {remedy}")
    contents = {row.content for row in in_target}
    copies = [i for i in _on(sides, "train") if rows[i].content in contents]
    _drop(sides, copies, f"source images that are copies of images of the target {target}")
    if not rules.keep_look_alikes:
        photos = {row.photo for row in in_target}
        alike = [i for i in _on(sides, "train") if rows[i].photo in photos]
        _drop(sides, alike, f"source images that look like images of the target {target}")


def _drop_what_many_groups_have(rows: list[Row], sides: list[str]) -> None:
    """The same blank frame in every patient would join them all into one unit. One group keeps it."""
    by_content = defaultdict(list)
    for i in _on(sides, "train"):
        by_content[rows[i].content].append(i)
    extra = []
    for copies in by_content.values():
        if units.in_many_groups([rows[i] for i in copies]):
            keeper = min(rows[i].group for i in copies if rows[i].group)
            extra += [i for i in copies if rows[i].group != keeper]
    _drop(sides, extra, "copies of images that three groups or more have, such as blank frames")


def _keep_the_given_split(rows: list[Row], sides: list[str]) -> None:
    """Where the data's own split parts a group or identical images, the held-out side wins and the rest is dropped."""
    if not any(row.split for row in rows):
        return
    clashes = []
    for unit in units.Units(rows, _on(sides, "train")).in_order():
        given = {rows[i].split for i in unit}
        side = next((name for name in ("test", "validation") if name in given), None)
        if side is not None:
            for i in unit:
                sides[i] = side
            clashes += [i for i in unit if rows[i].split not in (side, "")]
    _drop(sides, clashes, "images that are copies of held-out images, or in a group with one")
    held_out = [rows[i] for i in _on(sides, "validation", "test")]
    alike = look_alikes.among(held_out, [rows[i] for i in _on(sides, "train")])
    if alike:
        examples = console.join((row.path for row in alike), 3)
        console.say(f"the given split is kept, but {len(alike):,} held-out images look like training ones: {examples}")


class Cells:
    """Counts images by their cell, which is a domain, a class, or a pair of them."""

    def __init__(self, cell_of: Sequence[Hashable]) -> None:
        self.cell_of = cell_of
        self.counts: Counter[Hashable] = Counter()

    def of(self, unit: Unit) -> Counter[Hashable]:
        return Counter(self.cell_of[i] for i in unit)


class Stock(Cells):
    """How many training images each cell has left."""

    def __init__(self, cell_of: Sequence[Hashable], training: list[Unit]) -> None:
        super().__init__(cell_of)
        self.counts.update(cell_of[i] for unit in training for i in unit)

    def can_spare(self, unit: Unit) -> bool:
        return all(count < self.counts[cell] for cell, count in self.of(unit).items())


class Quota(Cells):
    """How many images of each cell a side should get, and how many it has."""

    def __init__(self, cell_of: Sequence[Hashable], candidates: list[Unit], share: float) -> None:
        super().__init__(cell_of)
        self.sizes = Counter(cell_of[i] for unit in candidates for i in unit)
        self.goals = {cell: share * size for cell, size in self.sizes.items()}

    def lacks_any(self, unit: Unit) -> bool:
        """Whether the unit has a cell of which the side has no image yet."""
        return any(self.counts[cell] == 0 for cell in self.of(unit))

    def lacks_all(self, unit: Unit) -> bool:
        return all(self.counts[cell] == 0 for cell in self.of(unit))

    def gets_nearer(self, unit: Unit) -> bool:
        """Whether the side is nearer to its goals with the unit than without it. A small cell counts as a large one."""
        change = 0.0
        for cell, count in self.of(unit).items():
            missing = self.goals[cell] - self.counts[cell]
            change += (abs(missing - count) - abs(missing)) / self.sizes[cell]
        return change < 0

    def is_far_short(self, unit: Unit) -> bool:
        return all(self.counts[cell] < 0.75 * self.goals[cell] for cell in self.of(unit))

    def is_short(self, unit: Unit) -> bool:
        """Whether the cell of the unit's first image has less than its rounded goal, or nothing."""
        cell = self.cell_of[unit[0]]
        return self.counts[cell] < max(1, round(self.goals[cell]))


class Dealer:
    """Moves units from training to validation and test. Every domain and every class keeps a training image."""

    def __init__(self, rows: list[Row], sides: list[str], free: list[Unit]) -> None:
        self.rows = rows
        self.sides = sides
        self.free = free
        self.given = {(row.domain, row.split) for row, side in zip(rows, sides, strict=True) if side != "target"}
        self.domains = [row.domain for row in rows]
        self.classes = [row.label for row in rows]
        self.pairs = list(zip(self.domains, self.classes, strict=True))
        self.stocks = [Stock(self.domains, free), Stock(self.classes, free)]
        self.pair_stock = Stock(self.pairs, free)

    def as_a_benchmark(self, rules: Rules) -> None:
        """Each domain, or each pair, gives its first images by rank."""
        shares = [("test", rules.test), ("validation", rules.validation)]
        if rules.by_pair:  # a tiny pair serves validation first
            shares.reverse()
        for side, share in shares:
            candidates = self._candidates(side, share)
            quota = Quota(self.pairs if rules.by_pair else self.domains, candidates, share)
            self._move(candidates, side, [quota], quota.is_short, keep_pairs=rules.by_pair)

    def by_class(self, validation: float, test: float) -> None:
        """Each class gives its share. Where that is less than a unit, validation still gets one, and test less."""
        self._fill("validation", validation)
        self._fill("test", test, excess_of=validation)

    def _fill(self, side: str, share: float, excess_of: float = 0.0) -> None:
        candidates = self._candidates(side, share)
        total = Quota([None] * len(self.rows), candidates, share)
        classes = Quota(self.classes, candidates, share)
        pairs = Quota(self.pairs, candidates, share)
        quotas = [total, classes, pairs]
        for quota in total, classes:
            validated = quota.of([i for unit in candidates for i in unit if self.sides[i] == "validation"])
            for cell, goal in quota.goals.items():
                quota.goals[cell] -= max(0.0, validated[cell] - goal * excess_of / share)

        def has_room(unit: Unit) -> bool:
            return classes.gets_nearer(unit) and total.gets_nearer(unit)

        def may_add_a_class(unit: Unit) -> bool:
            return side == "validation" or total.gets_nearer(unit)

        def move(order: list[Unit], *conditions: Callable[[Unit], bool], keep_pairs: bool = True) -> None:
            self._move(order, side, quotas, lambda unit: all(holds(unit) for holds in conditions), keep_pairs)

        smallest_first = sorted(candidates, key=len)
        # Every class, at the least cost
        move(smallest_first, classes.lacks_all, may_add_a_class)
        move(smallest_first, classes.lacks_any, may_add_a_class)
        move(smallest_first, classes.lacks_any, may_add_a_class, keep_pairs=False)
        if side == "validation":  # as many of its sites as there is room for
            move(smallest_first, pairs.lacks_all, has_room)
            move(smallest_first, pairs.lacks_any, has_room)
        # Each site's share, and then whatever completes the class's
        move(candidates, pairs.gets_nearer, has_room)
        move(candidates, has_room)
        move(candidates, classes.is_far_short, has_room, keep_pairs=False)

    def _candidates(self, side: str, share: float) -> list[Unit]:
        """The units that may move to this side, as far as the data's own split leaves that open."""
        has_validation = any(given == "validation" for _, given in self.given)

        def may_move(row: Row) -> bool:
            if row.split == "train":  # it stays there, unless a checkpoint could not be selected otherwise
                return side == "validation" and not has_validation
            return (row.domain, side) not in self.given

        return [unit for unit in self.free if share > 0 and all(may_move(self.rows[i]) for i in unit)]

    def _move(
        self, order: list[Unit], side: str, quotas: list[Quota], wants: Callable[[Unit], bool], keep_pairs: bool = True
    ) -> None:
        """Moves each unit that the side wants. With `keep_pairs`, every pair keeps a training image too."""
        all_stocks = [*self.stocks, self.pair_stock]
        kept = all_stocks if keep_pairs else self.stocks
        for unit in order:
            if self.sides[unit[0]] == "train" and wants(unit) and all(stock.can_spare(unit) for stock in kept):
                for stock in all_stocks:
                    stock.counts.subtract(stock.of(unit))
                for quota in quotas:
                    quota.counts.update(quota.of(unit))
                for i in unit:
                    self.sides[i] = side


def describe(rows: Sequence[Row]) -> str:
    """How a user's own data is split."""
    given = "the given split is kept, and elsewhere " if any(row.split for row in rows) else ""
    if all(row.group for row in rows):
        return f"split: {given}each group stays on one side, and so do copies"
    groups = "groups, " if any(row.group for row in rows) else ""
    return (
        f"split: {given}{groups}copies and blocks of images with neighbouring names stay on one side. To keep each "
        "patient, object or video together exactly, name it in a column `group`, or as {group} in --layout"
    )


def shift_priors(rows: list[Row], sides: list[str], p: float, seed: int) -> list[str]:
    """--prior-shift p: each class has a home among the sources, and elsewhere a share p of its images is dropped."""
    rng = np.random.default_rng([seed, 5])
    cells = defaultdict(list)
    for i in sorted(range(len(rows)), key=lambda i: units.rank(rows[i])):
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
