"""Reads a user's own data, a folder or a label file, into a table."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from nanodg import Error, console, settings
from nanodg.console import Ask, Offer
from nanodg.datasets import images, names
from nanodg.datasets.table import Table
from nanodg.own import columns, folders, label_file, skipping, spreadsheet

TABLE_SUFFIXES = (*spreadsheet.SUFFIXES, ".json", ".jsonl", ".xlsx", ".xls", ".ods", ".parquet")
PROSE = re.compile("readme|licen[cs]e|copying|citation|notes", re.IGNORECASE)  # a .txt file that is no table


class Options(NamedTuple):
    """The flags that say how to read the data, and what a trained run knows of it."""

    layout: str | None = None
    columns: Sequence[str] = ()
    skip: Sequence[str] = ()
    skip_bad_rows: bool = False
    groups_per_domain: bool = False
    exclude: Sequence[str] = ()
    known_classes: Collection[str] = ()
    saved_columns: Sequence[str] = ()


def read(s: settings.Shared, classes: Collection[str] = (), saved_columns: Sequence[str] = ()) -> Table:
    """The folder or label file that `s` names. `classes` and `saved_columns` are those of a trained run."""
    source = Path(s.dataset).expanduser()
    if not s.dataset or not source.exists():
        hint = "" if classes or source.is_absolute() else f", or choose from {', '.join(settings.DATASETS)}"
        raise Error(f"there is no folder or label file {s.dataset!r}; give the path where it is now{hint}")
    flags = {name: getattr(s, name) for name in (*settings.READING, "exclude")}
    options = Options(**flags, known_classes=classes, saved_columns=saved_columns)
    if source.is_dir():
        table = _read_folder(source, options)
    else:
        table = _read_label_file(source, options)
        table.exclude(options.exclude)
    if columns.parse_flag(options.columns).get("group") == "":
        table.rows = [row._replace(group="") for row in table.rows]
    if options.groups_per_domain:
        table.rows = [row._replace(group=row.group and f"{names.key(row.domain)}/{row.group}") for row in table.rows]
    return table


def leave_out_unlabelled(table: Table, domains: Sequence[str]) -> None:
    if domains:
        console.say(f"left out {console.join(domains)}: a domain without labels can only be the --target")
        table.exclude(domains)


def _read_label_file(file: Path, options: Options) -> Table:
    for_training = not options.known_classes
    flags = label_file.Flags(options.columns, options.saved_columns, options.skip, options.skip_bad_rows, for_training)
    return label_file.read(file, flags._replace(layout=options.layout))


def _read_folder(root: Path, options: Options) -> Table:
    top_folders = [entry.name for entry in images.entries(root) if entry.is_dir()]
    unread = {name: names.match(name, top_folders) for name in options.exclude}
    listing = images.walk(root, unread=[folder for folder in unread.values() if folder])
    by_split = _label_file_of_each_split(listing)
    if by_split and not options.layout:
        table = _join_splits(root, by_split, options)
    else:
        table = _read_levels(listing, options)
    table.exclude([name for name, folder in unread.items() if folder is None])
    return table


def _read_levels(listing: images.Listing, options: Options) -> Table:
    """The folders' names give the classes."""
    listing.need_images()
    listing.keep(skipping.without_masks(listing.root, listing.relative_paths(), options.skip))
    if not options.layout:
        _stop_at_a_table(listing, options)
    if any(not word.endswith("=") for word in options.columns):
        raise Error(f"--columns is for a label file, and {listing.root} is a folder; give that file's path")
    return folders.read(listing, options.layout, options.known_classes, options.exclude)


def _tables(listing: images.Listing) -> list[Path]:
    found = [Path(path) for path in listing.other_files if path.lower().endswith(TABLE_SUFFIXES)]
    return [path for path in found if not (path.suffix.lower() == ".txt" and PROSE.search(path.name))]


def _stop_at_a_table(listing: images.Listing, options: Options) -> None:
    """If a table may hold the labels, the folders may be sites or patients, and not classes."""
    with_images = {parts[0] for parts in listing.images if parts}
    tables = []
    for path in _tables(listing):
        parts = path.relative_to(listing.root).parts
        is_at_top = len(parts) == 1
        is_in_its_own_folder = len(parts) == 2 and parts[0] not in with_images
        is_in_a_split = len(parts) == 2 and names.split_of(parts[0]) == "train"
        is_skipped = skipping.matches("/".join(parts), options.skip)
        if (is_at_top or is_in_its_own_folder or is_in_a_split) and not is_skipped:
            tables.append(path)
    if not tables:
        return
    problem = f"{console.join(tables, 3)} may hold the labels of the images in {listing.root}."
    readable = [path for path in tables if path.suffix.lower() in spreadsheet.SUFFIXES]
    if not readable:
        problem += " If so, save the labels as a CSV file with the columns path and class, and give that."
    readable = [path for path in readable if "submission" not in path.stem.lower()]  # Kaggle's has made-up labels
    if not options.known_classes:  # they are to be trained on
        readable = [path for path in readable if names.split_of(path.stem, loosely=True) in ("train", None)]
    offers = [Offer(f"To read {path.name}", {"--dataset": [str(path)]}) for path in readable[:3]]
    raise Ask(problem, offers + folders.offers(listing, options.known_classes))


def _label_file_of_each_split(listing: images.Listing) -> dict[Path, str]:
    """Each file and its side, if the top folders are train, valid and test, and each has one CSV file."""
    sides = {parts[0]: names.split_of(parts[0]) for parts in listing.images if parts}
    in_top_folders = [path for path in _tables(listing) if path.parent.parent == listing.root]
    found = {}
    for folder, side in sides.items():
        own = [path for path in in_top_folders if path.parent.name == folder and path.suffix in (".csv", ".tsv")]
        if side is None or len(own) != 1:
            return {}
        found[own[0]] = side
    return found


def _join_splits(root: Path, side_of: dict[Path, str], options: Options) -> Table:
    table = Table(root.resolve().name, root, root, [])
    for file, side in side_of.items():
        part = _read_label_file(file, options)
        for rows, joined in (part.rows, table.rows), (part.bad_rows, table.bad_rows):
            for row in rows:
                joined.append(row._replace(path=Path(file.parent.name, row.path).as_posix(), split=side))
    table.rows.sort(key=lambda row: (row.domain, row.path))
    return table
