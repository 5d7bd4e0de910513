"""Splits a user's own images into training, validation and test images, so that nothing leaks between the sides.

units.py says which images stay together. Here some images are dropped, and some units are held out.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from nanodg import Error, settings
from nanodg.console import Ask, Offer
from nanodg.datasets import splitting
from nanodg.datasets.splitting import drop, on
from nanodg.datasets.table import Row
from nanodg.own import series, units
from nanodg.own.look_alikes import Looks
from nanodg.own.units import Unit


def split(
    rows: list[Row], looks: Looks, targets: list[str], s: settings.Shared, seed: int | None = None
) -> tuple[list[str], str]:
    """The side of each row, and the reason if no test image could be held out. See splitting.split for the sides."""
    sides = ["target" if row.domain in targets else "train" for row in rows]
    _drop_what_the_target_has(rows, sides, "+".join(targets), looks, s)
    _drop_what_many_groups_have(rows, sides)
    splitting.keep_the_given_split(rows, sides, units.Units(rows, on(sides, "train")).in_order())
    held_out = [rows[i] for i in on(sides, "validation", "test")]
    _drop_look_alikes(rows, sides, held_out, "training images look like held-out images of the given split", looks, s)

    free = units.Units(rows, on(sides, "train"))
    subjects, kinds = series.subjects_and_kinds(rows, free.chosen, s.series)
    free.join_series(subjects)
    free.join_look_alikes(looks.photo_of)
    free.join_neighbours(i for i in free.chosen if not rows[i].group and i not in subjects and i not in kinds)
    order = sorted(free.in_order(), key=lambda unit: _rank(rows, unit[0], subjects))
    always_trained = {members[-1] for members in splitting.sharing(kinds, lambda i: kinds[i])}  # of each series
    order = splitting.shuffled([unit for unit in order if always_trained.isdisjoint(unit)], seed)

    dealer = Dealer(rows, sides)
    dealer.fill("validation", s.validation, order)
    doubt = ""
    if s.series == "ask" and s.test > 0:  # a test image from a series that also trains may be a leak
        doubt = series.doubt(rows, free.chosen, kinds)
        order = [unit for unit in order if kinds.keys().isdisjoint(unit)]
    if doubt:  # then no image is held out for test
        order = []
    dealer.fill("test", s.test, order, excess_of=s.validation, needs_every_class=not targets and s.series == "groups")
    return sides, doubt


def _rank(rows: list[Row], i: int, subjects: series.Series) -> bytes:
    """A series has a hash of its site and its beginning, so its size has no say, and each site holds out other ones."""
    return splitting.rank(rows[i]._replace(label="", name=subjects[i]) if i in subjects else rows[i])


def _drop_look_alikes(
    rows: list[Row], sides: list[str], held_out: list[Row], what: str, looks: Looks, s: settings.Shared
) -> None:
    training = [rows[i] for i in on(sides, "train")]
    if s.look_alikes == "ask":
        looks.ask_if_many(training, held_out, what)
    if s.look_alikes != "keep":
        alike = set(looks.among(training, held_out))
        drop(sides, [i for i in on(sides, "train") if rows[i] in alike], what.replace(" look ", " that look "))
    if "train" not in sides:
        raise Error("no source image is left to train on, as all look like held-out ones; check --look-alikes")


def _drop_what_the_target_has(rows: list[Row], sides: list[str], target: str, looks: Looks, s: settings.Shared) -> None:
    in_target = [rows[i] for i in on(sides, "target")]
    sources = on(sides, "train")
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
    _drop_look_alikes(rows, sides, in_target, f"source images look like images of the target {target}", looks, s)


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

    def __init__(self, rows: list[Row], sides: list[str]) -> None:
        self.rows = rows
        self.sides = sides
        self.given = {(row.domain, row.split) for row, side in zip(rows, sides, strict=True) if side != "target"}
        self.has_validation = any(given == "validation" for _, given in self.given)
        self.stock = splitting.Stock(rows, on(sides, "train"))

    def fill(
        self, side: str, share: float, order: list[Unit], excess_of: float = 0.0, needs_every_class: bool = True
    ) -> None:
        """Each class gives its share. What validation has taken beyond the share `excess_of` is deducted."""
        candidates = [unit for unit in order if share > 0 and all(self._may_move(self.rows[i], side) for i in unit)]
        total = Quota([None] * len(self.rows), candidates, share)
        classes = Quota([row.label for row in self.rows], candidates, share)
        pairs = Quota([(row.domain, row.label) for row in self.rows], candidates, share)
        for quota in total, classes:
            validated = quota.of([i for unit in candidates for i in unit if self.sides[i] == "validation"])
            for cell, goal in quota.goals.items():
                quota.goals[cell] -= max(0.0, validated[cell] - goal * excess_of / share)

        def move(units: list[Unit], *conditions: Callable[[Unit], bool], keep_pairs: bool = True) -> None:
            for unit in units:
                is_wanted = self.sides[unit[0]] == "train" and all(holds(unit) for holds in conditions)
                if is_wanted and self.stock.take(unit, keep_pairs):
                    splitting.move(self.sides, unit, side)
                    for quota in total, classes, pairs:
                        quota.counts.update(quota.of(unit))

        def has_room(unit: Unit) -> bool:
            return classes.gets_nearer(unit) and total.gets_nearer(unit)

        def may_add_a_class(unit: Unit) -> bool:
            return classes.lacks_any(unit) and (needs_every_class or total.gets_nearer(unit))

        # First every class. Only one in which no unit fits its share gives its smallest.
        move(candidates, may_add_a_class, classes.gets_nearer)
        for keep_pairs in True, False:
            move(sorted(candidates, key=len), may_add_a_class, keep_pairs=keep_pairs)
        # Then as many of its sites as there is room for, each site's share, and whatever completes the class's.
        move(candidates, pairs.lacks_any, has_room)
        move(candidates, pairs.gets_nearer, has_room)
        move(candidates, has_room)
        move(candidates, classes.is_far_short, has_room, keep_pairs=False)

    def _may_move(self, row: Row, side: str) -> bool:
        """Whether the data's own split leaves that open."""
        if row.split == "train":  # it stays there, unless a checkpoint could not be selected otherwise
            return side == "validation" and not self.has_validation
        return (row.domain, side) not in self.given


def describe(rows: Sequence[Row]) -> str:
    """How a user's own data is split."""
    given = "the given split is kept, and elsewhere " if any(row.split for row in rows) else ""
    if all(row.group for row in rows):
        return f"split: {given}each group stays on one side, and so do copies"
    return (
        f"split: {given}groups, copies and small blocks of images with neighbouring names stay on one side. To keep "
        "each patient, object or video together exactly, name it in a column `group`, or as {group} in --layout"
    )
