"""The order in which a stage works through its micro-batches."""

from collections.abc import Iterator
from typing import Literal


def schedule(count: int, in_flight: int) -> Iterator[tuple[Literal["forward", "backward"], int]]:
    """One forward, one backward (1F1B), once `in_flight` micro-batches are under way; 0 means forward only.

    No chain deadlocks as long as `in_flight` never rises from one stage with a backward pass to the next, and a send
    returns before it is received.
    """
    for i in range(count + max(0, in_flight - 1)):
        if i < count:
            yield "forward", i
        if in_flight and i >= in_flight - 1:
            yield "backward", i - in_flight + 1
