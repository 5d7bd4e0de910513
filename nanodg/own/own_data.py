"""A user's folder or label file as a dataset. This is the one file of nanodg/own that the core imports."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from numpy.typing import NDArray

from nanodg import console, settings
from nanodg.datasets import table
from nanodg.own import dealing, decoder, estimates, look_alikes, pixel_ranges, reader, seen, units
from nanodg.reports import result
from nanodg.training import batches, image_files

SERIES_OFFERS = [
    console.Offer("If each series is a group, such as a patient or a video", {"--series": ["groups"]}),
    console.Offer("If they are kinds of unrelated images, and there are no groups", {"--series": ["kinds"]}),
]


class OwnData(image_files.ImageFiles):
    def __init__(self, s: settings.Shared) -> None:
        console.detail(f"listing the images of {s.dataset}")
        self.listed = reader.read(s)
        super().__init__(s, self.listed.domains)
        self.only_targets = self.listed.unlabelled_domains
        labelled = self.sources(None)
        self.usual_targets = [*labelled] if len(labelled) > 1 else [None]
        self._decoded = cache(self._decode)
        self._doubt = ""  # of any split so far

    def make_splits(self, target: str | None, saved_sides: Mapping[str, str]) -> batches.Splits:
        s = self.settings
        in_target = self.held_out(target)
        unused = tuple(name for name in self.only_targets if name != target)
        images, looks, pixel_range = self._scaled(unused, in_target)
        sides = image_files.as_saved(images.rows, saved_sides)
        doubt = ""
        if sides is None:
            sides, doubt = dealing.split(images.rows, looks, in_target, s, self.split_seed)
            sides = self.with_prior_shift(images.rows, sides)
        self._doubt = self._doubt or doubt
        name = self.listed.name
        if name in settings.DATASETS:  # so that a user's folder is never taken for the benchmark
            name += "/"
        splits = self.from_sides(images, sides, target, name)
        if target in self.only_targets:
            splits.target = None
        trials = units.trials(images.rows, looks.photo_of, s)
        splits.extras = Extras(splits, looks, trials, self.listed.bad_rows, pixel_range, doubt)
        return splits

    def _decode(
        self, unused: tuple[str, ...], scaling: pixel_ranges.Scaling
    ) -> tuple[table.Decoded, look_alikes.Looks]:
        listed = replace(self.listed)
        reader.leave_out_unlabelled(listed, unused)
        images = self.decode(listed, decoder.Decoder(self.settings.image_size, scaling))
        looks = look_alikes.Looks(decoder.looks(images), listed.root, settings.cache_folder(self.settings))
        looks.name_those_whose_labels_differ(images.rows)
        return images, looks

    def _scaled(
        self, unused: tuple[str, ...], in_target: list[str]
    ) -> tuple[table.Decoded, look_alikes.Looks, pixel_ranges.Range | None]:
        """Images with more than 8 bits are decoded a second time, with one range."""
        flag = self.settings.pixel_range
        images, _ = self._decoded(unused, "each")
        found = pixel_ranges.for_training(decoder.extents(images), in_target, flag)
        scaling: pixel_ranges.Scaling = "type" if flag == ("type",) else "each"
        if found is not None:
            console.say(f"in images with more than 8 bits, {found.low:g} is black and {found.high:g} is white")
            scaling = (found.low, found.high)
        return *self._decoded(unused, scaling), found

    def results_table(self, runs: list[dict[str, Any]]) -> tuple[list[list[str]], list[str]]:
        with_a_target = [run for run in runs if run["target"] is not None]
        results = [one for run in with_a_target for one in result.for_each_target(run)]
        targets = [(f"target {one['target']}", one["target_estimate"]) for one in results]
        sources = [(f"in-domain, {run['target'] or 'none'} held out", run["in_domain_estimate"]) for run in runs]
        grid, notes = estimates.table(targets + sources, "scored on")
        return grid, notes + _about_series(self._doubt)


def _about_series(doubt: str) -> list[str]:
    if not doubt:
        return []
    remedies = [f"{offer.meaning}, give {' '.join(console.with_flags([], offer.flags))}." for offer in SERIES_OFFERS]
    return [f"There is no in-domain accuracy, because {doubt}, and every series trains.", *remedies]


@dataclass
class Extras(batches.Extras):
    """What a run on a user's own data records and reports, beyond what every run does."""

    splits: batches.Splits
    looks: look_alikes.Looks
    trials: NDArray[Any]  # each file's trial and cluster; see units.trials
    bad_rows: list[table.Row]  # those that --skip-bad-rows has left out
    pixel_range: pixel_ranges.Range | None
    doubt: str  # why there are no test images, if the file names are the reason

    def check(self) -> None:
        if self.doubt and not self.splits.target:
            problem = f"{self.doubt}. Test images from a series that also trains may give too high an accuracy."
            raise console.Ask(problem, SERIES_OFFERS)

    def identity(self) -> list[object]:
        return [self.splits.classes]  # the fingerprint ignores letter case

    def notes(self) -> list[str]:
        return [dealing.describe([row for row, _ in self.splits.assignments]), *_about_series(self.doubt)]

    def config(self) -> dict[str, Any]:
        return {"pixel_range": self.pixel_range}

    def other_rows(self) -> list[tuple[table.Row, str]]:
        return [(row, "bad row") for row in self.bad_rows]

    def seen(self) -> dict[str, Any]:
        return seen.record(self.splits.assignments, self.looks)

    def estimate(self, logits: NDArray[Any], y: NDArray[Any], is_scored: list[bool]) -> dict[str, Any] | None:
        return estimates.of(logits, y, self.trials[is_scored], self.splits.classes)
