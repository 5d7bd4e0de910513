"""Reads a label file, with a row for each image, into a table. All its bad rows are reported together."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nanodg import Error, console
from nanodg.console import Ask, Offer
from nanodg.datasets import names
from nanodg.datasets.table import NO_CLASS, NO_DOMAIN, Row, Table
from nanodg.own import columns, layout, skipping, spreadsheet
from nanodg.own.finder import Finder

NO_VALUE = re.compile(r"|\?|#(N/A|NV|\w+[!?]|DIV/0!)|N/A|n/a|NaN|nan|<NA>|NULL|null")  # as spreadsheets and R write it
NO_GROUP = {"-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown"}
JOINERS = ";,| "  # between two classes in one cell
RECIPE = "docs/data.md shows how to fill such cells, under Choosing rows and merging classes."
# The faults of a row
EMPTY = "with an empty cell"
TOO_LONG = "with more cells than the header; put quotes around a value with a comma"
SEVERAL_CLASSES = "with several classes"
UNMARKED = "that mark no class; if those are a class of their own, add a column for it"
MISSING = "whose image is missing"
CONTRADICTED = "that contradict each other"


class Flags(NamedTuple):
    columns: Sequence[str] = ()
    saved_columns: Sequence[str] = ()  # a trained run's
    skip: Sequence[str] = ()
    skip_bad_rows: bool = False
    for_training: bool = False
    layout: str | None = None  # its roles are taken from the paths, and not from columns


@dataclass
class Entry:
    """One row of the file."""

    line: int
    name: str  # of the image, as it is listed
    label: str
    domain: str
    split: str
    group: str
    class_column: str = ""  # as --columns names it
    is_one_hot: bool = False
    path: str = ""  # of the image, from the file's folder
    faults: dict[str, str] = field(default_factory=dict)  # each kind, with a detail for the message


class Trial(NamedTuple):
    """Another way to look for the images, and the offer that would choose it."""

    offer: Offer
    finder: Finder
    skip: Sequence[str]


def read(file: Path, flags: Flags) -> Table:
    given = columns.parse_flag(flags.saved_columns) | columns.parse_flag(flags.columns)
    entries = _entries(file, flags, needs_class=True)
    if flags.layout:
        _read_paths(file, entries, layout.parse(flags.layout))
    elif "class" not in columns.parse_flag(flags.columns):
        _check_numbered_folders(file, entries, flags)
    _mark_empty_classes(entries)
    _mark_joined_classes(entries, given.get("joiners", JOINERS))
    _mark_contradictions(entries)
    good = _without_bad_rows(file, entries, flags)
    has_split = given.get("split") == "" or any(entry.split for entry in good)
    if not has_split:
        _split_by_folders(file, good, flags)
    by_path = {entry.path: entry for entry in good}
    paths = skipping.without_masks(file.parent, list(by_path), [p for p in flags.skip if p == skipping.KEEP_ALL])

    top = _top(paths)
    rows = [_row(by_path[path], top) for path in paths]
    rows.sort(key=lambda row: (row.domain, row.path))  # the order of the rows must not change a run
    bad_rows = [_row(entry, top) for entry in entries if entry.faults]
    return Table(file.stem, file, file.parent, rows, bad_rows)


def read_images(file: Path, flags: Flags) -> list[Entry]:
    """For prediction: the rows in the file's order. They need no class."""
    return _without_bad_rows(file, _entries(file, flags, needs_class=False), flags)


def _top(paths: Sequence[str]) -> str:
    """The folder that absolute paths share. Names leave it out, so that the data may move."""
    absolute = [os.path.dirname(path) for path in paths if os.path.isabs(path)]
    return os.path.join(os.path.commonpath(absolute), "") if absolute else ""


def _row(entry: Entry, top: str) -> Row:
    path = entry.path or entry.name
    return Row(path, entry.domain, entry.label, path.removeprefix(top), entry.split, entry.group)


# From cells to entries


def _entries(file: Path, flags: Flags, needs_class: bool) -> list[Entry]:
    given = columns.parse_flag(flags.columns)
    saved = columns.parse_flag(flags.saved_columns)
    sheet = spreadsheet.read(file, given.get("encoding"), columns.header_names(saved | given))
    finder = Finder(file.parent, given.get("folder", ""))
    in_paths = layout.parse(flags.layout).roles if flags.layout else []
    chosen = columns.choose(sheet, finder, given, saved, needs_class, in_paths)
    console.say(columns.describe(sheet, chosen))
    entries = [_entry(sheet, line, chosen, saved | given) for line in sheet.lines]
    _join_domains(entries)
    return _with_images(file, entries, finder, flags)


def _entry(sheet: spreadsheet.Sheet, line: spreadsheet.Line, chosen: columns.Chosen, given: columns.Given) -> Entry:
    cell = {role: spreadsheet.value(line.cells[positions[0]]) for role, positions in chosen.items()}
    group = cell.get("group", "")
    has_group = not NO_VALUE.fullmatch(group) and group.lower() not in NO_GROUP
    entry = Entry(
        line=line.number,
        name=cell["path"],
        label=cell.get("class", NO_CLASS),
        domain=cell.get("domain", NO_DOMAIN),
        split=columns.side_of(cell.get("split", ""), given) or "",
        group=names.key(group) if has_group else "",
        class_column="+".join(sheet.header[k] for k in chosen.get("class", ())),
    )
    if len(chosen.get("class", ())) > 1:  # one-hot
        marked = [sheet.header[k] for k in chosen["class"] if spreadsheet.value(line.cells[k]) == "1"]
        entry.label = "+".join(marked)
        if len(marked) > 1:
            entry.faults[SEVERAL_CLASSES] = entry.label
        entry.is_one_hot = True
    if any(line.cells[len(sheet.header) :]):
        entry.faults[TOO_LONG] = ""
    for role in "path", "domain":
        if role in cell and NO_VALUE.fullmatch(cell[role]):
            entry.faults[EMPTY] = f"the {role} is {cell[role] or 'empty'}"
    return entry


def _join_domains(entries: list[Entry]) -> None:
    """Gives each domain the commonest of its spellings."""
    spellings = defaultdict(list)
    for typed, _ in Counter(entry.domain for entry in entries).most_common():
        spellings[names.key(typed)].append(typed)
    for alike in spellings.values():
        if len(alike) > 1:
            console.say(f"{' and '.join(repr(typed) for typed in alike)} are taken for one domain")
    for entry in entries:
        entry.domain = unicodedata.normalize("NFC", spellings[names.key(entry.domain)][0])


def _read_paths(file: Path, entries: list[Entry], pattern: layout.Layout) -> None:
    found_entries = [entry for entry in entries if entry.path]
    top = _top([entry.path for entry in found_entries])
    for entry in found_entries:
        path = entry.path.removeprefix(top).replace("\\", "/")
        found = pattern.read(path)
        if found is None:
            raise Error(f"{file}, line {entry.line}: {path} does not fit --layout {pattern.text}; change the pattern")
        domain, side, group = layout.values(found)
        entry.label = found.get("class", entry.label)
        entry.domain = domain if "domain" in found else entry.domain
        entry.split = side or entry.split
        entry.group = group or entry.group


def _check_numbered_folders(file: Path, entries: list[Entry], flags: Flags) -> None:
    """Many tools number the folders 0, 1, 10, 2 in that order, so their class 2 is the folder 10."""
    found = [entry for entry in entries if entry.path]
    pairs = {(posixpath.basename(posixpath.dirname(entry.path)), entry.label) for entry in found}
    if not all(folder.isdecimal() and label.isdecimal() for folder, label in pairs):
        return
    is_one_to_one = len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})
    contradictions = sorted((folder, label) for folder, label in pairs if int(folder) != int(label))
    if is_one_to_one and len(pairs) > 1 and contradictions:
        depth = found[0].path.removeprefix(_top([entry.path for entry in found])).count("/")
        given = columns.parse_flag(flags.columns) | {"class": found[0].class_column}
        offers = [
            Offer("If the folders' names are the classes", {"--layout": ["skip/" * (depth - 1) + "class"]}),
            Offer("If the file's numbers are", columns.as_flag(given)),
        ]
        raise Ask("{} gives the images in the folder {} the class {}.".format(file, *contradictions[0]), offers)


def _split_by_folders(file: Path, entries: list[Entry], flags: Flags) -> None:
    """Folders such as train/ and test/ are the split, as in a dataset of folders. Other images are split anew."""
    sides = _sides_of_folders(entries)
    held_out = [entry for entry, side in zip(entries, sides, strict=True) if side in ("validation", "test")]
    if not held_out:
        return
    if "train" in sides:
        for entry, side in zip(entries, sides, strict=True):
            entry.split = side or ""
        others = f", except for {sides.count(None):,} that lie elsewhere" if None in sides else ""
        console.say(f"{file}: split from the images' folders{others}; --columns split= pools them")
    elif flags.for_training:  # test/ may be a test set, or a site that happens to have that name
        problem = (
            f"{file} lists images in a folder that may be held out, such as {held_out[0].path}, "
            "but no folder is called train. To keep them out of training, add a column `split`, and write test in it."
        )
        pooled = columns.parse_flag(flags.columns) | {"split": ""}
        raise Ask(problem, [Offer("To pool all the images", columns.as_flag(pooled))])


def _sides_of_folders(entries: list[Entry]) -> list[str | None]:
    """The side that each image's folders name. The folders that all of them share do not count."""
    shared = posixpath.dirname(os.path.commonprefix([entry.path for entry in entries]))
    sides = []
    for entry in entries:
        folders = entry.path.removeprefix(shared).split("/")[:-1]
        explained = names.key(entry.label), names.key(entry.domain), entry.group  # a class may be called train
        sides.append(_side_of([folder for folder in folders if names.key(folder) not in explained]))
    return sides


def _side_of(folders: Sequence[str]) -> str | None:
    """The side of a split that one of these folders is named after."""
    for folder in folders:
        side = names.split_of(folder, loosely=True)
        if side:
            return side
    return None


# Finding the images


def _with_images(file: Path, entries: list[Entry], finder: Finder, flags: Flags) -> list[Entry]:
    """Sets each entry's path. Those whose images --skip names are left out."""
    kept = []
    for entry in entries:
        fits = _fits(entry, finder, flags.skip)
        if len(fits) > 1:
            problem = f"{file}, line {entry.line}: {entry.name} fits {fits[0]} and {fits[1]}."
            offers = _offers_to_find(file, entries, entry, finder, flags)
            raise Ask(problem if offers else f"{problem} List each image by its path.", offers)
        if fits:
            entry.path = fits[0]
        elif _fits(entry, finder, skip=()):
            continue  # its image is there, and is skipped
        elif not NO_VALUE.fullmatch(entry.name):
            entry.faults[MISSING] = entry.name[:200]
        kept.append(entry)
    if len(kept) < len(entries):
        console.say(f"--skip leaves out {len(entries) - len(kept):,} of {len(entries):,} rows")
    if not kept:
        raise Error(f"--skip {console.join(flags.skip)} leaves no row of {file}; give a narrower pattern")
    return kept


def _fits(entry: Entry, finder: Finder, skip: Sequence[str]) -> list[str]:
    """The images that an entry may mean."""
    if NO_VALUE.fullmatch(entry.name):
        return []
    return [path for path in finder.find(entry.name) if not skipping.matches(path, skip)]


def _offers_to_find(file: Path, entries: list[Entry], example: Entry, finder: Finder, flags: Flags) -> list[Offer]:
    """Offers the flags that find more images. The best come first, and then the folder named like the file."""
    step = max(1, len(entries) // 200)
    sample = entries[::step]
    found_now = len(_found(sample, finder, flags.skip))
    side_of_file = names.split_of(file.stem, loosely=True)
    rank = {}
    offers = []
    for trial in _trials(example, finder, flags):
        paths = _found(sample, trial.finder, trial.skip)
        if len(paths) <= found_now or skipping.all_flat(finder.root, paths):  # masks are never offered
            continue
        side = _side_of(paths[0].split("/")[:-1])
        if flags.for_training and side in ("validation", "test"):
            continue
        offers.append(trial.offer)
        rank[trial.offer.meaning] = (-len(paths), side != side_of_file)
    offers.sort(key=lambda offer: rank[offer.meaning])
    return offers[:4]


def _trials(example: Entry, finder: Finder, flags: Flags) -> Iterator[Trial]:
    """One for each folder and each extension that the example's image has."""
    given = columns.parse_flag(flags.columns)
    for folder in finder.folders_with(example.name)[:8]:
        offer = Offer(f"For the images in {folder}", columns.as_flag(given | {"folder": folder}))
        yield Trial(offer, Finder(finder.root, folder), flags.skip)
    suffixes = {posixpath.splitext(path)[1].lower() for path in finder.find(example.name)}
    for suffix in sorted(suffixes):
        patterns = [f"*{other}" for other in sorted(suffixes - {suffix})]
        skip = [*flags.skip, *patterns]
        yield Trial(Offer(f"For the {suffix} files", {"--skip": skip}), finder, skip)


def _found(entries: list[Entry], finder: Finder, skip: Sequence[str]) -> list[str]:
    """The images of the entries that mean just one."""
    all_fits = [_fits(entry, finder, skip) for entry in entries]
    return [fits[0] for fits in all_fits if len(fits) == 1]


# Bad rows


def _mark_empty_classes(entries: list[Entry]) -> None:
    """A domain with no class at all is unlabelled, and its rows are not bad."""
    empty = [entry for entry in entries if NO_VALUE.fullmatch(entry.label) or entry.label == "NA"]
    empty_lines = {entry.line for entry in empty}
    labelled_domains = {entry.domain for entry in entries if entry.line not in empty_lines}
    for entry in empty:
        if entry.domain in labelled_domains or not labelled_domains:
            entry.faults[UNMARKED if entry.is_one_hot else EMPTY] = f"the class is {entry.label or 'empty'}"
        entry.label = NO_CLASS


def _mark_joined_classes(entries: list[Entry], joiners: str) -> None:
    """`cat dog` is two classes if `cat` and `dog` are classes too."""
    if not joiners:
        return
    labels = {entry.label for entry in entries} - {NO_CLASS}
    joined = set()
    for label in labels:
        parts = re.split(f"[{re.escape(joiners)}]+", label)
        if len(parts) > 1 and labels.issuperset(parts):
            joined.add(label)
    for entry in entries:
        if entry.label in joined:
            entry.faults[SEVERAL_CLASSES] = entry.label


def _mark_contradictions(entries: list[Entry]) -> None:
    """Rows that give one image different values. Nothing says which is right, so all of them are bad."""
    by_path = defaultdict(list)
    for entry in entries:
        if not entry.faults:
            by_path[entry.path].append(entry)
    for path, same in by_path.items():
        if len({(entry.label, entry.domain, entry.split, entry.group) for entry in same}) > 1:
            for entry in same:
                entry.faults[CONTRADICTED] = path


def _without_bad_rows(file: Path, entries: list[Entry], flags: Flags) -> list[Entry]:
    good = [entry for entry in entries if not entry.faults]
    bad = [entry for entry in entries if entry.faults]
    if not bad:
        return good
    report = _report(file, bad, len(entries))
    if flags.skip_bad_rows and good:
        console.say(f"{report}\nThey are left out.")
        return good
    given = columns.parse_flag(flags.columns)
    offers = []
    missing = [entry for entry in bad if MISSING in entry.faults]
    if missing:
        offers += _offers_to_find(file, entries, missing[0], Finder(file.parent, given.get("folder", "")), flags)
        report += f"\nImages are looked for in and below {(file.parent / given.get('folder', '')).absolute()}."
    if any(entry.faults.get(EMPTY, "").startswith("the class") for entry in bad):
        report += f"\nIf an empty class means no finding, --skip-bad-rows would drop the negatives. {RECIPE}"
    if not good and not offers:
        where = " If the images are elsewhere, give --columns folder=PATH." if missing else ""
        raise Error(f"{report}\nCorrect the file.{where}")
    if good:
        offers.append(Offer("To go on without these rows", {"--skip-bad-rows": []}))
    if all(list(entry.faults) == [SEVERAL_CLASSES] and not entry.is_one_hot for entry in bad):
        offers.append(Offer(f"If {bad[0].label!r} is one class", columns.as_flag(given | {"joiners": ""})))
    raise Ask(report, offers)


def _report(file: Path, bad: list[Entry], total: int) -> str:
    by_kind = defaultdict(list)
    for entry in bad:
        for kind, detail in entry.faults.items():
            by_kind[kind].append(f"line {entry.line} ({detail})" if detail else f"line {entry.line}")
    lines = [f"{file}: {len(bad):,} of {total:,} rows are bad."]
    lines += [f"  {len(places):,} {kind}: {console.join(places, 5)}" for kind, places in by_kind.items()]
    return "\n".join(lines)
