"""Deals a step's examples to the replicas so that they finish together."""

from collections.abc import Sequence

import numpy as np


def deal(costs: np.ndarray, speeds: Sequence[float], shares: Sequence[int] | None = None) -> np.ndarray:
    """The replica of each example. With `shares`, no replica gets more examples than its share."""
    speed = np.array(speeds)
    room = np.array(shares or [len(costs)] * len(speeds))
    loads = np.zeros(len(speeds))
    homes = np.zeros(len(costs), dtype=np.int32)
    for i in np.argsort(-costs, kind="stable"):
        homes[i] = np.where(room > 0, (loads + costs[i]) / speed, np.inf).argmin()
        loads[homes[i]] += costs[i]
        room[homes[i]] -= 1
    # Longest first leaves a gap of up to one example; swaps with the replica that finishes last close most of it.
    for _ in range(4 * len(speeds) if len(costs) else 0):
        last = (loads / speed).argmax()
        mine = np.flatnonzero(homes == last)[:64]
        moved = costs[mine, None] - costs
        finish = np.maximum((loads[last] - moved) / speed[last], (loads[homes] + moved) / speed[homes])
        i, j = np.unravel_index(finish.argmin(), finish.shape)
        if finish[i, j] >= loads[last] / speed[last]:
            break
        loads[last] -= moved[i, j]
        loads[homes[j]] += moved[i, j]
        homes[mine[i]], homes[j] = homes[j], last
    return homes
