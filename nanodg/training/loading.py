"""From --dataset and --target to a run's splits."""

from collections.abc import Mapping

import numpy as np
import torch

from nanodg import data, settings
from nanodg.datasets import names
from nanodg.training.batches import Splits
from nanodg.training.dataset_base import Dataset


def dataset(s: settings.Shared) -> Dataset:
    """The dataset that --dataset names. The code for image files is imported only if they are needed."""
    s = settings.only_data(s)
    if s.own_data:
        from nanodg.own import own_data

        return own_data.OwnData(s)
    if s.family == "images":
        from nanodg.training import image_files

        return image_files.Benchmark(s)
    return DigitSet(s)


def load(s: settings.Shared, saved_sides: Mapping[str, str] | None = None) -> Splits:
    """The splits for the first target that `s` names."""
    chosen = dataset(s)
    return chosen.split(chosen.targets(s.target)[0], saved_sides)


class DigitSet(Dataset):
    """One of data.py's DIGIT_SETS."""

    def __init__(self, s: settings.Shared) -> None:
        digit_set = data.DIGIT_SETS[s.dataset]
        super().__init__(s, names.without(digit_set.domains, s.exclude))
        if digit_set.target in self.domains:
            self.only_targets = [digit_set.target]
            self.usual_targets = [digit_set.target]

    def make_splits(self, target: str | None, saved_sides: Mapping[str, str]) -> Splits:
        s = self.settings
        digits = data.load_digits(settings.request(s))
        with torch.random.fork_rng(devices=[]):  # a digit set may draw its labels or its looks with torch.rand
            torch.default_generator.manual_seed(s.seed)
            domains = data.digit_domains(s, digits, self.sources(target), self.held_out(target))
        classes = [str(j) for j in range(1 + max(domain.labels.max(initial=0) for domain in domains.values()))]
        splits = self.assemble(domains, target, s.dataset, classes, digits.fingerprint)
        in_target = [domains[name] for name in self.held_out(target)]
        splits.unlabelled = self.unlabelled(in_target, [np.arange(len(domain.labels)) for domain in in_target])
        return splits
