"""A benchmark's split. It is pinned, since published figures rest on it."""

import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import load

from nanodg.datasets import catalogue

VARIANTS = [{}, dict(balance_classes=True), dict(draw=0, seed=3), dict(prior_shift=0.8), dict(validation=0.3, test=0)]
PINNED = {  # as commit 88c93cf gives them
    "pacs": [199175219, 3660759423, 1935870891, 2475951082, 4066564354],
    "vlcs": [2154683725, 2143412454, 2528505521, 1574357101, 3040514159],
    "officehome": [3151805411, 12019718, 843360901, 3665232981, 3182223427],
    "domainnet": [1253789457, 957024136, 301485274, 3720368367, 4018410386],
    "real": 1886649314,
}


def stand_in(dataset):
    """Classes of very different sizes. One image in ten has the pixels of another, in any domain and class."""
    rng = np.random.RandomState(len(dataset))  # its numbers are the same in every version of NumPy
    for domain in catalogue.BENCHMARKS[dataset].images:
        lists = {"train": [], "test": []}
        for label, most in ("bird", 60), ("car", 25), ("chair", 6), ("dog", 3):
            Path("root", dataset, domain, label).mkdir(parents=True)
            for k in range(rng.randint(1, most)):
                pixels = bytes([rng.randint(12)] * 12) if rng.rand() < 0.1 else rng.bytes(12)
                Path("root", dataset, domain, label, f"{k}.jpg").write_bytes(b"P6 2 2 255 " + pixels)
                lists["test" if k % 4 == 3 else "train"].append(f"{domain}/{label}/{k}.jpg 0\n")
        for part, lines in lists.items():
            if dataset == "domainnet":
                Path("root", dataset, f"{domain}_{part}.txt").write_text("".join(lines))


def checksum(dataset, **flags):
    """Of every image's side, with each domain held out in turn."""
    sides = []
    for target in catalogue.BENCHMARKS[dataset].images:
        assignments = load(dataset, target, **flags).assignments
        sides += sorted((row.domain, row.label, row.name, side) for row, side in assignments)
    return zlib.crc32(repr(sides).encode())


@pytest.mark.parametrize("dataset", catalogue.BENCHMARKS)
def test_a_stand_in_is_split_as_in_0_5(dataset):
    stand_in(dataset)
    assert [checksum(dataset, **flags) for flags in VARIANTS] == PINNED[dataset]


def test_pacs_is_split_as_in_0_5(real):
    assert checksum("pacs", data_root=str(real), image_size=48) == PINNED["real"]
