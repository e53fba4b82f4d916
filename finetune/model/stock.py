"""Any other family, run through its own code on examples grouped by length.

Masks, embedding scales and the head come from the model's own forward pass, with stand-ins in place of its blocks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from finetune import device
from finetune.data.packing import MicroBatch
from finetune.model.attention import MIN_FUSED_QUERIES
from finetune.model.driver import Driver, Noise
from finetune.model.loss import Scored, any_head_loss
from finetune.model.network import Network

# An example is padded by at most this part of its group's length.
MOST_PADDING = 1 / 16


class _StandIn:
    def __init__(self, block: Any, index: int, call: Callable[..., Any]) -> None:
        self.__dict__.update(_block=block, _index=index, _call=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    # So that weights can be loaded into the block meanwhile.
    def __contains__(self, name: str) -> bool:
        return name in self._block

    def __getitem__(self, name: str) -> Any:
        return self._block[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._block[name] = value

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._index, x, args, kwargs)


@contextmanager
def standing_in(network: Network, call: Callable[..., Any]) -> Iterator[None]:
    """While open, the model calls `call(index, x, args, kwargs)` in place of each block."""
    blocks = network.block_list()
    assert blocks is not None
    blocks[:] = [_StandIn(block, i, call) for i, block in enumerate(network.blocks)]
    try:
        yield
    finally:
        blocks[:] = network.blocks


def is_cuttable(network: Network) -> bool:
    """Whether each block is given the output of the one before, untouched, and otherwise only masks and constants."""
    shape = (1, MIN_FUSED_QUERIES, network.hidden)
    passed: list[mx.array] = []

    def watch(index: int, x: mx.array, args: tuple[Any, ...], kwargs: dict[str, Any]) -> mx.array:
        output = network.blocks[index](x, *args, **kwargs)  # never evaluated
        extras = [*args, *kwargs.values()]
        plain = all(
            not mx.issubdtype(e.dtype, mx.floating)
            if isinstance(e, mx.array)
            else isinstance(e, str | int | float | None)
            for e in extras
        )
        untouched = index == len(passed) and (not passed or (x is passed[-1] and bool((x == index).all())))
        if not (plain and untouched and isinstance(output, mx.array) and output.shape == x.shape == shape):
            raise ValueError("blocks share more than the hidden state")
        passed.append(mx.full(shape, index + 1, x.dtype))
        return passed[-1]

    if network.block_list() is None:
        return False
    try:
        with standing_in(network, watch):
            network.model(mx.zeros(shape[:2], mx.int32))
    except (ValueError, TypeError, AttributeError, IndexError):
        return False
    return len(passed) == len(network.blocks)


class _Grouped(Driver):
    def __init__(self, network: Network, batch: MicroBatch, noise: Noise | None) -> None:
        super().__init__(network, batch, noise)
        groups: list[list[np.ndarray]] = []
        for rows in sorted(batch.rows, key=len, reverse=True):
            if not groups or len(rows) < (1 - MOST_PADDING) * len(groups[-1][0]):
                groups.append([])
            groups[-1].append(rows)
        self.groups: list[np.ndarray] = []  # [examples, length] of rows
        self.places = np.zeros(len(batch.tokens), np.int32)  # of each row in the groups, flattened and joined
        offset = 0
        for group in groups:
            length = max(len(group[0]), MIN_FUSED_QUERIES)
            # Padding repeats the last row. It follows the real tokens, so a causal model's results don't see it.
            self.groups.append(np.stack([np.pad(rows, (0, length - len(rows)), "edge") for rows in group]))
            for rows in group:
                self.places[rows] = offset + np.arange(len(rows))
                offset += length

    def ungroup(self, outputs: list[mx.array], targets_only: bool) -> mx.array:
        places = self.places[self.batch.target_rows] if targets_only else self.places
        return mx.concatenate([output.flatten(0, 1) for output in outputs])[mx.array(places)]


class StockDriver(_Grouped):
    def __init__(self, network: Network, batch: MicroBatch, noise: Noise | None) -> None:
        super().__init__(network, batch, noise)
        self._calls = [self._trace(rows) for rows in self.groups]

    def _trace(self, rows: np.ndarray) -> list[tuple[mx.array, tuple[Any, ...], dict[str, Any]]]:
        calls = []

        def note(_: int, x: mx.array, args: tuple[Any, ...], kwargs: dict[str, Any]) -> mx.array:
            calls.append((x, args, kwargs))
            return x

        with standing_in(self.network, note):
            self.network.model(mx.array(self.batch.tokens[rows]))
        return calls

    def embed(self) -> mx.array:
        x = self.ungroup([calls[0][0][:] for calls in self._calls], targets_only=False)
        self._calls = [[(x[:0], args, kwargs) for _, args, kwargs in calls] for calls in self._calls]  # frees them
        return x

    def run(self, unit: range, x: mx.array) -> mx.array:
        outputs = []
        for rows, calls in zip(self.groups, self._calls, strict=True):
            self.rows = rows
            _, args, kwargs = calls[unit.start]
            outputs.append(self.network.blocks[unit.start](x[mx.array(rows)], *args, **kwargs))
        return self.ungroup(outputs, targets_only=unit.stop == len(self.network.blocks))

    def loss(self, x: mx.array, gradient: bool) -> Scored:
        last = len(self.network.blocks) - 1

        def head(rows: mx.array) -> mx.array:
            # Were the head to read an earlier block's output too, the loss would be NaN and not merely wrong.
            with standing_in(
                self.network, lambda i, h, *_: rows[None] if i == last else mx.full(h.shape, mx.nan, h.dtype)
            ):
                return self.network.model(mx.zeros((1, len(rows)), mx.int32))[0]

        return any_head_loss(x, head, self.network.vocabulary, self.labels, gradient)


class WholeDriver(_Grouped):
    """For families whose blocks share state: the whole model is one unit, from tokens to logits."""

    @staticmethod
    def units(blocks: range) -> list[range]:
        return [blocks]

    def embed(self) -> mx.array:
        return mx.zeros((len(self.batch.tokens), 0), device.activation_type(self.network.dtype))

    def run(self, unit: range, x: mx.array) -> mx.array:
        outputs = []
        for rows in self.groups:
            self.rows = rows
            outputs.append(self.network.model(mx.array(self.batch.tokens[rows])))
        return self.ungroup(outputs, targets_only=True)

    def loss(self, x: mx.array, gradient: bool) -> Scored:
        return any_head_loss(x, lambda logits: logits, x.shape[1], self.labels, gradient)
