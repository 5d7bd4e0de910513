"""What every dataset does: it knows its domains, reads --target, and joins the domains' images into splits."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from nanodg import Error, data, settings
from nanodg.datasets import names
from nanodg.training.batches import Index, Split, Splits

MAX_VALIDATION = 5000  # about this many images are scored at each evaluation


class Dataset:
    """A dataset knows its domains without a download. Its images are read once, when it is first split."""

    def __init__(self, s: settings.Shared, domains: list[str]) -> None:
        self.settings = s
        self.domains = domains
        self.only_targets: list[str] = []  # domains that are never trained on
        self.usual_targets: list[str | None] = [*domains] if len(domains) > 1 else [None]
        self._made: dict[str | None, Splits] = {}

    def targets(self, typed: str | None) -> list[str | None]:
        """What --target holds out, one after another. None holds out nothing."""
        if typed is None:
            return self.usual_targets
        if typed == "" or (typed.lower() == "none" and typed not in self.domains):  # a site may be called "none"
            return [None]
        excluded = self.settings.exclude
        is_one_name = names.fold(typed) in [names.fold(name) for name in (*self.domains, *excluded)]  # such as B+
        parts = [typed] if is_one_name else typed.split("+")
        for name in parts:
            if name in excluded:
                raise Error(f"{name} is both --target and --exclude; hold out another domain")
        return [self.joined([names.choose("--target", name, self.domains) for name in parts])]

    def held_out(self, target: str | None) -> list[str]:
        """The domains of one target. A+B is two, unless one domain has that name."""
        if target is None:
            return []
        return [target] if target in self.domains else target.split("+")

    def joined(self, chosen: Collection[str]) -> str:
        """The one way to write these domains as a target: in the dataset's order, with + between them."""
        in_order = [name for name in self.domains if name in chosen]
        target = "+".join(in_order)
        if self.held_out(target) != in_order:
            raise Error(f"{target} cannot be held out together, as a domain has + in its name; rename that domain")
        return target

    def sources(self, target: str | None) -> list[str]:
        return [name for name in self.domains if name not in (*self.held_out(target), *self.only_targets)]

    def split(self, target: str | None, saved_sides: Mapping[str, str] | None = None) -> Splits:
        """`saved_sides` has the side of each path in a finished run. It is used if the paths are still the same."""
        if not self.sources(target):
            raise Error("no source domain is left to train on; give --target none, or --exclude less")
        if saved_sides or target not in self._made:
            self._made[target] = self.make_splits(target, saved_sides or {})
        return self._made[target].copy()

    def make_splits(self, target: str | None, saved_sides: Mapping[str, str]) -> Splits:
        raise NotImplementedError

    def results_table(self, runs: list[dict[str, Any]]) -> tuple[list[list[str]], list[str]] | None:
        """A table and its notes, if the command should not end with the usual ones."""
        return None

    def assemble(
        self, domains: dict[str, data.Domain], target: str | None, name: str, classes: list[str], fingerprint: str
    ) -> Splits:
        """Joins the domains' training, validation and test images."""
        in_target = self.held_out(target)
        others = [name for name in domains if name not in in_target]
        # A given split may keep a whole domain for validation or test. That domain is not a source.
        sources = [name for name in others if (domains[name].parts == data.TRAIN).any()]

        def part(chosen: list[str], which: int) -> Split:
            rows = [np.flatnonzero(domains[name].parts == which) for name in chosen]
            if which == data.VALIDATION:
                stride = math.ceil(sum(len(own) for own in rows) / MAX_VALIDATION)
                rows = [_thinned(own, domains[name].labels, stride) for name, own in zip(chosen, rows, strict=True)]
            numbers = [sources.index(name) if name in sources else -1 for name in chosen]
            return Split([domains[name] for name in chosen], rows, self.settings.image_size, numbers)

        roles = dict.fromkeys(sources, "source") | dict.fromkeys(in_target, "target")
        sizes = []
        for domain_name, domain in domains.items():
            counts = [int((domain.parts == which).sum()) for which in (data.TRAIN, data.VALIDATION, data.TEST)]
            sizes.append((domain_name, roles.get(domain_name, "not trained on"), counts))
        return Splits(
            name=name,
            fingerprint=fingerprint,
            classes=classes,
            domains=sources,
            held_out=target,
            target_names=in_target,
            all_targets=self.usual_targets,
            train=part(sources, data.TRAIN),
            validation=part(others, data.VALIDATION),
            test=part(others, data.TEST),
            target=part(in_target, data.TEST) if in_target else None,
            sizes=sizes,
        )

    def unlabelled(self, domains: list[data.Domain], rows: list[Index]) -> Split | None:
        """These images of the target's domains, without their labels."""
        if not domains:
            return None
        without_labels = [domain._replace(labels=np.full_like(domain.labels, -1)) for domain in domains]
        return Split(without_labels, rows, self.settings.image_size, numbers=[-1] * len(domains))


def _thinned(rows: Index, labels: Index, stride: int) -> Index:
    """Every stride-th image of each class."""
    if stride <= 1 or not len(rows):
        return rows
    return np.concatenate([rows[labels[rows] == j][::stride] for j in np.unique(labels[rows])])
