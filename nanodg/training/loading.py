"""From --dataset and --target to a run's splits."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nanodg import Error, console, data, settings
from nanodg.datasets import benchmarks, catalogue, look_alikes, names, own, pixel_ranges, splitting, table, units
from nanodg.datasets.table import NO_CLASS, TEST, TRAIN, VALIDATION, Domain
from nanodg.training.batches import Index, Split, Splits

MAX_VALIDATION = 5000  # about this many images are scored at each evaluation


def read_table(s: settings.Shared, classes: Collection[str] = (), saved_columns: Sequence[str] = ()) -> table.Table:
    """The user's folder or label file. `classes` and `saved_columns` are a trained run's, and help to read it."""
    source = Path(s.dataset).expanduser()
    if not s.dataset or not source.exists():
        hint = "" if classes or source.is_absolute() else f", or choose from {', '.join(settings.DATASETS)}"
        raise Error(f"there is no folder or label file {s.dataset!r}; give the path where it is now{hint}")
    flags = {name: getattr(s, name) for name in (*settings.READING, "exclude")}
    listed = own.read(source, own.Options(**flags, known_classes=classes, saved_columns=saved_columns))
    target = names.match(s.target or "", listed.domains)
    unused = [name for name in listed.unlabelled_domains if name != target]
    if unused:
        console.say(f"left out {console.join(unused)}: a domain without labels can only be the --target")
        listed.exclude(unused)
    return listed


def image_domains(images: table.Decoded, sides: list[str]) -> dict[str, Domain]:
    """`sides` has each row's side of the split. A target's images are its test part."""
    part_of = {"train": TRAIN, "validation": VALIDATION, "test": TEST, "target": TEST, "dropped": -1}
    number_of = {name: j for j, name in enumerate(images.classes)} | {NO_CLASS: -1}
    labels = {name: np.full(len(x), -1) for name, x in images.pixels.items()}
    parts = {name: np.full(len(x), -1) for name, x in images.pixels.items()}
    contents = {name: np.full(len(x), "", object) for name, x in images.pixels.items()}
    for row, place, side in zip(images.rows, images.places, sides, strict=True):
        labels[row.domain][place] = number_of[row.label]
        parts[row.domain][place] = part_of[side]
        contents[row.domain][place] = row.content
    return {name: Domain(x, labels[name], parts[name], contents[name]) for name, x in images.pixels.items()}


def domain_names(s: settings.Shared) -> list[str]:
    """The domains that are not excluded. It downloads nothing."""
    if s.own_data:
        return read_table(s).domains
    if s.dataset in catalogue.BENCHMARKS:
        return names.without(catalogue.BENCHMARKS[s.dataset].images, s.exclude)
    return names.without(data.DIGIT_SETS[s.dataset].domains, s.exclude)


def _own_target(s: settings.Shared) -> str | None:
    return data.DIGIT_SETS[s.dataset].target if s.dataset in data.DIGIT_SETS else None


def held_out(target: str | None, domains: Collection[str]) -> list[str]:
    """The domains of a target from `targets`. A+B is two, unless one domain has that name."""
    if target is None:
        return []
    return [target] if target in domains else target.split("+")


def source_names(s: settings.Shared, domains: list[str], target: str | None) -> list[str]:
    return [name for name in domains if name not in (*held_out(target, domains), _own_target(s))]


def targets(s: settings.Shared, domains: list[str]) -> list[str | None]:
    """The domains to hold out, one after another. None holds out nothing."""
    if s.target is None:
        if _own_target(s) in domains:
            return [_own_target(s)]
        return [*domains] if len(domains) > 1 else [None]
    if s.target == "" or (s.target.lower() == "none" and s.target not in domains):  # a site may be called "none"
        return [None]
    is_one_name = names.fold(s.target) in [names.fold(name) for name in (*domains, *s.exclude)]  # such as B+
    typed = [s.target] if is_one_name else s.target.split("+")
    for name in typed:
        if name in s.exclude:
            raise Error(f"{name} is both --target and --exclude; hold out another domain")
    return [joined([names.choose("--target", name, domains) for name in typed], domains)]


def joined(chosen: Collection[str], domains: list[str]) -> str:
    """The one way to write these domains as a target: in the dataset's order, with + between them."""
    in_order = [name for name in domains if name in chosen]
    target = "+".join(in_order)
    if held_out(target, domains) != in_order:
        raise Error(f"{target} cannot be held out together, as a domain has + in its name; rename that domain")
    return target


class Dataset:
    """What --dataset names. It is read once, and then split for each target."""

    def __init__(self, s: settings.Shared) -> None:
        self.settings = s
        self.name = s.dataset
        self.images: table.Decoded | None = None
        if not s.own_data:
            self.domains = domain_names(s)
            targets(s, self.domains)  # a mistyped --target is refused before any download
        if s.family != "images":
            return
        console.say(f"listing the images of {s.dataset}")
        listed = read_table(s) if s.own_data else benchmarks.read(settings.request(s))
        self.listed = listed
        self.name = listed.name
        self.domains = listed.domains
        targets(s, self.domains)
        if s.own_data and self.name in settings.DATASETS:  # so that a user's folder is never taken for the benchmark
            self.name += "/"
        self.images = self._decode("each")
        if len(self.images.classes) < 2:
            raise Error(f"{listed.source} has readable images of only one class, {self.images.classes[0]!r}; add more")
        self.differences = []
        if not s.own_data:
            self.differences = benchmarks.differences(s.dataset, self.images.rows, len(self.images.classes))
        for difference in self.differences:
            console.say(difference)

    def _decode(self, scaling: pixel_ranges.Scaling) -> table.Decoded:
        s = self.settings
        images = table.decode(self.listed, s.image_size, settings.cache_folder(s), scaling)
        if s.own_data:  # a benchmark keeps its near copies, as published results do
            images.find_look_alikes()
        return images

    def split(self, target: str | None, saved_sides: Mapping[str, str] | None = None) -> Splits:
        """`saved_sides` has the side of each path in a finished run. It is used if the paths are still the same."""
        s = self.settings
        others = source_names(s, self.domains, target)
        if not others:
            raise Error("no source domain is left to train on; give --target none, or --exclude less")
        if self.images is None:
            return self._split_digits(others, target)
        in_target = held_out(target, self.domains)
        images, pixel_range = self._scaled_for(self.images, in_target)
        sides = _as_saved(images.rows, saved_sides or {}) or self._sides(images, in_target)
        domains = image_domains(images, sides)
        splits = self._splits(domains, target, images.classes, images.fingerprint())
        splits.assignments = list(zip(images.rows, sides, strict=True))
        if s.own_data:
            splits.trials = units.trials(images.rows, by_looks=s.look_alikes != "keep")
            splits.how_split = splitting.describe(images.rows)
        splits.differs_from_benchmark = bool(self.differences)
        splits.bad_rows = self.listed.bad_rows
        splits.pixel_range = pixel_range
        if in_target:
            rows = [_to_adapt_to(images, sides, name) for name in in_target]
            splits.unlabelled = _unlabelled([domains[name] for name in in_target], rows, s.image_size)
        if target in self.listed.unlabelled_domains:
            splits.target = None
        return splits

    def _split_digits(self, sources: list[str], target: str | None) -> Splits:
        s = self.settings
        digits = data.load_digits(settings.request(s))
        in_target = held_out(target, self.domains)
        domains = data.digit_domains(s, digits, sources, in_target)
        splits = self._splits(domains, target, list("0123456789"), digits.fingerprint)
        if in_target:
            rows = [np.arange(len(domains[name].labels)) for name in in_target]
            splits.unlabelled = _unlabelled([domains[name] for name in in_target], rows, s.image_size)
        return splits

    def _scaled_for(self, images: table.Decoded, unseen: list[str]) -> tuple[table.Decoded, pixel_ranges.Range | None]:
        """Images with more than 8 bits are decoded again, with one range."""
        flag = self.settings.pixel_range
        found = pixel_ranges.for_training(images.extents(), unseen, flag)
        if found is not None:
            console.say(f"in images with more than 8 bits, {found.low:g} is black and {found.high:g} is white")
            return self._decode((found.low, found.high)), found
        if flag == ("type",):
            return self._decode("type"), None
        return images, None

    def _sides(self, images: table.Decoded, unseen: list[str]) -> list[str]:
        s = self.settings
        sources = [row for row in images.rows if row.domain not in unseen]
        in_target = [row for row in images.rows if row.domain in unseen]
        if s.look_alikes == "ask" and look_alikes.are_many(sources, in_target):
            what = f"source images look like images of the target {'+'.join(unseen)}"
            raise look_alikes.question(sources, in_target, self.listed.root, what, settings.cache_folder(s))
        rules = splitting.Rules(s.validation, s.test, s.own_data, s.balances, s.shared_groups, s.look_alikes == "keep")
        sides = splitting.split(images.rows, unseen, rules, seed=None if s.draw is None else s.seed)
        if s.prior_shift:
            sides = splitting.shift_priors(images.rows, sides, s.prior_shift, s.seed)
        return sides

    def _splits(self, domains: dict[str, Domain], target: str | None, classes: list[str], fingerprint: str) -> Splits:
        s = self.settings
        in_target = held_out(target, self.domains)
        others = [name for name in domains if name not in in_target]
        # The user's own split may keep a whole domain for validation or test. That domain is not a source.
        sources = [name for name in others if (domains[name].parts == TRAIN).any()]

        def part(chosen: list[str], which: int) -> Split:
            rows = [np.flatnonzero(domains[name].parts == which) for name in chosen]
            if which == VALIDATION:
                stride = math.ceil(sum(len(own) for own in rows) / MAX_VALIDATION)
                rows = [_thinned(own, domains[name].labels, stride) for name, own in zip(chosen, rows, strict=True)]
            numbers = [sources.index(name) if name in sources else -1 for name in chosen]
            return Split([domains[name] for name in chosen], rows, s.image_size, numbers)

        sizes = []
        for name, domain in domains.items():
            if name in in_target:
                role = "target"
            elif name in sources:
                role = "source"
            else:
                role = "not trained on"
            sizes.append((name, role, [int((domain.parts == which).sum()) for which in (TRAIN, VALIDATION, TEST)]))
        return Splits(
            name=self.name,
            fingerprint=fingerprint,
            classes=classes,
            domains=sources,
            held_out=target,
            target_names=in_target,
            all_targets=targets(replace(s, target=None), self.domains),
            train=part(sources, TRAIN),
            validation=part(others, VALIDATION),
            test=part(others, TEST),
            target=part(in_target, TEST) if in_target else None,
            sizes=sizes,
        )


def _as_saved(rows: Sequence[table.Row], saved_sides: Mapping[str, str]) -> list[str] | None:
    """Each row's side in a finished run, if that has them all. The folder above the images may have moved."""
    if not saved_sides:
        return None
    side_of = dict(zip(_below_top(list(saved_sides)), saved_sides.values(), strict=True))
    paths = _below_top([row.path for row in rows])
    if all(path in side_of for path in paths):
        return [side_of[path] for path in paths]
    console.say("the images' paths have changed since this run, so some that it trained on may now count as held out")
    return None


def _below_top(paths: list[str]) -> list[str]:
    top = os.path.commonprefix(paths).rfind("/") + 1
    return [path[top:] for path in paths]


def _thinned(rows: Index, labels: Index, stride: int) -> Index:
    """Every stride-th image of each class."""
    if stride <= 1 or not len(rows):
        return rows
    return np.concatenate([rows[labels[rows] == j][::stride] for j in np.unique(labels[rows])])


def _to_adapt_to(images: table.Decoded, sides: list[str], target: str) -> Index:
    """The target's images that are not scored, if it has any, as in DomainNet. Otherwise, those that are."""
    own = [i for i, row in enumerate(images.rows) if row.domain == target]
    chosen = [i for i in own if sides[i] == "dropped"] or own
    chosen.sort(key=lambda i: images.rows[i].digest)  # the order of the files would give away their classes
    return np.array([images.places[i] for i in chosen])


def _unlabelled(domains: list[Domain], rows: list[Index], size: int) -> Split:
    without_labels = [domain._replace(labels=np.full_like(domain.labels, -1)) for domain in domains]
    return Split(without_labels, rows, size, numbers=[-1] * len(domains))


def load(s: settings.Shared) -> Splits:
    """The splits for the first target that `s` names."""
    dataset = Dataset(s)
    return dataset.split(targets(s, dataset.domains)[0])
