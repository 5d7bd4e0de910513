"""Which images each training step gets. That depends on the seed and the step alone, so there is no state to save."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nanodg import settings
from nanodg.training import augment, distributed
from nanodg.training.batches import Batch, Index, Split

MAX_PAIR_REPEATS = 30  # --balance-domains draws an image at most this many times as often as its class alone would
Floats = NDArray[np.float64]


def repeats_of(split: Split, s: settings.Shared) -> Floats:
    """How often an epoch draws each image, on average. Balancing serves the classes first, and their sites second."""
    repeats = np.ones(len(split))
    is_labelled = split.y.min() >= 0  # unlabelled images have the class -1
    if not s.balances or not is_labelled:
        return repeats
    classes, sizes = np.unique(split.y, return_counts=True)
    per_class = min(sizes.max(), 2 * sizes.mean())  # the second keeps an epoch short beside one huge class
    for j in classes:
        members = np.flatnonzero(split.y == j)
        _, site_of, site_sizes = np.unique(split.d[members], return_inverse=True, return_counts=True)
        shares = site_shares(site_sizes) if s.balance_domains else site_sizes / len(members)
        repeats[members] = per_class * (shares / site_sizes)[site_of]
    return repeats


def site_shares(sizes: Index) -> Floats:
    """Each site's share of one class. They are equal, except that a tiny site stops at the limit on repeats."""
    limits = MAX_PAIR_REPEATS * sizes / sizes.sum()
    shares = np.zeros(len(sizes))
    for served, m in enumerate(np.argsort(sizes)):
        equal_share = (1 - shares.sum()) / (len(sizes) - served)
        shares[m] = min(equal_share, limits[m])
    return shares


class Pool:
    """Some images of a split. Training runs through them in one shuffled epoch after another."""

    def __init__(self, split: Split, images: Index, repeats: Floats, seed: int, stream: int = 0) -> None:
        self.images = images[np.lexsort((split.d[images], split.y[images]))]
        self.ends = np.cumsum(repeats[self.images])
        self.size = max(1, round(self.ends[-1]))  # of an epoch
        self.seed = seed
        self.stream = stream
        self.shuffled = lru_cache(2)(self._shuffled)

    def epoch(self, number: int) -> Index:
        """An image with 2.3 repeats is in some epochs twice, and in others three times.

        The images lie end to end, each as long as its repeats, and are picked at equal steps from a random start.
        """
        start = np.random.default_rng([self.seed, 6, self.stream, number]).random()
        picks = (start + np.arange(self.size)) * (self.ends[-1] / self.size)
        return np.sort(self.images[np.searchsorted(self.ends, picks)])

    def _shuffled(self, number: int) -> Index:
        return self.epoch(number)[_permutation(self.size, self.seed, 0, self.stream, number)]

    def draw(self, draws: Index) -> Index:
        """The images that training gets in its draws of these numbers."""
        epochs = draws // self.size
        places = draws % self.size
        index = np.empty_like(draws)
        for number in np.unique(epochs).tolist():
            index[epochs == number] = self.shuffled(number)[places[epochs == number]]
        return index


def pool_of(split: Split, s: settings.Shared) -> Pool:
    return Pool(split, np.arange(len(split)), repeats_of(split, s), s.seed)


def _permutation(n: int, seed: int, *stream: int) -> Index:
    return np.random.default_rng([seed, 2, *stream]).permutation(n)


def pooled_batch(pool: Pool, s: settings.Shared, step: int) -> Index:
    """The indices of a step's images."""
    if s.fixed_batches:  # every epoch repeats the batches of the first, in another order
        per_epoch = math.ceil(pool.size / s.batch_size)
        step = _permutation(per_epoch, s.seed, 1, step // per_epoch)[step % per_epoch]
    return pool.draw(step * s.batch_size + np.arange(s.batch_size))


def balanced_batch(pools: list[Pool], s: settings.Shared, step: int) -> Index:
    """It takes an image from each domain's pool in turn. Each domain has its own epochs."""
    draws = step * s.batch_size + np.arange(s.batch_size)
    index = np.empty_like(draws)
    for m, pool in enumerate(pools):
        its_turn = draws % len(pools) == m
        index[its_turn] = pool.draw(draws[its_turn] // len(pools))
    return index


def order(split: Split, s: settings.Shared, balanced: bool = False) -> Callable[[int], Index]:
    """Returns a function from a step to its batch's indices."""
    if not balanced:
        return partial(pooled_batch, pool_of(split, s), s)
    repeats = repeats_of(split, s)
    by_domain = [np.flatnonzero(split.d == m) for m in np.unique(split.d)]
    return partial(balanced_batch, [Pool(split, own, repeats, s.seed, m) for m, own in enumerate(by_domain)], s)


def for_training(
    split: Split, s: settings.Shared, steps: range, device: torch.device, balanced: bool = False
) -> Iterator[Batch]:
    """This process's share of each step's batch, augmented."""
    rank = distributed.rank()
    world_size = distributed.world_size()
    indices_of = order(split, s, balanced)

    def transform(x: Tensor) -> Tensor:
        # Every process draws for the whole batch, so the number of processes changes no image.
        draws = torch.rand(s.batch_size, augment.draws_per_image(s.augment), device=device)
        return augment.apply(x, s.augment, draws.tensor_split(world_size)[rank])

    shares = (np.array_split(indices_of(step), world_size)[rank] for step in steps)
    return split.batches(shares, device, transform)
