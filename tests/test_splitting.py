"""A benchmark's split. It is pinned, since published figures rest on it."""

import hashlib
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import load, rows_of, tree

from nanodg import Error
from nanodg.datasets import catalogue, splitting
from nanodg.datasets.table import Row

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


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("p, away", [(0.9, 8), (1, 2)])
def test_the_shift_keeps_each_class_at_home_and_a_few_elsewhere(seed, p, away):
    rows = [Row("", d, j, str(k), content=f"{d}{j}{k}") for d in "abct" for j in "uvwxyz" for k in range(100)]
    sides = splitting.split(rows, ["t"], 0.1, 0.1, by_class=True, seed=None)
    shifted = splitting.shift_priors(rows, sides, p, seed)
    assert all(after in (before, "dropped") for before, after in zip(sides, shifted, strict=True))
    counts = Counter((row.domain, row.label, side) for row, side in zip(rows, shifted, strict=True))
    for j in "uvwxyz":
        assert sorted(counts[d, j, "train"] for d in "abc") == [away, away, 80] and counts["t", j, "target"] == 100
        assert sorted(counts[d, j, "validation"] for d in "abc") == [1, 1, 10]
    assert all(sum(counts[d, j, "train"] == 80 for j in "uvwxyz") == 2 for d in "abc")
    assert shifted == splitting.shift_priors(rows[::-1], sides[::-1], p, seed)[::-1]
    assert shifted != splitting.shift_priors(rows, sides, p, seed + 1)


def test_one_source_cannot_be_shifted():
    with pytest.raises(Error, match="needs two source domains"):
        load(tree(Path("set"), "ac"), "c", prior_shift=0.5)


@pytest.mark.parametrize("n", [10, 95, 1000])
def test_a_benchmark_is_split_by_the_hash_of_its_names(n):
    rows = rows_of(n, "photo", "dog")
    ranked = sorted(range(n), key=lambda k: hashlib.sha256(f"photo/dog/{k}.jpg".encode()).digest())
    sides, tenth = splitting.split(rows, [], 0.1, 0.1, False, None), round(n / 10)
    assert [sides[k] for k in ranked] == ["test"] * tenth + ["validation"] * tenth + ["train"] * (n - 2 * tenth)
