"""Scores a finished run on a labelled folder or CSV file: `python evaluate.py RUN --on DATA`."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nanodg import Error, console, evaluate, settings
from nanodg.reports import tables
from nanodg.runs import opening
from nanodg.sources import names, table
from nanodg.training import batches, devices, loading


def answers(run: opening.FinishedRun, images: table.Decoded, device: torch.device) -> NDArray[Any]:
    """The class that the run gives each image."""
    devices.move(run.model, device)
    sources = run.config["domains"]
    predicted = []
    for name, domain in loading.image_domains(images, ["test"] * len(images.rows)).items():
        if name not in sources and getattr(run.model, "needs_domain", False):
            raise Error(f"an embedding model can score only its sources, {console.join(sources)}, and not {name}")
        number = sources.index(name) if name in sources else -1
        split = batches.Split([domain], [np.flatnonzero(domain.labels >= 0)], run.settings.image_size, [number])
        split.y[:] = -1
        with devices.tf32(False):
            predicted.append(evaluate.score(run.model, split, device, torch.float32).predicted)
    return np.array(run.config["classes"])[np.concatenate(predicted)]


def report(run: opening.FinishedRun, path: str, layout: str | None, device: str, cache: str | None, form: str) -> str:
    """A table by domain and one by class, as "markdown" or "csv"."""
    known = run.config["classes"]
    listed = loading.read_table(path, layout, classes=known)
    images = table.decode(listed, run.settings.image_size, settings.cache_folder(settings.Shared(cache_dir=cache)))
    spelling = {label: names.same_class(label, known) for label in images.classes}
    if not any(spelling.values()):
        raise Error(f"{path} has the classes {console.join(images.classes)}, but the run knows {console.join(known)}")
    y = np.array([row.label for row in images.rows])
    d = np.array([row.domain for row in images.rows])
    is_right = answers(run, images, devices.pick(device)) == np.array([spelling[label] or "" for label in y])
    hashes = run.folder / "trained-on.txt"
    trained_on = np.isin([row.content for row in images.rows], hashes.read_text().split() if hashes.exists() else [])

    def share(chosen: NDArray[np.bool_]) -> str:
        return tables.percent(evaluate.accuracy(is_right[chosen]) if chosen.any() else None)

    def domain_row(name: str, chosen: NDArray[np.bool_]) -> list[str]:
        balanced = tables.percent(evaluate.balanced_accuracy(is_right[chosen], y[chosen]))
        return [name, str(chosen.sum()), share(chosen), balanced, str(trained_on[chosen].sum())]

    domains = list(images.pixels)
    several = domains if len(domains) > 1 else []
    by_domain = [["domain", "images", "accuracy", "balanced accuracy", "trained on"]]
    by_domain += [domain_row(name, d == name) for name in domains]
    by_class = [["class", "images", "accuracy", *several]]
    for label in images.classes:
        chosen = y == label
        by_class.append([label, str(chosen.sum()), share(chosen), *(share(chosen & (d == name)) for name in several)])

    notes = []
    if several:
        worst = min(by_domain[1:], key=lambda row: float(row[3]))
        notes.append(f"worst domain: {worst[0]}, with a balanced accuracy of {worst[3]}")
        by_domain.append(domain_row("all domains", np.ones(len(y), bool)))
    if trained_on.any():
        notes.append("trained on: images that this run trained on, which inflate their domain's figures")
    else:
        by_domain = [row[:-1] for row in by_domain]
    if unknown := [label for label in images.classes if not spelling[label]]:
        notes.append(f"the model lacks these classes, so they count as errors: {console.join(unknown)}")
    if getattr(run.model, "uses_context", False):
        notes.append("this method saw all of each domain's images, without labels, as its context")
    return tables.page(f"{path}: accuracy (%)", [by_domain, by_class], notes, form)
