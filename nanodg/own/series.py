"""Files whose names share a beginning, such as patient12_ or hole_, are a series.

A name cannot tell a subject, who must stay on one side of the split, from a kind, which must be trained on. So a class
with many series is taken to have subjects. With a few series, every one trains, and none gives an in-domain accuracy.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence

from nanodg.datasets import names
from nanodg.datasets.splitting import sharing
from nanodg.datasets.table import Row

MANY = 10  # series in a class
Series = dict[int, str]  # the beginning of each row that is in a series


def of(rows: Sequence[Row]) -> Series:
    """A beginning ends with the first word that differs among a class's files at one site. Groups have no series."""
    words = {i: _words(row) for i, row in enumerate(rows) if not row.group}
    found = {}
    for members in sharing(words, lambda i: (rows[i].domain, rows[i].label, rows[i].split)):
        length = len(os.path.commonprefix([words[i] for i in members])) + 1
        found.update({i: " ".join(words[i][:length]) for i in members if len(words[i]) > length})
    for copies in sharing(list(found), lambda i: rows[i].content):
        if len({found[i] for i in copies}) > 2:  # a blank frame in every patient is no sign that they are related
            for i in copies:
                del found[i]
    photos = {(rows[i].domain, beginning, *words[i]) for i, beginning in found.items()}
    sizes = Counter(photo[:2] for photo in photos)
    return {i: beginning for i, beginning in found.items() if sizes[rows[i].domain, beginning] > 1}


def name_without_class(row: Row) -> str:
    """A label file's paths may have class folders. Without those, one patient's images meet across classes."""
    *folders, file = names.fold(row.name).split("/")
    return "/".join([*(folder for folder in folders if folder != names.fold(row.label)), file])


def _words(row: Row) -> list[str]:
    """patient12/left3.png gives patient12, left and 3."""
    stem, _ = os.path.splitext(name_without_class(row))
    stem, _, _ = stem.partition(".rf.")  # Roboflow's versions of a photo have one name
    *words, last = re.findall(r"[^\W_]+", stem) or [""]
    ending = re.search(r"(?<=\D)\d+$|(?<=\d)\D+$", last)
    return [*words, last[: ending.start()], ending[0]] if ending else [*words, last]


def subjects_and_kinds(rows: Sequence[Row], chosen: list[int], flag: str) -> tuple[Series, Series]:
    """Sorts the series among these rows. `flag` is the value of --series."""
    everywhere = of(rows)
    found = {i: everywhere[i] for i in chosen if i in everywhere}
    if flag != "ask":
        return (found, {}) if flag == "groups" else ({}, found)
    of_subjects = set()
    for members in sharing(found, lambda i: rows[i].label):
        beginnings = {found[i] for i in members}
        if len(beginnings) >= MANY:
            of_subjects |= beginnings
    subjects = {i: beginning for i, beginning in found.items() if beginning in of_subjects}
    return subjects, {i: beginning for i, beginning in found.items() if beginning not in of_subjects}


def doubt(rows: Sequence[Row], chosen: list[int], kinds: Series) -> str:
    """Names a class that could hardly be tested without images from series that also train. Empty if there is none."""
    without_a_given_side = [i for i in chosen if not rows[i].split]
    for members in sharing(without_a_given_side, lambda i: rows[i].label):
        beginnings = [kinds[i] for i in members if i in kinds]
        if len(beginnings) > len(members) / 2:
            examples = ", ".join(sorted(set(beginnings)))
            return f"the file names of the class {rows[members[0]].label} come in a few series ({examples})"
    return ""
