"""Which examples make up a step: a function of the seed and the step alone, never of the cluster."""

from functools import lru_cache

import numpy as np


def steps_per_epoch(count: int, batch_size: int) -> int:
    return -(-count // batch_size)


def batch_indices(count: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The examples of `step` (from 1). An epoch's last batch holds what is left, so none is dropped."""
    epoch, batch = divmod(step - 1, steps_per_epoch(count, batch_size))
    return _shuffled(count, seed, epoch)[batch * batch_size : (batch + 1) * batch_size]


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    return np.random.RandomState([seed % 2**32, seed >> 32, epoch]).permutation(count)
