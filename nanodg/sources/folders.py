"""Reads a folder of images into a table.

The rule: folders that are all named as splits (train, val, test) give the split. Of the other levels, the classes
are the one whose names repeat from folder to folder, and the domains are the level above it. If more than one level
fits, or none, the run stops and shows the --layout for each reading.
"""

import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from nanodg import Error, console
from nanodg.sources import images, label_file, names
from nanodg.sources.table import NO_DOMAIN, Row, Table

ROLES = ("domain", "class", "split", "group", "skip")
Parts = tuple[str, ...]  # a folder's path below the dataset's
Layout = tuple[str, ...]  # the role of each level


class Folder(NamedTuple):
    """A folder that holds images."""

    parts: Parts
    files: list[str]
    known_roles: tuple[str | None, ...]  # for each part: "split", "skip" for a repeated name, or None if it is open

    @property
    def open_parts(self) -> Parts:
        return tuple(part for part, role in zip(self.parts, self.known_roles, strict=True) if role is None)

    def roles(self, layout: Layout) -> Layout:
        """The role of every part, if `layout` is that of the open parts. Deeper folders are groups."""
        remaining = list(layout)
        roles = []
        for known in self.known_roles:
            roles.append(known or (remaining.pop(0) if remaining else "group"))
        return tuple(roles)


def read(root: Path, layout: str | None, exclude: Collection[str], known_classes: Collection[str]) -> Table:
    """`layout` is the value of --layout. `known_classes` are those of a trained model, and help to find their level."""
    top_folders = [entry.name for entry in images.entries(root) if entry.is_dir()]
    unread = {name: names.match(name, top_folders) for name in exclude}
    listing = images.walk(root, skip=[folder for folder in unread.values() if folder])
    listing.need_images()
    folders = _find_split_folders(listing)
    if layout is None:
        _stop_at_a_label_file(listing, folders)
        chosen = _infer_layout(root, folders, known_classes)
        subfolders = {folder.open_parts[len(chosen)] for folder in folders if len(folder.open_parts) > len(chosen)}
        has_groups = len(subfolders) > 1  # one name throughout, such as `images`, groups nothing
    else:
        chosen = _parse_layout(layout)
        has_groups = "group" in chosen
        folders = [folder._replace(known_roles=(None,) * len(folder.parts)) for folder in folders]
    table = _make_table(root, folders, chosen, has_groups)
    table.exclude([name for name, folder in unread.items() if folder is None])
    return table


def _stop_at_a_label_file(listing: images.Listing, folders: list[Folder]) -> None:
    """Then the folders may be sites or patients, and not classes."""
    found = label_file.among(listing)
    if not found:
        return
    lines = [f"{console.join(found, 3)} may hold the labels of {listing.root}. To use it, give its path instead:"]
    lines += [f"  --dataset {shlex.quote(found[0])}", "To take the classes from the folders, say what each level is:"]
    depth = max(len(folder.open_parts) for folder in folders)
    layouts = [layout for level in range(depth) for layout in _layouts_with_classes_at(level, folders)]
    offers = [f"  --dataset {shlex.quote(str(listing.root))} {offer}" for offer in _offers(folders, layouts)]
    raise Error("\n".join(lines + offers if offers else lines[:2]))


def _find_split_folders(listing: images.Listing) -> list[Folder]:
    children = defaultdict(set)
    for parts in listing.images:
        for level, part in enumerate(parts):
            children[parts[:level]].add(part)

    def known_role(parent: Parts, name: str) -> str | None:
        siblings = children[parent]
        if parent and siblings == {parent[-1]}:  # unzipping often leaves a folder inside one of the same name
            return "skip"
        all_are_splits = all(names.split_of(sibling) for sibling in siblings)
        may_be_a_class = len(siblings) == 1 and (*parent, name) not in children  # "train" is a vehicle too
        return "split" if all_are_splits and not may_be_a_class else None

    roles = {(*parent, name): known_role(parent, name) for parent in list(children) for name in children[parent]}
    folders = []
    for parts, files in listing.images.items():
        known_roles = tuple(roles[parts[: level + 1]] for level in range(len(parts)))
        folders.append(Folder(parts, files, known_roles))
    return folders


def _parse_layout(text: str) -> Layout:
    layout = tuple(text.replace("\\", "/").strip("/").lower().split("/"))
    counts = Counter(role for role in layout if role != "skip")
    if not set(layout) <= set(ROLES) or counts["class"] != 1 or max(counts.values()) > 1:
        raise Error(f"--layout {text}: name each folder level once, as in domain/split/class, from {', '.join(ROLES)}")
    return layout


# Finding the layout


def _infer_layout(root: Path, folders: list[Folder], known_classes: Collection[str]) -> Layout:
    """The one layout of the open parts that fits."""
    depths = sorted(len(folder.open_parts) for folder in folders for _ in folder.files)
    depth = depths[len(depths) // 2]  # that of most images
    if depth == 0:
        raise Error(f"{root} has no class folders; arrange it as <domain>/<class>/<image>, or give a label file")
    deep = [folder for folder in folders if len(folder.open_parts) >= depth]
    known = {names.key(name) for name in known_classes}
    each_image = [folder.open_parts for folder in deep for _ in folder.files if known]
    matches = Counter(k for parts in each_image for k in range(depth) if names.key(parts[k]) in known)
    levels = [level for level in range(depth) if matches[level] > len(each_image) / 2]
    if not levels:
        levels = [level for level in range(1, depth) if _names_repeat(deep, level)]
        if depth == 1:
            levels.append(0)
        deeper = [folder for folder in folders if len(folder.open_parts) > depth]
        if _names_repeat(deeper, depth, alone_counts=False):  # then most images may be strays, above the classes
            levels.append(depth)
    layouts = [layout for level in levels for layout in _layouts_with_classes_at(level, deep)]
    if not layouts:
        guesses = [layout for level in range(depth) for layout in _layouts_with_classes_at(level, deep)]
        _stop(root, "no level of folders has the same class names throughout", folders, guesses)
    if len(layouts) > 1:
        _stop(root, "its folders can be read in more than one way", folders, layouts)
    _check_fit(root, folders, layouts[0], check_domains=not known)
    return layouts[0]


def _names_repeat(folders: list[Folder], level: int, alone_counts: bool = True) -> bool:
    """Whether this level could hold the classes: it has two names or more, and neighbouring folders share them.

    With `alone_counts`, so does a folder that has no neighbour to share them with.
    """
    neighbours = defaultdict(set)  # the folders one level up, by their own parent
    holders = defaultdict(set)  # those of them that hold a name
    for folder in folders:
        *above, parent, name = folder.open_parts[: level + 1]
        neighbours[tuple(above)].add(parent)
        holders[tuple(above), names.key(name)].add(parent)
    if len({name for _, name in holders}) < 2:
        return False
    repeated = 0
    for folder in folders:
        *above, _, name = folder.open_parts[: level + 1]
        has_no_neighbour = len(neighbours[tuple(above)]) == 1
        if (alone_counts and has_no_neighbour) or len(holders[tuple(above), names.key(name)]) > 1:
            repeated += len(folder.files)
    return repeated > sum(len(folder.files) for folder in folders) / 4


def _layouts_with_classes_at(level: int, folders: list[Folder]) -> list[Layout]:
    """One for each level above the classes that could hold the domains."""
    folders = [folder for folder in folders if len(folder.open_parts) > level]
    branching = []
    for above in range(level):
        parents = {folder.open_parts[:above] for folder in folders}
        paths = {folder.open_parts[: above + 1] for folder in folders}
        if len(paths) > len(parents):
            branching.append(above)
    layouts = []
    for domain_level in branching or [level - 1]:
        above_classes = ["domain" if k == domain_level else "skip" for k in range(level)]
        if len(branching) != 2:
            layouts.append((*above_classes, "class"))
            continue
        other = branching[0] if domain_level == branching[1] else branching[1]
        for role in ["split", "group"] if other > domain_level else ["split"]:
            above_classes[other] = role
            layouts.append((*above_classes, "class"))
    return layouts


def _check_fit(root: Path, folders: list[Folder], layout: Layout, check_domains: bool) -> None:
    """Stops if the layout that fits most images is wrong for the rest."""
    level = layout.index("class")
    deep = [folder for folder in folders if len(folder.open_parts) > level]
    classes = {names.key(folder.open_parts[level]) for folder in deep}
    for folder in folders:
        parts = folder.open_parts
        too_deep = any(names.key(part) in classes for part in parts[level + 1 :] if part != parts[level])
        too_shallow = 0 < len(parts) <= level and names.key(parts[-1]) in classes
        if too_deep or too_shallow:
            _stop(root, f"{Path(*folder.parts)} is a class at another depth than most; move it", folders, [layout])
    for k in range(level + 1):
        kinds = {names.split_of(folder.open_parts[k]) for folder in deep}
        loose_kinds = {names.split_of(folder.open_parts[k], loosely=True) for folder in deep}
        if len(kinds - {None}) > 1 or (len(loose_kinds) > 1 and None not in loose_kinds):
            as_split = tuple("split" if other == k else role for other, role in enumerate(layout))
            _stop(root, "some of its folders may be splits", folders, [layout, as_split])
    if level == 0 and any(folder.known_roles[0] is None and "split" in folder.known_roles for folder in deep):
        _stop(root, "the folders above its splits may be classes or domains", folders, [layout])
    if check_domains and "domain" in layout:
        domains_of = defaultdict(set)
        for folder in deep:
            domains_of[names.key(folder.open_parts[level])].add(folder.open_parts[layout.index("domain")])
        domains = set().union(*domains_of.values())
        sharing = {domain for holders in domains_of.values() if len(holders) > 1 for domain in holders}
        if len(domains) > 1 and domains != sharing:
            odd = min(domains - sharing)
            _stop(root, f"{odd} shares no class with another domain; it may need --exclude {odd}", folders, [layout])


def _stop(root: Path, problem: str, folders: list[Folder], layouts: list[Layout]) -> NoReturn:
    first = f"cannot tell the layout of {root}: {problem}. List the images in a CSV file, or say what each level is:"
    raise Error("\n  ".join([first, *_offers(folders, layouts)]))


def _offers(folders: list[Folder], layouts: list[Layout]) -> Iterator[str]:
    """The --layout for each reading, with the classes and domains that this flag gives."""
    for layout in layouts:
        if "class" not in layout:
            continue
        example = max(folders, key=lambda folder: (len(folder.open_parts) >= len(layout), len(folder.files)))
        roles = list(example.roles(layout))
        while roles.count("group") > 1:  # the first group level takes in those below it
            del roles[len(roles) - 1 - roles[::-1].index("group")]
        found = defaultdict(set)
        for folder in folders:
            if {"class", "domain"}.isdisjoint(roles[len(folder.parts) :]):
                for part, role in zip(folder.parts, roles, strict=False):
                    found[role].add(part)
        text = f"classes {console.join(sorted(found['class']), 6)}"
        if found["domain"]:
            text += f"; domains {console.join(sorted(found['domain']), 6)}"
        if roles[-1] == "group":
            text += "; without /group, the subfolders of a class are pooled"
        yield f"--layout {'/'.join(roles)}   ({text})"


# Applying the layout


def _make_table(root: Path, folders: list[Folder], layout: Layout, has_groups: bool) -> Table:
    rows = []
    left_out = []
    other_splits = set()
    for folder in folders:
        roles = folder.roles(layout)
        if "class" not in roles or ("domain" in layout and "domain" not in roles):
            left_out += [Path(root, *folder.parts, file) for file in folder.files]
            continue
        domain = folder.parts[roles.index("domain")] if "domain" in roles else NO_DOMAIN
        label = folder.parts[roles.index("class")]
        split = ""
        if "split" in roles:
            split = names.split_of(folder.parts[roles.index("split")], loosely=True) or ""
            if not split:
                other_splits.add(folder.parts[roles.index("split")])
        group = ""
        if has_groups and "group" in roles:
            group = names.key(folder.parts[roles.index("group")])
        below_class = folder.parts[roles.index("class") + 1 :]
        for file in folder.files:
            path = "/".join((*folder.parts, file))
            name = "/".join((*below_class, file))
            rows.append(Row(path, unicodedata.normalize("NFC", domain), label, name, split, group))
    if not rows:
        raise Error(f"no image in {root} lies as deep as --layout {'/'.join(layout)}; name fewer levels")
    if left_out:
        console.say(f"skipped {len(left_out):,} images that are not inside a class folder: {console.join(left_out)}")
    if other_splits:
        listing = console.join(sorted(other_splits))
        console.say(f"{listing} are not named train, val or test, so their images are pooled and split anew")
    rows.sort(key=lambda row: row.domain)
    return Table(root.resolve().name, root, root, rows)
