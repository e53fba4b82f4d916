"""Each example appears exactly once an epoch."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune.data.order import batch_indices, steps_per_epoch


def epoch_batches(count, size, seed, epoch):
    steps = steps_per_epoch(count, size)
    return [batch_indices(count, size, seed, epoch * steps + step) for step in range(1, steps + 1)]


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 300), st.integers(1, 400), st.integers(0, 2**63 - 1), st.integers(0, 50))
def test_each_example_once_an_epoch_in_an_order_that_ignores_the_batch_size(count, size, seed, epoch):
    batches = epoch_batches(count, size, seed, epoch)
    order = np.concatenate(batches).tolist()
    assert sorted(order) == list(range(count))
    assert all(len(batch) == size for batch in batches[:-1]) and 1 <= len(batches[-1]) <= size
    assert order == epoch_batches(count, count, seed, epoch)[0].tolist()


def test_each_epoch_and_seed_has_its_own_order():
    orders = {tuple(epoch_batches(50, 50, seed, epoch)[0]) for seed in (0, 1, 2**32) for epoch in range(3)}
    assert len(orders) == 9
