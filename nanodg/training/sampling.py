"""Which images each training step gets. That depends on the seed and the step alone, so there is no state to save."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from nanodg import settings
from nanodg.training import augment, distributed
from nanodg.training.batches import Batch, Index, Split

MAX_PAIR_REPEATS = 30  # --balance-domains draws an image at most this many times as often as its class alone would


def epoch_of(split: Split, s: settings.Shared) -> Index:
    """The indices of one epoch's images, before shuffling. Balancing repeats some of them."""
    repeats = np.ones(len(split), np.int64)
    is_labelled = split.y.min() >= 0  # unlabelled images have the class -1
    if s.balance_classes and is_labelled:
        repeats = class_repeats(split.y)
    if s.balance_domains and is_labelled:
        repeats = np.minimum(pair_repeats(split.pairs), MAX_PAIR_REPEATS * repeats)
    return np.repeat(np.arange(len(split)), repeats)


def class_repeats(y: Index) -> Index:
    """A class is repeated up to the size of the largest, but not past twice the mean size, which keeps epochs short."""
    sizes = np.bincount(y)
    goal = min(sizes.max(), 2 * sizes[sizes > 0].mean())
    return np.maximum(1, np.round(goal / sizes[y])).astype(np.int64)


def pair_repeats(pairs: Index) -> Index:
    """Each pair of domain and class is repeated up to the size of the largest. Then the domain tells no class."""
    sizes = np.bincount(pairs)
    return np.round(sizes.max() / sizes[pairs]).astype(np.int64)


@lru_cache(64)
def _shuffled(n: int, seed: int, *stream: int) -> Index:
    return np.random.default_rng([seed, 2, *stream]).permutation(n)


def _draw(pool: Index, draws: Index, seed: int, stream: int) -> Index:
    """Training runs through the pool in one shuffled epoch after another. These are its draws of these numbers."""
    epochs = draws // len(pool)
    places = draws % len(pool)
    index = np.empty_like(draws)
    for epoch in np.unique(epochs).tolist():
        shuffled = _shuffled(len(pool), seed, 0, stream, epoch)
        index[epochs == epoch] = pool[shuffled[places[epochs == epoch]]]
    return index


def pooled_batch(pool: Index, s: settings.Shared, step: int) -> Index:
    """The indices of a step's images."""
    if s.fixed_batches:  # every epoch repeats the batches of the first, in another order
        per_epoch = math.ceil(len(pool) / s.batch_size)
        step = _shuffled(per_epoch, s.seed, 1, step // per_epoch)[step % per_epoch]
    return _draw(pool, step * s.batch_size + np.arange(s.batch_size), s.seed, 0)


def balanced_batch(pools: list[Index], s: settings.Shared, step: int) -> Index:
    """It takes an image from each domain's pool in turn. Each domain has its own epochs."""
    draws = step * s.batch_size + np.arange(s.batch_size)
    index = np.empty_like(draws)
    for m, pool in enumerate(pools):
        its_turn = draws % len(pools) == m
        index[its_turn] = _draw(pool, draws[its_turn] // len(pools), s.seed, m)
    return index


def order(split: Split, s: settings.Shared, balanced: bool = False) -> Callable[[int], Index]:
    """Returns a function from a step to its batch's indices."""
    pool = epoch_of(split, s)
    if balanced:
        return partial(balanced_batch, [pool[split.d[pool] == m] for m in np.unique(split.d)], s)
    return partial(pooled_batch, pool, s)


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
