"""Scores a finished run on a labelled folder or label file: `python evaluate.py RUN --on DATA`."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nanodg import Error, console, evaluate, files, settings
from nanodg.reports import estimates, tables
from nanodg.runs import opening
from nanodg.sources import names, pixel_ranges, table
from nanodg.training import batches, devices, loading

THRESHOLDS = (0.0, 0.5, 0.7, 0.9, 0.99)
ERRORS_HEADER = "path,domain,class,predicted,confidence"
Array = NDArray[Any]


def report(run: opening.FinishedRun, s: settings.Shared, form: str, errors: Path | None) -> str:
    """Tables by domain, by class and by confidence, as "markdown" or "csv". `s` says how to read the data."""
    if errors and errors.exists() and not errors.read_bytes().startswith(ERRORS_HEADER.encode()):
        raise Error(f"--errors would overwrite {errors}, which is another kind of file; give a new name")
    known = run.config["classes"]
    listed = loading.read_table(s, known, run.settings.columns)
    images = table.decode(listed, run.settings.image_size, settings.cache_folder(s))
    limits = pixel_ranges.for_new_images(images.extremes(), run.config.get("pixel_range"), s.pixel_range)
    if limits:
        images = table.decode(listed, run.settings.image_size, settings.cache_folder(s), limits)
    spelling = {label: names.same_class(label, known) for label in images.classes}
    unknown = [label for label in images.classes if spelling[label] not in known]
    if unknown == images.classes:
        raise Error(f"{s.dataset} has the classes {console.join(unknown)}, but the run knows {console.join(known)}")
    predicted, confidence = _answers(run, images, devices.pick(s.device))
    y = np.array([spelling[row.label] for row in images.rows])
    d = np.array([row.domain for row in images.rows])
    groups = np.array([row.group for row in images.rows])
    is_right = predicted == y
    is_new, notes = _unseen(run, images.rows)

    def estimate(chosen: Array) -> estimates.Estimate | None:
        chosen = chosen & is_new
        return estimates.of(is_right[chosen], y[chosen], groups[chosen]) if chosen.any() else None

    def share(chosen: Array) -> str:
        return tables.percent(evaluate.accuracy(is_right[chosen & is_new]) if (chosen & is_new).any() else None)

    domains = [(name, estimate(d == name)) for name in images.pixels]
    several = list(images.pixels) if len(domains) > 1 else []
    balanced = {name: e["balanced_accuracy"] for name, e in domains if e}
    if len(balanced) > 1:
        worst = min(balanced, key=lambda name: balanced[name])
        notes.append(f"worst domain: {worst}, with a balanced accuracy of {balanced[worst]:.2f}")
    by_domain, legend = estimates.table(domains + ([("all domains", estimate(is_new))] if several else []), "domain")
    by_class = [["class", "images", "accuracy", *several]]
    for label in dict.fromkeys(spelling.values()):
        cells = [share((y == label) & (d == name)) for name in several]
        by_class.append([label, str(((y == label) & is_new).sum()), share(y == label), *cells])
    by_confidence = [["confidence of at least", "images", "share kept", "accuracy"]]
    for threshold in THRESHOLDS if is_new.any() else ():
        kept = (confidence >= threshold) & is_new
        by_confidence.append([f"{threshold:g}", str(kept.sum()), f"{100 * kept.sum() / is_new.sum():.0f}", share(kept)])

    wrong = [i for i in np.argsort(-confidence, kind="stable") if is_new[i] and not is_right[i]]
    confusions = Counter(f"{y[i]} taken for {predicted[i]}" for i in wrong).most_common(3)
    if confusions:
        notes.append(f"commonest confusions: {'; '.join(f'{pair} ({count})' for pair, count in confusions)}")
    if errors:
        lines = [ERRORS_HEADER]
        for i in wrong:
            path = tables.escape_path(os.path.normpath(listed.root / images.rows[i].path))
            texts = [tables.escape_csv(text) for text in (d[i], y[i], predicted[i])]
            lines.append(tables.csv_line([path, *texts, f"{confidence[i]:.4f}"]))
        files.write(errors, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
        notes.append(f"{errors} lists the {len(wrong):,} wrong images")
    if unknown:
        notes.append(f"the model lacks these classes, so they count as errors: {console.join(unknown)}")
    if getattr(run.model, "uses_context", False):
        notes.append("this method saw all of each domain's images, without labels, as its context")
    return tables.page(f"{s.dataset}: accuracy (%)", [by_domain, by_class, by_confidence], legend + notes, form)


def _answers(run: opening.FinishedRun, images: table.Decoded, device: torch.device) -> tuple[Array, Array]:
    """The class that the run gives each image, and its confidence."""
    devices.move(run.model, device)
    sources = run.config["domains"]
    scores = []
    for name, domain in loading.image_domains(images, ["test"] * len(images.rows)).items():
        if name not in sources and getattr(run.model, "needs_domain", False):
            raise Error(f"an embedding model can score only its sources, {console.join(sources)}, and not {name}")
        number = sources.index(name) if name in sources else -1
        split = batches.Split([domain], [np.flatnonzero(domain.labels >= 0)], run.settings.image_size, [number])
        split.y[:] = -1
        with devices.tf32(False):
            scores.append(evaluate.score(run.model, split, device, torch.float32))
    predicted = np.concatenate([score.predicted for score in scores])
    return np.array(run.config["classes"])[predicted], np.concatenate([score.confidence for score in scores])


def _unseen(run: opening.FinishedRun, rows: list[table.Row]) -> tuple[Array, list[str]]:
    """Which images are new to the run, and a note on the others."""
    hashes = run.folder / "trained-on.txt"
    seen = opening.read_json(run.folder / "seen.json") if (run.folder / "seen.json").exists() else {}
    contents = [row.content for row in rows]
    kinds = {
        "that the run trained on": np.isin(contents, hashes.read_text().split() if hashes.exists() else []),
        "that selected its checkpoint": np.isin(contents, seen.get("validation", [])),
        "more from groups that it has seen": np.isin([row.group_hash() for row in rows], seen.get("groups", [])),
    }
    is_new = np.ones(len(rows), bool)
    counts = []
    for kind, is_seen in kinds.items():
        counts.append(f"{(is_seen & is_new).sum():,} {kind}")
        is_new &= ~is_seen
    notes = [] if is_new.all() else [f"images left out of every figure: {', '.join(counts)}"]
    if not seen and run.settings.family == "images":
        unrecorded = "validation images and groups" if hashes.exists() else "training and validation images"
        notes.append(f"this older run has no record of its {unrecorded}, so those may count here")
    return is_new, notes
