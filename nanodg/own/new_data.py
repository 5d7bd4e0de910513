"""Scores a finished run on a labelled folder or label file: `python evaluate.py RUN --on DATA`."""

import itertools
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nanodg import Error, console, evaluate, files, networks, settings
from nanodg.datasets import names, table
from nanodg.own import decoder, estimates, layout, look_alikes, pixel_ranges, reader, seen, spreadsheet, units
from nanodg.reports import metrics, tables
from nanodg.runs import opening
from nanodg.training import batches, contexts, devices, image_files

THRESHOLDS = (0.0, 0.5, 0.7, 0.9, 0.99)
MOST_UNKNOWN = 0.9  # of the images; with more, an accuracy says nothing about the model
ERRORS_HEADER = "path,domain,class,predicted,confidence"
Array = NDArray[Any]
Grid = list[list[str]]


class Answers(NamedTuple):
    """Some images, and what the model says of each."""

    paths: Array
    domains: Array
    trials: Array
    y: Array  # positions in the list of classes, where those that the model lacks come last
    logits: Array

    def where(self, chosen: Array) -> "Answers":
        return Answers(*(values[chosen] for values in self))

    @property
    def is_right(self) -> NDArray[np.bool_]:
        return self.logits.argmax(1) == self.y

    @property
    def confidence(self) -> Array:
        return torch.from_numpy(self.logits).softmax(1).amax(1).numpy()

    def accuracy_text(self) -> str:
        return tables.percent(evaluate.accuracy(self.is_right) if len(self.y) else None)

    def estimate(self, classes: list[str]) -> estimates.Estimate | None:
        return estimates.of(self.logits, self.y, self.trials, classes) if len(self.y) else None


class Scored(NamedTuple):
    answers: Answers  # on the images that are new to the run
    domains: list[str]
    classes: list[str]  # the model's, and then the others
    present: list[int]  # the classes that the data has
    warnings: list[str]  # these come before the tables
    notes: list[str]


def score(run: opening.FinishedRun, s: settings.Shared) -> Scored:
    """`s` says how to read the data."""
    if s.series == "ask":
        s = replace(s, series=run.settings.series)
    s = replace(s, groups_per_domain=s.groups_per_domain or run.settings.groups_per_domain)
    if s.layout is None and _needed_a_layout_for_groups(run.settings):
        offers = [
            console.Offer("If the new paths are named alike", {"--layout": [str(run.settings.layout)]}),
            console.Offer("If they name no group", {"--layout": [""]}),
        ]
        raise console.Ask("the run took its groups from the paths, and those that it has seen must not count.", offers)
    known = run.config["classes"]
    listed = reader.read(s, known, run.settings.columns)
    reader.leave_out_unlabelled(listed, listed.unlabelled_domains)
    images = _decode(run, s, listed)
    spelling = {label: names.same_class(label, known) for label in images.classes}
    unknown = [label for label in images.classes if spelling[label] not in known]
    unknown_share = np.mean([spelling[row.label] not in known for row in images.rows])
    lacking = f"{unknown_share:.0%} of the images are of classes that the model lacks: {console.join(unknown)}"
    if unknown_share > MOST_UNKNOWN:
        raise Error(f"{lacking}. The run knows {console.join(known)}; rename the classes, or list only those")
    classes = [*known, *unknown]
    number_of = {label: classes.index(spelling[label]) for label in images.classes}
    looks = look_alikes.Looks(decoder.looks(images), listed.root, settings.cache_folder(s))
    is_new, notes = seen.new_to(run, images.rows, looks, s)
    looks.name_those_whose_labels_differ(images.rows)
    answers = Answers(
        paths=np.array([os.path.normpath(listed.root / row.path) for row in images.rows]),
        domains=np.array([row.domain for row in images.rows]),
        trials=units.trials(images.rows, looks.photo_of, s),
        y=np.array([number_of[row.label] for row in images.rows]),
        logits=_logits(run, images, devices.pick(s.device)),
    ).where(is_new)
    if networks.needs(run.model) == "context":
        notes.append("this method saw all of each domain's images, without labels, as its context")
    warnings = [f"{lacking}. They count as errors."] if unknown else []
    return Scored(answers, list(images.pixels), classes, sorted(set(number_of.values())), warnings, notes)


def report(run: opening.FinishedRun, s: settings.Shared, form: str, errors: Path | None) -> str:
    """One run's tables by domain, by class and by confidence, as "markdown" or "csv"."""
    if errors:
        _check_errors_file(errors)
    answers, domains, classes, present, warnings, other_notes = score(run, s)
    domain_grid, notes = by_domain(answers, domains, classes)
    grids = [domain_grid, by_class(answers, domains, classes, present), by_confidence(answers)]
    if len(classes) == 2:
        grids.append(sensitivity_and_specificity(answers, classes))
    grids.append(precision_and_recall(answers, classes))
    notes += other_notes + confusions(answers, classes)
    if errors:
        notes += write_errors(errors, answers, classes)
    if form == "csv":  # it has no title
        notes = warnings + notes
    return tables.page("\n\n".join([*warnings, f"{s.dataset}: accuracy (%)"]), grids, notes, form)


def _needed_a_layout_for_groups(s: settings.Shared) -> bool:
    """Without --layout, a group is read only from a column, or from the folders inside a class's."""
    if not s.layout or "group" not in layout.parse(s.layout).roles:
        return False
    return "{" in s.layout or s.dataset.lower().endswith(spreadsheet.SUFFIXES)


def _decode(run: opening.FinishedRun, s: settings.Shared, listed: table.Table) -> table.Decoded:
    size = run.settings.image_size
    images = table.decode(listed, decoder.Decoder(size), settings.cache_folder(s))
    extents = decoder.extents(images)
    scaling = pixel_ranges.from_flag(s.pixel_range) if s.pixel_range else decoder.scaling_for(run, extents)
    if scaling == "each" or not extents:
        return images
    return table.decode(listed, decoder.Decoder(size, scaling), settings.cache_folder(s))


def _logits(run: opening.FinishedRun, images: table.Decoded, device: torch.device) -> Array:
    devices.move(run.model, device)
    sources = run.config["domains"]
    needs = networks.needs(run.model)
    by_site = []
    for name, domain in image_files.image_domains(images, ["test"] * len(images.rows)).items():
        if needs == "domain" and name not in sources:
            raise Error(f"an embedding model can score only its sources, {console.join(sources)}, and not {name}")
        number = sources.index(name) if name in sources else -1
        split = batches.Split([domain], [np.flatnonzero(domain.labels >= 0)], run.settings.image_size, [number])
        split.y[:] = 0  # these are numbers of this data's classes, and not of the model's
        if needs == "context":
            contexts.check_size(name, len(split))
        with devices.tf32(False):
            by_site.append(evaluate.score(run.model, split, device, torch.float32).logits)
        if needs == "context":
            contexts.check_mix(name, by_site[-1].argmax(1).tolist())
    return np.concatenate(by_site)


# The tables


def by_domain(answers: Answers, domains: list[str], classes: list[str]) -> tuple[Grid, list[str]]:
    rows = [(name, answers.where(answers.domains == name).estimate(classes)) for name in domains]
    balanced = {name: estimate["balanced_accuracy"] for name, estimate in rows if estimate}
    if len(domains) > 1:
        rows.append(("all domains", answers.estimate(classes)))
    grid, notes = estimates.table(rows, "domain")
    if len(balanced) > 1:
        worst = min(balanced, key=lambda name: balanced[name])
        notes.append(f"worst domain: {worst}, with a balanced accuracy of {balanced[worst]:.2f}")
    return grid, notes


def by_class(answers: Answers, domains: list[str], classes: list[str], shown: list[int]) -> Grid:
    columns = domains if len(domains) > 1 else []
    grid = [["class", "images", "accuracy", *columns]]
    for j in shown:
        own = answers.where(answers.y == j)
        cells = [own.where(own.domains == name).accuracy_text() for name in columns]
        grid.append([classes[j], str(len(own.y)), own.accuracy_text(), *cells])
    return grid


def by_confidence(answers: Answers) -> Grid:
    grid = [["confidence of at least", "images", "share kept", "accuracy"]]
    if len(answers.y) == 0:
        return grid
    for threshold in THRESHOLDS:
        kept = answers.where(answers.confidence >= threshold)
        share = 100 * len(kept.y) / len(answers.y)
        grid.append([f"{threshold:g}", str(len(kept.y)), f"{share:.0f}", kept.accuracy_text()])
    return grid


def sensitivity_and_specificity(answers: Answers, classes: list[str]) -> Grid:
    """Only the user knows which of the two classes is the positive one, so there is a row for each."""
    grid = [["positive class", "sensitivity", "specificity"]]
    for j, name in enumerate(classes):
        positives = answers.where(answers.y == j)
        negatives = answers.where(answers.y != j)
        grid.append([name, positives.accuracy_text(), negatives.accuracy_text()])
    return grid


def precision_and_recall(answers: Answers, classes: list[str]) -> Grid:
    grid = [["class", "precision", "recall", "F1"]]
    if len(answers.y) == 0:
        return grid
    for j, values in metrics.f1_by_class(answers.logits.argmax(1), answers.y).items():
        grid.append([classes[j], *map(tables.percent, values)])
    return grid


def confusions(answers: Answers, classes: list[str]) -> list[str]:
    wrong = answers.where(~answers.is_right)
    pairs = Counter(zip(wrong.y, wrong.logits.argmax(1), strict=True))
    texts = [f"{classes[true]} taken for {classes[said]} ({count})" for (true, said), count in pairs.most_common(3)]
    return [f"commonest confusions: {'; '.join(texts)}"] if texts else []


# --errors


def _check_errors_file(path: Path) -> None:
    if path.exists() and path.read_bytes().splitlines()[:1] != [ERRORS_HEADER.encode()]:
        offer = console.Offer("To write another file", {"--errors": [str(_free_name(path))]})
        raise console.Ask(f"--errors would overwrite {path}, which has other columns than nanoDG writes.", [offer])


def _free_name(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(candidate for candidate in numbered if not candidate.exists())


def write_errors(path: Path, answers: Answers, classes: list[str]) -> list[str]:
    """The wrong images, the most confident first. An earlier file is kept, since someone may have corrected it."""
    wrong = answers.where(~answers.is_right)
    confidence = wrong.confidence
    lines = [ERRORS_HEADER]
    for i in np.argsort(-confidence, kind="stable"):
        texts = [wrong.domains[i], classes[wrong.y[i]], classes[wrong.logits[i].argmax()]]
        cells = [tables.escape_path(wrong.paths[i]), *map(tables.escape_csv, texts), f"{confidence[i]:.4f}"]
        lines.append(tables.csv_line(cells))
    content = "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")
    backup = _free_name(path) if path.exists() and path.read_bytes() != content else None
    files.write(path, content, backup=backup)
    notes = [f"{path} lists the {len(wrong.y):,} wrong images"]
    if backup:
        notes.append(f"the earlier {path.name} is now {backup}")
    return notes
