"""From --dataset and --target to a run's splits."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from nanodg import Error, console, data, settings
from nanodg.sources import benchmarks, catalogue, folders, names, splitting, spreadsheet, table
from nanodg.sources.table import TEST, TRAIN, VALIDATION, Domain
from nanodg.training.batches import Index, Split, Splits


def read_table(
    path: str, layout: str | None, exclude: Collection[str] = (), classes: Collection[str] = ()
) -> table.Table:
    """The user's folder or CSV file. `classes` are a trained model's, which help to find a folder's layout."""
    source = Path(path).expanduser()
    if path and source.is_dir():
        return folders.read(source, layout, exclude, classes)
    if not source.is_file():
        raise Error(
            f"unknown dataset {path!r}; choose from {', '.join(settings.DATASETS)}, or give a folder or CSV file"
        )
    if source.suffix.lower() not in spreadsheet.SUFFIXES:
        raise Error(f"{source} is not a folder or a CSV file; save a spreadsheet as CSV, and unpack an archive")
    if layout:
        raise Error(f"--layout is for folders, and {source} is a file; leave the flag out")
    listed = spreadsheet.read(source)
    listed.exclude(exclude)
    return listed


def image_domains(images: table.Decoded, sides: list[str]) -> dict[str, Domain]:
    """`sides` has each row's side of the split. A target's images are its test part."""
    part_of = {"train": TRAIN, "validation": VALIDATION, "test": TEST, "target": TEST, "dropped": -1}
    number_of = {name: j for j, name in enumerate(images.classes)}
    result = {}
    for name, pixels in images.pixels.items():
        result[name] = Domain(pixels, labels=np.full(len(pixels), -1), parts=np.full(len(pixels), -1))
    for row, place, side in zip(images.rows, images.places, sides, strict=True):
        result[row.domain].labels[place] = number_of[row.label]
        result[row.domain].parts[place] = part_of[side]
    return result


def domain_names(s: settings.Shared) -> list[str]:
    """The domains that are not excluded. It downloads nothing."""
    if s.own_data:
        return read_table(s.dataset, s.layout, s.exclude).domains
    if s.dataset in catalogue.BENCHMARKS:
        return names.without(catalogue.BENCHMARKS[s.dataset].images, s.exclude)
    return names.without(data.DIGIT_SETS[s.dataset].domains, s.exclude)


def _own_target(s: settings.Shared) -> str | None:
    return data.DIGIT_SETS[s.dataset].target if s.dataset in data.DIGIT_SETS else None


def rules(s: settings.Shared) -> splitting.Rules:
    return splitting.Rules(s.validation, s.test, s.balance_classes, s.own_data)


def targets(s: settings.Shared, domains: list[str]) -> list[str | None]:
    """The domains to hold out, one after another. None holds out nothing."""
    if s.target is None:
        if _own_target(s) in domains:
            return [_own_target(s)]
        return [*domains] if len(domains) > 1 else [None]
    if s.target.lower() == "none" and s.target not in domains:
        return [None]
    if s.target in s.exclude:
        raise Error(f"{s.target} is both --target and --exclude; hold out another domain")
    return [names.choose("--target", s.target, domains)]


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
        listed = read_table(s.dataset, s.layout, s.exclude) if s.own_data else benchmarks.read(settings.request(s))
        self.name = listed.name
        self.domains = listed.domains
        targets(s, self.domains)
        if s.own_data and self.name in settings.DATASETS:  # so that a user's folder is never taken for the benchmark
            self.name += "/"
        self.images = table.decode(listed, s.image_size, settings.cache_folder(s))
        if len(self.images.classes) < 2:
            raise Error(
                f"{listed.source} has readable images of only one class, {self.images.classes[0]!r}; add another"
            )
        if not s.own_data:
            benchmarks.report_differences(s.dataset, self.images.rows, len(self.images.classes))

    def split(self, target: str | None) -> Splits:
        s = self.settings
        others = [name for name in self.domains if name not in (target, _own_target(s))]
        if not others:
            raise Error("no source domain is left to train on; give --target none, or --exclude less")
        if self.images is None:
            digits = data.load_digits(settings.request(s))
            domains = data.digit_domains(s, digits, others, target)
            splits = self._splits(domains, target, list("0123456789"), digits.fingerprint)
            if target is not None:
                splits.unlabelled = _unlabelled(domains[target], np.arange(len(domains[target].labels)), s.image_size)
            return splits
        sides = splitting.split(self.images.rows, target, rules(s))
        domains = image_domains(self.images, sides)
        splits = self._splits(domains, target, self.images.classes, self.images.fingerprint())
        splits.assignments = list(zip(self.images.rows, sides, strict=True))
        splits.empty_classes = self.images.empty_classes
        if target is not None:
            splits.unlabelled = _unlabelled(domains[target], _to_adapt_to(self.images, sides, target), s.image_size)
        return splits

    def _splits(self, domains: dict[str, Domain], target: str | None, classes: list[str], fingerprint: str) -> Splits:
        s = self.settings
        others = [name for name in domains if name != target]
        # The user's own split may keep a whole domain for validation or test. That domain is not a source.
        sources = [name for name in others if (domains[name].parts == TRAIN).any()]

        def part(chosen: list[str], which: int) -> Split:
            rows = [np.flatnonzero(domains[name].parts == which) for name in chosen]
            numbers = [sources.index(name) if name in sources else -1 for name in chosen]
            return Split([domains[name] for name in chosen], rows, s.image_size, numbers)

        sizes = []
        for name, domain in domains.items():
            role = "target" if name == target else "source" if name in sources else "not trained on"
            sizes.append((name, role, [int((domain.parts == which).sum()) for which in (TRAIN, VALIDATION, TEST)]))
        return Splits(
            name=self.name,
            fingerprint=fingerprint,
            classes=classes,
            domains=sources,
            held_out=target,
            all_targets=targets(replace(s, target=None), self.domains),
            train=part(sources, TRAIN),
            validation=part(others, VALIDATION),
            test=part(others, TEST),
            target=None if target is None else part([target], TEST),
            sizes=sizes,
        )


def _to_adapt_to(images: table.Decoded, sides: list[str], target: str) -> Index:
    """The target's images that are not scored, if it has any, as in DomainNet. Otherwise, those that are."""
    own = [i for i, row in enumerate(images.rows) if row.domain == target]
    chosen = [i for i in own if sides[i] == "dropped"] or own
    chosen.sort(key=lambda i: images.rows[i].digest)  # the order of the files would give away their classes
    return np.array([images.places[i] for i in chosen])


def _unlabelled(target: Domain, rows: Index, size: int) -> Split:
    hidden_labels = np.full_like(target.labels, -1)
    return Split([target._replace(labels=hidden_labels)], [rows], size, numbers=[-1])


def load(s: settings.Shared) -> Splits:
    """The splits for the first target that `s` names."""
    dataset = Dataset(s)
    return dataset.split(targets(s, dataset.domains)[0])
