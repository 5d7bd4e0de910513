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
    is_labelled = split.y.min() >= 0  # unlabelled images have the class -1
    if not s.balances or not is_labelled:
        return np.ones(len(split))
    sizes = np.bincount(split.y)
    per_class = min(sizes.max(), 2 * sizes[sizes > 0].mean())  # the second keeps an epoch short beside one huge class
    sites = split.d if s.balance_domains else np.zeros_like(split.d)
    return per_class * shares_of_class(split.y, sites)


def shares_of_class(y: Index, sites: Index) -> Floats:
    """Each image's share of its class, such that the site says as little about the class as it can.

    A site gets the same share of every class that it has: its mean share of the classes. So sites of one size share
    evenly, and a tiny site stays tiny. With an even share, its few images would be learnt by heart.
    """
    _, y = np.unique(y, return_inverse=True)
    counts = np.zeros((sites.max() + 1, y.max() + 1))
    np.add.at(counts, (sites, y), 1)
    natural = counts / counts.sum(0)
    wanted = natural.mean(1)
    shares = np.stack([up_to(wanted, MAX_PAIR_REPEATS * of_class) for of_class in natural.T], 1)
    return shares[sites, y] / counts[sites, y]


def up_to(wanted: Floats, limits: Floats) -> Floats:
    """Shares that sum to 1. They are in proportion to `wanted`, except that some stop at their limits."""
    shares = np.zeros(len(wanted))
    waiting = sorted(np.flatnonzero(limits), key=lambda m: limits[m] / wanted[m])
    for k, m in enumerate(waiting):
        in_proportion = (1 - shares.sum()) * wanted[m] / wanted[waiting[k:]].sum()
        shares[m] = min(in_proportion, limits[m])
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
