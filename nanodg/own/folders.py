"""Reads a folder of images into a table, by --layout or by one of the shapes in the manual.

Folders that are all named as splits (train, val, test) give the split. What is left must clearly be <class>,
<domain>/<class> or <domain>/<class>/<group>. Anything else stops, shows the levels, and offers a --layout for each.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from nanodg import Error, console
from nanodg.console import Ask, Offer
from nanodg.datasets import images, names
from nanodg.datasets.table import Row, Table
from nanodg.own import layout

Parts = tuple[str, ...]  # a folder's path below the dataset's
SHARD = re.compile(
    r"0\d+|\d+00|(batch|chunk|data|fold|folder|images|imgs|part|shard|vol|volume)[ _-]?\d+", re.IGNORECASE
)
IN_FILE_NAMES = ("{class}.*", "{class}_#.*", "{class}-#.*", "{class}_*")  # patterns that are worth offering


def read(listing: images.Listing, flag: str | None, known_classes: Collection[str], exclude: Sequence[str]) -> Table:
    """`flag` is the value of --layout. `known_classes` are those of a trained model, and help to find their level."""
    if flag:
        if "class" not in layout.parse(flag).roles:
            raise Error(f"--layout {flag} gives no class; add it, as in domain/class or 'class/{{group}}_*'")
        return _make_table(listing, dict.fromkeys(listing.images, flag))
    known_roles = _known_roles(listing)
    rest = {}
    for parts, roles in known_roles.items():
        rest[parts] = tuple(part for part, role in zip(parts, roles, strict=True) if role is None)
    folders = [parts for parts in rest.values() if parts]
    shape = _shape_with_known_classes(folders, known_classes) or _certain_shape(folders)
    if shape is None:
        raise _question(listing, folders, known_classes, exclude)
    layouts = {}
    for parts, roles in known_roles.items():
        remaining = iter(shape)
        filled = [role or next(remaining, "skip") for role in roles]
        layouts[parts] = "/".join([*filled, *remaining])
    return _make_table(listing, layouts)


def _known_roles(listing: images.Listing) -> dict[Parts, list[str | None]]:
    """For each part of each folder: "split", "skip", or None if its name does not tell."""
    children = defaultdict(set)
    for parts in listing.images:
        for level, part in enumerate(parts):
            children[parts[:level]].add(part)
    role_inside: dict[Parts, str] = {}
    for parent in sorted(children):
        inside = children[parent]
        may_be_a_class = len(inside) == 1 and (*parent, *inside) not in children  # "train" is a vehicle too
        if parent and inside == {parent[-1]}:  # unzipping often leaves a folder inside one of the same name
            role_inside[parent] = "skip"
        elif all(names.split_of(name) for name in inside) and not may_be_a_class:
            has_split = any(role_inside.get(parent[:level]) == "split" for level in range(len(parent)))
            role_inside[parent] = "skip" if has_split else "split"
    two_deep = [parts for parts in listing.images if len(parts) == 2]
    ends_in_a_split = any(role_inside.get(parts[:-1]) == "split" for parts in two_deep)
    if () not in role_inside and ends_in_a_split:
        role_inside = {}  # in cat/train/1.png, cat may be a class or a domain
    return {parts: [role_inside.get(parts[:level]) for level in range(len(parts))] for parts in listing.images}


# The shapes in the manual


def _names_at(level: int, folders: Collection[Parts]) -> set[str]:
    return {parts[level] for parts in folders if len(parts) > level}


def _repeated_at(level: int, folders: Collection[Parts]) -> set[str]:
    """The keys of the names that this level has inside more than one folder."""
    parents = defaultdict(set)
    for parts in folders:
        if len(parts) > level:
            parents[names.key(parts[level])].add(parts[:level])
    return {name for name in parents if len(parents[name]) > 1}


def _with_groups(shape: Parts, folders: list[Parts]) -> Parts:
    return (*shape, "group") if len(_names_at(len(shape), folders)) > 1 else shape


def _shape_with_known_classes(folders: list[Parts], known_classes: Collection[str]) -> Parts | None:
    known = {names.key(name) for name in known_classes}
    shapes = []
    for level, shape in enumerate([("class",), ("domain", "class")]):
        fitting = [parts for parts in folders if len(parts) > level and names.key(parts[level]) in known]
        is_elsewhere = any(names.key(parts[-1]) in known for parts in set(folders) - set(fitting))
        if fitting and len(fitting) >= len(folders) / 2 and not is_elsewhere:
            shapes.append(_with_groups(shape, folders))
    if len(shapes) != 1 or any(_may_be_splits(_names_at(level, folders)) for level in range(len(shapes[0]))):
        return None
    return shapes[0]


def _certain_shape(folders: list[Parts]) -> Parts | None:
    tops = _names_at(0, folders)
    deep = [parts for parts in folders if len(parts) > 1]
    classes = _names_at(1, deep) or tops
    if len(classes) < 2 or _may_be_splits(tops) or _may_be_splits(classes) or _may_be_shards(classes):
        return None
    if not deep:
        return ("class",)
    class_keys = {names.key(name) for name in classes}
    has_deeper_classes = any(names.key(part) in class_keys for parts in deep for part in parts[2:] if part != parts[1])
    may_be_classes_too = _repeated_at(2, deep) and len(_names_at(2, deep)) > 1
    if has_deeper_classes or may_be_classes_too or _strangers(folders):
        return None
    is_one_domain = len(tops) == 1
    if not is_one_domain and len(_repeated_at(1, deep)) < min(2, len(class_keys) / 2):
        return None
    return _with_groups(("domain", "class"), deep)


def _strangers(folders: list[Parts]) -> set[str]:
    """The top folders that share no subfolder's name with another."""
    shared = _repeated_at(1, folders)
    tops = _names_at(0, folders)
    sharing = {parts[0] for parts in folders if len(parts) > 1 and names.key(parts[1]) in shared}
    return tops - sharing if len(tops) > 1 else set()


def _may_be_splits(folder_names: Collection[str]) -> bool:
    """Such as train, test and extra; or seg_train and seg_test."""
    return len({names.split_of(name, loosely=True) for name in folder_names} - {None}) > 1


def _may_be_shards(folder_names: Collection[str]) -> bool:
    """Such as 00000 and 01000, or part1 and part2."""
    is_numbered = all(name.isdecimal() or SHARD.fullmatch(name) for name in folder_names)
    return is_numbered and any(SHARD.fullmatch(name) for name in folder_names)


# Asking


def _question(listing: images.Listing, folders: list[Parts], known: Collection[str], exclude: Sequence[str]) -> Error:
    choices = offers(listing, known)
    if not choices:
        problem = "has only one class folder" if folders else "has no class folders"
        return Error(f"{listing.root} {problem}; arrange it as <domain>/<class>/<image>, or give a label file")
    strangers = sorted(_strangers(folders))
    if _repeated_at(1, folders) and len(strangers) == 1 and not known:
        meaning = f"To leave out {strangers[0]}, which shares no class with the others"
        choices.append(Offer(meaning, {"--exclude": [*exclude, *strangers]}))
    lines = [f"cannot tell the layout of {listing.root}. Say what each level is with --layout, or give a label file."]
    for level in range(max(map(len, listing.images))):
        lines.append(f"  level {level + 1}: {console.join(sorted(_names_at(level, listing.images)), 5)}")
    lines.append(f"  files: {console.join(next(iter(listing.images.values()))[:3])}")
    without_classes = sorted(_names_at(0, folders) - {parts[0] for parts in folders if len(parts) > 1})
    if without_classes and _names_at(1, folders):
        lines.append(
            f"If {console.join(without_classes, 3)} is a site without labels, no layout fits. List all images in a "
            "label file with the columns path, class and domain, leave its classes empty, and use adaptation.py."
        )
    return Ask("\n".join(lines), choices)


def offers(listing: images.Listing, known_classes: Collection[str]) -> list[Offer]:
    """A --layout for each level that may hold the classes, the likeliest first, and one for the files' names."""
    levels = [_names_at(level, listing.images) for level in range(max(map(len, listing.images)))]
    roles = ["split" if _may_be_splits(level) else "skip" for level in levels]
    open_levels = [k for k, level in enumerate(levels) if roles[k] == "skip" and len(level) > 1]
    texts = []
    known = {names.key(name) for name in known_classes}

    def likelihood(k: int) -> tuple[bool, bool]:
        is_known = any(names.key(name) in known for name in levels[k])
        return is_known, bool(_repeated_at(k, listing.images)) and not _may_be_shards(levels[k])

    candidates = range(len(levels)) if known and not open_levels else open_levels  # new data may have one class
    for k in sorted(candidates, key=likelihood, reverse=True):
        chosen = [*roles[:k], "class", *roles[k + 1 :]]
        others = [other for other in open_levels if other != k]
        if others and others[0] < k:
            chosen[others.pop(0)] = "domain"
        if others:  # the subfolders may be patients, or mere batches
            texts.append("/".join([*chosen[: others[0]], "group", *chosen[others[0] + 1 :]]))
        texts.append("/".join(chosen))
    found = [_offer(listing, re.sub("(/skip)+$", "", text)) for text in texts]
    folders = re.sub("(^|/)(skip/?)+$", "", "/".join(roles))
    for pattern in IN_FILE_NAMES:
        in_names = _offer(listing, f"{folders}/{pattern}".lstrip("/"))
        if in_names:
            found.append(in_names)
            break
    return [offer for offer in found if offer]


def _offer(listing: images.Listing, text: str) -> Offer | None:
    """None if this layout cannot work, or if its classes are hardly fewer than the images."""
    seen = defaultdict(set)
    try:
        found = [roles for roles in map(layout.parse(text).read, listing.relative_paths()) if roles]
    except Error:
        return None
    for roles in found:
        for role in set(roles) & set(layout.ROLES):
            seen[role].add(roles[role])
    is_numbering = not any(character.isalpha() for name in seen["class"] for character in name)
    if "{" in text and (is_numbering or not 1 < len(seen["class"]) <= len(found) / 3):
        return None
    meaning = f"For the classes {console.join(sorted(seen['class']), 6)}"
    for role in "domain", "split", "group":
        if seen[role]:
            meaning += f"; {role}s {console.join(sorted(seen[role] - {''}), 4)}"
    return Offer(meaning, {"--layout": [text]})


# Applying the layout


def _make_table(listing: images.Listing, layout_of: dict[Parts, str]) -> Table:
    rows = []
    left_out = []
    other_splits = set()
    for parts, files in listing.images.items():
        pattern = layout.parse(layout_of[parts])
        for file in files:
            path = "/".join((*parts, file))
            found = pattern.read(path)
            if found is None:
                left_out.append(Path(listing.root, path))
                continue
            domain, side, group = layout.values(found)
            if found.get("split") and not side:
                other_splits.add(found["split"])
            rows.append(Row(path, domain, found["class"], found["name"], side, group))
    if not rows:
        raise Error(f"no image in {listing.root} fits --layout {pattern.text}, such as {path}; name fewer levels")
    if left_out:
        console.say(f"skipped {len(left_out):,} images that are not inside a class folder: {console.join(left_out)}")
    if other_splits:
        listed = console.join(sorted(other_splits))
        console.say(f"{listed} are not named train, val or test, so their images are pooled and split anew")
    rows.sort(key=lambda row: row.domain)
    return Table(listing.root.resolve().name, listing.root, listing.root, rows)
