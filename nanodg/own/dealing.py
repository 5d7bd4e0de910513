"""Splits a user's own images into training, validation and test images, so that nothing leaks between the sides.

units.py says which images stay together. Here some images are dropped, and some units are held out.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from nanodg import console, settings
from nanodg.console import Ask, Offer
from nanodg.datasets import splitting
from nanodg.datasets.splitting import drop, on
from nanodg.datasets.table import Row
from nanodg.own import units
from nanodg.own.look_alikes import Looks
from nanodg.own.units import Unit


def split(rows: list[Row], looks: Looks, targets: list[str], s: settings.Shared, seed: int | None = None) -> list[str]:
    """The side of each row: "train", "validation", "test", "target" or "dropped".

    The same images are always held out, unless there is a seed to draw others.
    """
    sides = ["target" if row.domain in targets else "train" for row in rows]
    _drop_what_the_target_has(rows, sides, "+".join(targets), looks, s)
    _drop_what_many_groups_have(rows, sides)
    _keep_the_given_split(rows, sides, looks)
    free = units.Units(rows, on(sides, "train"))
    free.join_look_alikes(looks.photo_of)
    free.join_neighbours()
    Dealer(rows, sides, splitting.shuffled(free.in_order(), seed)).by_class(s.validation, s.test)
    return sides


def _drop_what_the_target_has(rows: list[Row], sides: list[str], target: str, looks: Looks, s: settings.Shared) -> None:
    in_target = [rows[i] for i in on(sides, "target")]
    sources = on(sides, "train")
    if s.look_alikes == "ask":
        what = f"source images look like images of the target {target}"
        looks.ask_if_many([rows[i] for i in sources], in_target, what)
    groups = {row.group for row in in_target if row.group and not s.shared_groups}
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
    drop(sides, relatives, f"source images whose group is in the target {target} too; {remedy}")
    splitting.drop_copies_of_the_target(rows, sides, target)
    if s.look_alikes != "keep":
        alike = set(looks.among([rows[i] for i in on(sides, "train")], in_target))
        drop(
            sides,
            [i for i in sources if rows[i] in alike],
            f"source images that look like images of the target {target}",
        )


def _drop_what_many_groups_have(rows: list[Row], sides: list[str]) -> None:
    """The same blank frame in every patient would join them all into one unit. One group keeps it."""
    by_content = defaultdict(list)
    for i in on(sides, "train"):
        by_content[rows[i].content].append(i)
    extra = []
    for copies in by_content.values():
        if units.in_many_groups([rows[i] for i in copies]):
            keeper = min(rows[i].group for i in copies if rows[i].group)
            extra += [i for i in copies if rows[i].group != keeper]
    drop(sides, extra, "copies of images that three groups or more have, such as blank frames")


def _keep_the_given_split(rows: list[Row], sides: list[str], looks: Looks) -> None:
    splitting.keep_the_given_split(rows, sides, units.Units(rows, on(sides, "train")).in_order())
    held_out = [rows[i] for i in on(sides, "validation", "test")]
    alike = looks.among(held_out, [rows[i] for i in on(sides, "train")])
    if alike:
        examples = console.join((row.path for row in alike), 3)
        console.say(f"the given split is kept, but {len(alike):,} held-out images look like training ones: {examples}")


class Quota:
    """How many images of each cell a side should get, and how many it has."""

    def __init__(self, cell_of: Sequence[Hashable], candidates: list[Unit], share: float) -> None:
        self.cell_of = cell_of
        self.counts: Counter[Hashable] = Counter()
        self.sizes = Counter(cell_of[i] for unit in candidates for i in unit)
        self.goals = {cell: share * size for cell, size in self.sizes.items()}

    def of(self, unit: Unit) -> Counter[Hashable]:
        return Counter(self.cell_of[i] for i in unit)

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
        self.stock = splitting.Stock(rows, on(sides, "train"))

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
        for unit in order:
            if self.sides[unit[0]] == "train" and wants(unit) and self.stock.take(unit, keep_pairs):
                for quota in quotas:
                    quota.counts.update(quota.of(unit))
                splitting.move(self.sides, unit, side)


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
