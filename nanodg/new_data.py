"""Scores a finished run on a labelled folder or CSV file: `python evaluate.py RUN --on DATA`."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nanodg import Error, batches, console, data, devices, inference, runs, settings, tables
from nanodg.sources import names, table


@dataclass
class Tally:
    """A run's answers on new data. `correct` and `totals` have, for each domain, a count for each class."""

    name: str
    classes: list[str]
    unknown: list[str]  # classes that the model does not have
    correct: dict[str, NDArray[Any]] = field(default_factory=dict)
    totals: dict[str, NDArray[Any]] = field(default_factory=dict)
    trained_on: Counter[str] = field(default_factory=Counter)  # images in each domain
    sees_images: bool = False


@torch.no_grad()
def score(run: runs.FinishedRun, path: str, layout: str | None, device_name: str, cache_dir: str | None) -> Tally:
    """Counts a finished run's right answers on a labelled folder or CSV file, by domain and class."""
    device = devices.pick(device_name)
    devices.move(run.model, device)
    size = run.settings.image_size
    known = run.config["classes"]
    listed = data.read_table(path, layout, classes=known)
    images = table.decode(listed, size, settings.cache_folder(settings.Shared(cache_dir=cache_dir)))
    # The model's output for each class of the new data. A class that the model lacks has -1, and is never right.
    spellings = [names.same_class(label, known) for label in images.classes]
    output_of = np.array([known.index(name) if name else -1 for name in spellings])
    if output_of.max() < 0:
        raise Error(f"{path} has the classes {console.join(images.classes)}, but the run knows {console.join(known)}")

    tally = Tally(path, images.classes, unknown=[label for j, label in enumerate(images.classes) if output_of[j] < 0])
    sources = run.config["domains"]
    for name, domain in data.image_domains(images, ["test"] * len(images.rows)).items():
        if name not in sources and getattr(run.model, "needs_domain", False):
            raise Error(f"an embedding model can score only its sources, {console.join(sources)}, and not {name}")
        number = sources.index(name) if name in sources else -1
        split = batches.Split([domain], [np.flatnonzero(domain.labels >= 0)], size, [number])
        with devices.tf32(False):
            answers = [
                out.logits.argmax(1) for _, out in inference.outputs(run.model, split, np.arange(len(split)), device)
            ]
        is_right = torch.cat(answers).cpu().numpy() == output_of[split.y]
        tally.correct[name] = np.bincount(split.y[is_right], minlength=len(images.classes))
        tally.totals[name] = np.bincount(split.y, minlength=len(images.classes))
    hashes = run.folder / "trained-on.txt"
    trained_on = set(hashes.read_text().split()) if hashes.exists() else set()
    tally.trained_on.update(row.domain for row in images.rows if row.content in trained_on)
    tally.sees_images = getattr(run.model, "uses_context", False)
    return tally


def as_tables(tally: Tally, form: str) -> str:
    """A table by domain and one by class, as "markdown" or "csv"."""
    correct = np.stack(list(tally.correct.values()))  # (domains, classes)
    totals = np.stack(list(tally.totals.values()))
    domains = list(tally.totals)
    by_domain = [["domain", "images", "accuracy", "balanced accuracy", "trained on"]]
    for m, name in enumerate(domains):
        by_domain.append([name, *_figures(correct[m], totals[m]), str(tally.trained_on[name])])
    by_class = [["class", "images", "accuracy", *(domains if len(domains) > 1 else [])]]
    for j, name in enumerate(tally.classes):
        row = [name, str(totals[:, j].sum()), _share(correct[:, j].sum(), totals[:, j].sum())]
        if len(domains) > 1:
            row += [_share(correct[m, j], totals[m, j]) for m in range(len(domains))]
        by_class.append(row)

    notes = []
    if len(domains) > 1:
        worst = min(by_domain[1:], key=lambda row: float(row[3]))
        notes.append(f"worst domain: {worst[0]}, with a balanced accuracy of {worst[3]}")
        by_domain.append(["all domains", *_figures(correct.sum(0), totals.sum(0)), str(tally.trained_on.total())])
    if tally.trained_on:
        notes.append("trained on: images that this run trained on, which inflate their domain's figures")
    else:
        by_domain = [row[:-1] for row in by_domain]
    if tally.unknown:
        notes.append(f"the model lacks these classes, so they count as errors: {console.join(tally.unknown)}")
    if tally.sees_images:
        notes.append("this method saw all of each domain's images, without labels, as its context")
    if form == "markdown":
        return "\n\n".join(
            [f"{tally.name}: accuracy (%)", tables.grid(by_domain), tables.grid(by_class), "\n".join(notes)]
        ).strip()
    for note in notes:
        console.say(note)
    rows = [[tables.escape_csv(cell) if cell != "-" else "" for cell in row] for row in [*by_domain, [], *by_class]]
    return "\n".join(tables.csv_line(row) for row in rows)


def _figures(correct: NDArray[Any], totals: NDArray[Any]) -> list[str]:
    """From counts by class: the number of images, the accuracy and the balanced accuracy."""
    balanced = np.mean(correct[totals > 0] / totals[totals > 0])
    return [str(totals.sum()), _share(correct.sum(), totals.sum()), f"{100 * balanced:.2f}"]


def _share(correct: int, total: int) -> str:
    return f"{100 * correct / total:.2f}" if total else "-"
