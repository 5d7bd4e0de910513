"""A run's record of the images and groups that it has seen, so that `--on` never scores them as new.

trained-on.txt and seen.json hold hashes and looks. They hold no image and no name.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanodg import Error, console, settings
from nanodg.datasets import table
from nanodg.own import columns, decoder, look_alikes, reader
from nanodg.runs import opening, reading


def record(assignments: Sequence[tuple[table.Row, str]], looks: look_alikes.Looks) -> dict[str, Any]:
    """What seen.json holds for a user's own data, beside the hashes that every run writes."""
    rows = [row for row, side in assignments if side in ("train", "validation")]
    return {
        "groups": sorted({_group_hash(row.group) for row in rows if row.group}),
        "looks": {row.content: looks.look_of[row.content] for row in rows},
    }


def _group_hash(group: str) -> str:
    """A run's folder keeps this in place of a patient's name."""
    return hashlib.sha256(ascii(group).encode()).hexdigest()[:24]


def new_to(
    run: opening.FinishedRun, rows: list[table.Row], looks: look_alikes.Looks, s: settings.Shared
) -> tuple[NDArray[np.bool_], list[str]]:
    """Which images are new to the run, and notes on the others. `s` is how the rows were read."""
    hashes = run.folder / "trained-on.txt"
    trained_on = set(hashes.read_text().split() if hashes.exists() else [])
    record = reading.read_json(run.folder / "seen.json") if (run.folder / "seen.json").exists() else {}
    validated_on = set(record.get("validation", []))
    trained = np.array([row.content in trained_on for row in rows])
    selected = np.array([row.content in validated_on for row in rows]) & ~trained
    is_other_image = ~trained & ~selected
    seen_groups = set(record.get("groups", []))
    related = np.array([_group_in(run, row, s) in seen_groups for row in rows]) & is_other_image
    if related.sum() > is_other_image.sum() / 2:
        raise _question(int(related.sum()), int(is_other_image.sum()), s)

    is_new = is_other_image & ~related
    alike = np.zeros(len(rows), bool)
    if s.look_alikes != "keep" and record.get("looks") and is_new.any():
        others = [row for row, new in zip(rows, is_new, strict=True) if new]
        alike[is_new] = _look_like_seen_ones(run, others, looks, record["looks"], s.look_alikes == "ask")
        is_new &= ~alike

    notes = []
    if not is_new.all():
        notes.append(
            f"images left out of every table: {trained.sum():,} that the run trained on, "
            f"{selected.sum():,} that selected its checkpoint, {related.sum():,} more from groups that it has seen, "
            f"{alike.sum():,} that look like images that it has seen"
        )
    if not record and run.settings.family == "images":
        unrecorded = "validation images and groups" if hashes.exists() else "training and validation images"
        notes.append(f"this older run has no record of its {unrecorded}, so those may count here")
    return is_new, notes


def _look_like_seen_ones(
    run: opening.FinishedRun, rows: list[table.Row], ours: look_alikes.Looks, seen_looks: dict[str, str], ask: bool
) -> list[bool]:
    new_looks = {row.content: ours.look_of[row.content] for row in rows}
    both = look_alikes.Looks(seen_looks | new_looks, ours.root, ours.cache)
    theirs = [table.Row("", "", "", "", content=content) for content in seen_looks]
    if ask and both.are_many(rows, theirs):
        path_of = _paths_of_seen_images(run, ours.cache)
        theirs = [row._replace(path=path_of.get(row.content, "")) for row in theirs]
        both.ask_if_many(rows, theirs, "new images look like images that the run has seen")
    alike = set(both.among(rows, theirs))
    return [row in alike for row in rows]


def _paths_of_seen_images(run: opening.FinishedRun, cache: Path) -> dict[str, str]:
    """By their content. A run's folder holds no image, so this reads the run's data, if that is still in place."""
    with suppress(Error):
        listed = reader.read(run.settings)
        limits = run.config.get("pixel_range")
        scaling = (limits[0], limits[1]) if limits else decoder.scaling_for(run, {})
        images = table.decode(listed, decoder.Decoder(run.settings.image_size, scaling), cache)
        return {row.content: str((listed.root / row.path).absolute()) for row in images.rows}
    return {}


def _group_in(run: opening.FinishedRun, row: table.Row, s: settings.Shared) -> str:
    """The hash that the run would have for this row's group. It may have been trained without --groups-per-domain."""
    group = row.group
    if s.groups_per_domain and not run.settings.groups_per_domain and row.domain in run.config["domains"]:
        group = group.partition("/")[2]
    return _group_hash(group)


def _question(related: int, total: int, s: settings.Shared) -> console.Ask:
    offers = []
    if not s.groups_per_domain:
        offers.append(console.Offer("If each domain names its own groups", {"--groups-per-domain": []}))
    without_groups = columns.as_flag(columns.parse_flag(s.columns) | {"group": ""})
    offers.append(console.Offer("To score new images of groups that the run knows", without_groups))
    problem = f"{related:,} of the {total:,} new images are in groups that the run has seen, and would be left out."
    return console.Ask(problem, offers)
