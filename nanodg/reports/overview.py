"""What a run says before it trains: its settings, its learning rates, its data, and split.csv."""

import csv
import io
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from nanodg import console, settings
from nanodg.reports import tables
from nanodg.training.batches import Splits

TINY = 5  # training images of a class
PRIORS_SHOWN = 10


def of_settings(s: settings.Shared, layers: settings.Layers) -> str:
    """--print-settings"""
    rows = [["setting", "value", "from"]]
    for name, value in vars(s).items():
        source = next((source for source in reversed(layers) if name in layers[source]), "default")
        rows.append([settings.flag(name), " ".join(map(str, value)) if type(value) is tuple else str(value), source])
    return tables.grid(rows)


def of_optimisers(model: nn.Module, optimisers: Sequence[torch.optim.Optimizer]) -> str:
    """Each part of the model, and its learning rate before the schedule."""
    lines = []
    for optimiser in optimisers:
        rates = []
        for group in optimiser.param_groups:
            parts = console.join(_parts(model, "", set(group["params"])))
            rates.append(f"learning rate {group['initial_lr']:g}: {parts}")
        lines.append(f"{type(optimiser).__name__}, {'; '.join(rates)}")
    return "\n".join(lines)


def _parts(module: nn.Module, name: str, members: set[Tensor]) -> list[str]:
    """The largest parts of a module whose trained parameters are all members."""
    trained = {p for p in module.parameters() if p.requires_grad}
    if trained and trained <= members:
        return [name.lstrip(".") or "the whole model"]
    return [part for key, child in module.named_children() for part in _parts(child, f"{name}.{key}", members)]


def of_data(splits: Splits, images_drawn: int | None) -> str:
    """Each domain's role and size, the classes, and the classes that need attention."""
    rows = [["domain", "role", "training", "validation", "test", "class priors (%)"]]
    for name, role, counts in splits.sizes:
        rows.append([name, role, *(f"{count:,}" for count in counts), _priors(splits, name)])
    lines = [tables.grid(rows), f"{len(splits.classes)} classes: {console.join(splits.classes, 20)}"]
    lines += splits.extras.notes()
    if len(splits.domains) > 1:
        accuracy, chance = domain_alone(splits.counts.numpy())
        lines.append(
            f"the domain alone predicts the class with a balanced accuracy of {accuracy:.0f}% (chance is {chance:.0f}%)"
        )
    if images_drawn is not None:
        passes = images_drawn / len(splits.train)
        lines.append(f"the run trains on {images_drawn:,} images in all, which is {passes:.2f} epochs")
    return "\n".join(lines + _class_notes(splits))


def _priors(splits: Splits, domain: str) -> str:
    """Each class's share of a source's training images, or of the target's images, for the first classes."""
    targets = splits.targets()
    if domain in splits.domains:
        counts = splits.counts[splits.domains.index(domain)].numpy()
    elif domain in targets:
        counts = np.bincount(targets[domain].y, minlength=len(splits.classes))
    else:
        return "-"
    shares = (100 * counts / counts.sum()).tolist()
    text = " ".join(f"{share:.0f}" for share in shares[:PRIORS_SHOWN])
    return text + " ..." if len(shares) > PRIORS_SHOWN else text


def domain_alone(counts: np.ndarray) -> tuple[float, float]:
    """The best balanced accuracy of a rule that sees only the domain, and chance. counts: (domains, classes)."""
    counts = counts[:, counts.sum(0) > 0]
    shares_of_class = counts / counts.sum(0)
    classes = counts.shape[1]
    return 100 * float(shares_of_class.max(1).sum()) / classes, 100 / classes


def _class_notes(splits: Splits) -> list[str]:
    def names(chosen: np.ndarray) -> str:
        return console.join(splits.classes[j] for j in np.flatnonzero(chosen))

    in_sources = np.zeros((len(splits.domains) + 1, len(splits.classes)), int)  # the last row is for d = -1
    for part in splits.train, splits.validation, splits.test:
        np.add.at(in_sources, (part.d, part.y), 1)
    trained = splits.counts.numpy().sum(0)
    kinds = {
        f"tiny classes, with fewer than {TINY} training images": (trained > 0) & (trained < TINY),
        "the given split has no training image of these classes": (trained == 0) & (in_sources.sum(0) > 0),
        f"only the target {splits.held_out} has these classes, so they count as errors": in_sources.sum(0) == 0,
    }
    notes = [f"{kind}: {names(chosen)}" for kind, chosen in kinds.items() if chosen.any()]
    lacking = []
    for m, domain in enumerate(splits.domains):
        missing = (in_sources[m] == 0) & (trained > 0)
        if missing.any():
            lacking.append(f"{domain} has no {names(missing)}")
    return notes + lacking[:20]


def split_csv(splits: Splits) -> bytes:
    """Every image and its side of the split. Paths are relative to the dataset's folder, or to the CSV file."""
    escape = cache(tables.escape_csv)  # the names repeat
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(("path", "domain", "class", "split"))
    for row, side in [*splits.assignments, *splits.extras.other_rows()]:
        writer.writerow((tables.escape_path(row.path), escape(row.domain), escape(row.label), side))
    return text.getvalue().encode(errors="backslashreplace")
