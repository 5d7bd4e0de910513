"""Reads a folder of images into a table. Each level of folders has a role, and the roles together are the layout.

Folders that are all named as splits (train, val, test) give the split. The classes are the level whose names repeat
from folder to folder, and the domains are the level above it. Anything less clear stops, and shows each --layout.
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from nanodg import Error, console
from nanodg.console import Ask, Offer
from nanodg.datasets import images, names
from nanodg.datasets.table import NO_DOMAIN, Row, Table

ROLES = ("domain", "class", "split", "group", "skip")
Parts = tuple[str, ...]  # a folder's path below the dataset's
Layout = tuple[str, ...]  # the role of each level


class Folder(NamedTuple):
    """A folder that holds images."""

    parts: Parts
    files: list[str]
    known_roles: tuple[str | None, ...]  # for each part: "split", "skip" for a repeated name, or None if it is open
    open_parts: Parts  # those whose role is open

    def roles(self, layout: Layout) -> Layout:
        """The role of every part, if `layout` is that of the open parts. Deeper folders are skipped."""
        remaining = iter(layout)
        return tuple(known or next(remaining, "skip") for known in self.known_roles)


def read(listing: images.Listing, flag: str | None, known_classes: Collection[str], exclude: Sequence[str]) -> Table:
    """`flag` is the value of --layout. `known_classes` are those of a trained model, and help to find their level."""
    if flag:
        return _make_table(listing.root, _all_open(listing), _parse_layout(flag))
    folders = _with_known_roles(listing)
    if not any(folder.open_parts for folder in folders):
        remedy = "arrange it as <domain>/<class>/<image>, or give a label file"
        raise Error(f"{listing.root} has no class folders; {remedy}")
    layouts = _fitting_layouts(folders, known_classes)
    doubt = _doubt(folders, layouts)
    if doubt:
        problem = f"cannot tell the layout of {listing.root}: {doubt}. Say what each level is, or give a label file."
        raise Ask(problem, offers(listing, known_classes))
    stranger = None if known_classes else _domain_that_shares_no_class(folders, layouts[0])
    if stranger:
        leave_out = Offer(f"To leave {stranger} out", {"--exclude": [*exclude, stranger]})
        problem = f"cannot tell the layout of {listing.root}: {stranger} shares no class with another domain."
        raise Ask(problem, [leave_out, *offers(listing, known_classes)])
    return _make_table(listing.root, folders, layouts[0])


def _parse_layout(text: str) -> Layout:
    layout = tuple(text.replace("\\", "/").strip("/").lower().split("/"))
    counts = Counter(role for role in layout if role != "skip")
    if not set(layout) <= set(ROLES) or counts["class"] != 1 or max(counts.values()) > 1:
        raise Error(f"--layout {text}: name each folder level once, as in domain/split/class, from {', '.join(ROLES)}")
    return layout


def _all_open(listing: images.Listing) -> list[Folder]:
    return [Folder(parts, files, (None,) * len(parts), parts) for parts, files in listing.images.items()]


def _with_known_roles(listing: images.Listing) -> list[Folder]:
    children = defaultdict(set)
    for parts in listing.images:
        for level, part in enumerate(parts):
            children[parts[:level]].add(part)
    role_of_children = {parent: _known_role(parent, children) for parent in list(children)}
    folders = []
    for parts, files in listing.images.items():
        known_roles = tuple(role_of_children[parts[:level]] for level in range(len(parts)))
        open_parts = tuple(part for part, role in zip(parts, known_roles, strict=True) if role is None)
        folders.append(Folder(parts, files, known_roles, open_parts))
    return folders


def _known_role(parent: Parts, children: dict[Parts, set[str]]) -> str | None:
    inside = children[parent]
    if parent and inside == {parent[-1]}:  # unzipping often leaves a folder inside one of the same name
        return "skip"
    may_be_a_class = len(inside) == 1 and (*parent, *inside) not in children  # "train" is a vehicle too
    if all(names.split_of(name) for name in inside) and not may_be_a_class:
        return "split"
    return None


# Which layouts fit


def _names_at(level: int, folders: list[Folder]) -> set[str]:
    return {folder.open_parts[level] for folder in folders if len(folder.open_parts) > level}


def _depth(folders: list[Folder]) -> int:
    return max(len(folder.open_parts) for folder in folders)


def _most(folders: list[Folder], among: list[Folder]) -> bool:
    """Whether these folders hold most of the images."""
    return sum(len(folder.files) for folder in folders) > sum(len(folder.files) for folder in among) / 2


def _fitting_layouts(folders: list[Folder], known_classes: Collection[str]) -> list[Layout]:
    levels = [level for level in range(_depth(folders)) if _has_known_classes(level, folders, known_classes)]
    if not levels:
        levels = [level for level in range(_depth(folders)) if _may_hold_classes(level, folders)]
    return [layout for level in levels for layout in _layouts_with_classes_at(level, folders)]


def _has_known_classes(level: int, folders: list[Folder], known_classes: Collection[str]) -> bool:
    known = {names.key(name) for name in known_classes}
    deep = [folder for folder in folders if len(folder.open_parts) > level]
    return _most([folder for folder in deep if names.key(folder.open_parts[level]) in known], folders)


def _may_hold_classes(level: int, folders: list[Folder]) -> bool:
    """The top level may, if most images lie directly in it. A lower one may, if most have a name that repeats there."""
    if level == 0:
        return _most([folder for folder in folders if len(folder.open_parts) == 1], folders)
    deep = [folder for folder in folders if len(folder.open_parts) > level]
    parents_of = defaultdict(set)
    for folder in deep:
        parents_of[names.key(folder.open_parts[level])].add(folder.open_parts[:level])
    if len(parents_of) < 2:
        return False
    if len({folder.open_parts[:level] for folder in deep}) == 1:  # a lone domain has none to share its classes with
        return _most(deep, folders)
    return _most([folder for folder in deep if len(parents_of[names.key(folder.open_parts[level])]) > 1], deep)


def _layouts_with_classes_at(level: int, folders: list[Folder]) -> list[Layout]:
    """One for each level above the classes that could hold the domains. Subfolders of a class are groups."""
    folders = [folder for folder in folders if len(folder.open_parts) > level]
    from_class = ("class", "group") if len(_names_at(level + 1, folders)) > 1 else ("class",)
    if level == 0:
        return [from_class]
    branching = [above for above in range(level) if _branches(above, folders)]
    layouts = []
    for domain_level in branching or [level - 1]:
        roles = ["skip"] * level
        roles[domain_level] = "domain"
        others = [above for above in branching if above != domain_level]
        if len(others) != 1:
            layouts.append((*roles, *from_class))
            continue
        roles[others[0]] = "split"
        layouts.append((*roles, *from_class))
        if others[0] > domain_level:
            roles[others[0]] = "group"
            layouts.append((*roles, "class"))
    return layouts


def _branches(level: int, folders: list[Folder]) -> bool:
    """Whether some folder has several subfolders at this level. A lone folder, such as `images`, tells nothing."""
    parents = {folder.open_parts[:level] for folder in folders}
    return len({folder.open_parts[: level + 1] for folder in folders}) > len(parents)


def _doubt(folders: list[Folder], layouts: list[Layout]) -> str | None:
    """Why the layout is not certain."""
    if not layouts:
        return "no level of folders has the same class names throughout"
    if len(layouts) > 1:
        return "its folders can be read in more than one way"
    level = layouts[0].index("class")
    classes = {names.key(name) for name in _names_at(level, folders)}
    for folder in folders:
        parts = folder.open_parts
        too_deep = any(names.key(part) in classes for part in parts[level + 1 :] if part != parts[level])
        too_shallow = 0 < len(parts) <= level and names.key(parts[-1]) in classes
        if too_deep or too_shallow:
            return f"{Path(*folder.parts)} is a class at another depth than the rest"
    if any(_may_be_splits(_names_at(above, folders)) for above in range(level + 1)):
        return "some of its folders may be splits"
    if level == 0 and any(folder.known_roles[:1] == (None,) and "split" in folder.known_roles for folder in folders):
        return "the folders above its splits may be classes or domains"
    return None


def _may_be_splits(folder_names: Collection[str]) -> bool:
    """Such as train, test and extra; or seg_train and seg_test."""
    return len({names.split_of(name, loosely=True) for name in folder_names} - {None}) > 1


def _has_train_and_held_out(folder_names: Collection[str]) -> bool:
    return _may_be_splits(folder_names) and any(names.split_of(name, loosely=True) == "train" for name in folder_names)


def _domain_that_shares_no_class(folders: list[Folder], layout: Layout) -> str | None:
    if "domain" not in layout:
        return None
    holders = defaultdict(set)
    for folder in folders:
        if len(folder.open_parts) > layout.index("class"):
            label = names.key(folder.open_parts[layout.index("class")])
            holders[label].add(folder.open_parts[layout.index("domain")])
    domains = set().union(*holders.values())
    sharing = set().union(*(same_class for same_class in holders.values() if len(same_class) > 1))
    return min(domains - sharing, default=None) if len(domains) > 1 else None


# The choices that a message shows


def offers(listing: images.Listing, known_classes: Collection[str]) -> list[Offer]:
    """A --layout for each reading, with the classes and domains that it gives."""
    folders = _with_known_roles(listing)
    layouts = _fitting_layouts(folders, known_classes)
    if not layouts:
        layouts = [layout for k in range(_depth(folders)) for layout in _layouts_with_classes_at(k, folders)]
    flags = []
    for layout in layouts:
        example = max(folders, key=lambda folder: (len(folder.open_parts) >= len(layout), len(folder.files)))
        roles = _without_last_skips(example.roles(layout))
        flags += [_with_splits_named(roles, listing), roles]
        if roles[-1] == "group":  # the subfolders may be mere batches
            flags.append(_without_last_skips(roles[:-1]))
    found = [_offer(listing, roles, known_classes) for roles in dict.fromkeys(flags)]
    return [offer for offer in found if offer]


def _without_last_skips(layout: Layout) -> Layout:
    while layout[-1] == "skip":
        layout = layout[:-1]
    return layout


def _with_splits_named(layout: Layout, listing: images.Listing) -> Layout:
    folders = _all_open(listing)
    return tuple("split" if _may_be_splits(_names_at(k, folders)) else role for k, role in enumerate(layout))


def _offer(listing: images.Listing, layout: Layout, known_classes: Collection[str]) -> Offer | None:
    """None if this layout cannot work, or would train on a folder of test images."""
    if "class" not in layout or layout.count("split") > 1:
        return None
    found = defaultdict(set)
    for parts in listing.images:
        if _is_deep_enough(len(parts), layout):
            for part, role in zip(parts, layout, strict=False):
                found[role].add(part)
    has_too_few_classes = len(found["class"]) < (1 if known_classes else 2)
    if has_too_few_classes or _has_train_and_held_out(found["class"]) or _has_train_and_held_out(found["domain"]):
        return None
    meaning = f"For the classes {console.join(sorted(found['class']), 6)}"
    for role in "domain", "split", "group":
        if found[role]:
            meaning += f"; {role}s {console.join(sorted(found[role]), 4)}"
    return Offer(meaning, {"--layout": ["/".join(layout)]})


# Applying the layout


def _is_deep_enough(depth: int, layout: Layout) -> bool:
    return "class" not in layout[depth:] and "domain" not in layout[depth:]


def _make_table(root: Path, folders: list[Folder], layout: Layout) -> Table:
    rows = []
    left_out = []
    other_splits = set()
    for folder in folders:
        if not _is_deep_enough(len(folder.open_parts), layout):
            left_out += [Path(root, *folder.parts, file) for file in folder.files]
            continue
        roles = folder.roles(layout)
        part = dict(zip(reversed(roles), reversed(folder.parts), strict=True))  # the first folder in each role
        domain = unicodedata.normalize("NFC", part.get("domain", NO_DOMAIN))
        split = names.split_of(part.get("split", ""), loosely=True) or ""
        if "split" in part and not split:
            other_splits.add(part["split"])
        group = names.key(part.get("group", ""))
        below_class = folder.parts[roles.index("class") + 1 :]
        for file in folder.files:
            path = "/".join((*folder.parts, file))
            name = "/".join((*below_class, file))
            rows.append(Row(path, domain, part["class"], name, split, group))
    if not rows:
        raise Error(f"no image in {root} lies as deep as --layout {'/'.join(layout)}; name fewer levels")
    if left_out:
        console.say(f"skipped {len(left_out):,} images that are not inside a class folder: {console.join(left_out)}")
    if other_splits:
        listing = console.join(sorted(other_splits))
        console.say(f"{listing} are not named train, val or test, so their images are pooled and split anew")
    rows.sort(key=lambda row: row.domain)
    return Table(root.resolve().name, root, root, rows)
