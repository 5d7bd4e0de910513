"""Splits a table into training, validation and test images, so that nothing leaks from one side to another.

Images that must stay together form a unit: identical images, and the images of a group. Units are ranked by a hash
of their names, so no seed, layout or machine changes the split.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from nanodg import Error, console
from nanodg.sources import names
from nanodg.sources.table import Row

Unit = list[int]  # positions in the table


class Rules(NamedTuple):
    validation: float  # the share of the sources that is held out for it
    test: float
    by_class: bool  # these are shares of each class, so that rare classes are scored; else of each domain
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
    contents = {row.content for row in in_target}
    groups = {row.group for row in in_target if row.group and not shared_groups}
    copies = [i for i in sources if rows[i].content in contents]
    relatives = [i for i in sources if rows[i].group in groups]
    if copies:
        console.say(f"dropped {len(copies):,} source images that are identical to images of the target {target}")
    remedy = "if the same objects recur in every domain by design, or each numbers its own groups, give --shared-groups"
    if len(relatives) > len(sources) / 2:
        raise Error(f"most source images are in a group that the target {target} has too, so they would go; {remedy}")
    if relatives:
        console.say(f"dropped {len(relatives):,} source images whose group is in the target {target} too; {remedy}")
    for i in copies + relatives:
        sides[i] = "dropped"


def _units(rows: list[Row], chosen: list[int]) -> list[Unit]:
    """The chosen rows as units, in the order of their hashes."""
    from scipy.cluster.hierarchy import DisjointSet

    joined = DisjointSet(chosen)
    first_with: dict[Hashable, int] = {}
    for i in chosen:
        joined.merge(i, first_with.setdefault(rows[i].content, i))
        if rows[i].group:
            joined.merge(i, first_with.setdefault(("group", rows[i].group), i))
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

    cell_of = [row.label if rules.by_class else row.domain for row in rows]
    class_sizes = Counter(rows[i].label for unit in free for i in unit)
    domain_sizes = Counter(rows[i].domain for unit in free for i in unit)
    shares = [("test", rules.test), ("validation", rules.validation)]
    if rules.by_class:  # a tiny class serves validation first
        shares.reverse()
    for side, share in shares:
        if share == 0:
            continue
        candidates = [unit for unit in free if all(may_move(rows[i], side) for i in unit)]
        sizes = Counter(cell_of[i] for unit in candidates for i in unit)
        taken: Counter[str] = Counter()
        for unit in candidates:
            cell = cell_of[unit[0]]
            wanted = max(1, round(share * sizes[cell]))
            if sides[unit[0]] != "train" or taken[cell] >= wanted:
                continue
            classes = Counter(rows[i].label for i in unit)
            domains = Counter(rows[i].domain for i in unit)
            cells = Counter(cell_of[i] for i in unit)
            empties_a_class = any(class_sizes[name] == count for name, count in classes.items())
            empties_a_domain = any(domain_sizes[name] == count for name, count in domains.items())
            if empties_a_class or empties_a_domain or cells[cell] > sizes[cell] / 2:
                continue
            class_sizes.subtract(classes)
            domain_sizes.subtract(domains)
            taken.update(cells)
            for i in unit:
                sides[i] = side
