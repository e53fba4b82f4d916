"""One rank's blocks: forward and backward a block at a time, with checkpointing and streaming."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

import mlx.core as mx

from finetune import device
from finetune.data.packing import MicroBatch
from finetune.model.adapters import Adapters
from finetune.model.driver import Driver, Noise
from finetune.model.gradients import Backward, record
from finetune.model.network import Network
from finetune.planning.plan import StagePlan


@dataclass
class Pass:
    """A micro-batch between its forward and its backward pass."""

    driver: Driver
    # By unit: its backward pass or, if it is checkpointed, its input.
    tape: list[tuple[range, Backward | mx.array]] = field(default_factory=list)


class Stage:
    def __init__(self, network: Network, adapters: Adapters, driver: type[Driver], plan: StagePlan) -> None:
        self.network, self.adapters, self.driver = network, adapters, driver
        self.blocks = range(*plan.layers)
        self.embeds, self.scores = self.blocks.start == 0, self.blocks.stop == len(network.blocks)
        self.dtype = device.activation_type(network.dtype)
        self._lowest = min(adapters.layouts)
        self.trains = self.blocks.stop > self._lowest
        self.passes_gradient_on = self.blocks.start > self._lowest
        first = max(self.blocks.start, self._lowest)
        self._checkpointed = range(first, first + plan.checkpointed)
        self._streamed = self.blocks[: plan.streamed]
        self.streams = bool(plan.streamed)
        self.vectors: dict[int, mx.array] = {}  # trained parameters by block
        self.as_base = False  # run without the adapters
        self.gradients: dict[int, mx.array] = {}  # of the summed loss, over the micro-batches so far

    def load(self) -> None:
        """Downloads this stage's files, and reads the weights that stay in memory."""
        network = self.network
        outer = {*(network.embedding_weights if self.embeds else ()), *(network.head_weights if self.scores else ())}
        network.files.fetch(network.shards(self.blocks, outer))
        groups = [[name] for name in sorted(outer)] + [network.block_weights[block] for block in self.blocks]
        weights = network.read(name for group in groups for name in group)  # so a missing tensor shows now
        for group in groups[: len(outer)] + groups[len(outer) + len(self._streamed) :]:
            network.install({name: weights.pop(name) for name in group})
        if self.adapters.recipe.variant == "dora":
            for unit in self.resident([range(b, b + 1) for b in self.blocks if b in self.adapters.layouts]):
                self.adapters.measure(unit.start)

    def forward(self, batch: MicroBatch, x: mx.array | None, noise: Noise | None, train: bool) -> tuple[mx.array, Pass]:
        """`x` is the output of the block below, unless this stage embeds."""
        state = Pass(self.driver(self.network, batch, noise))
        x = state.driver.embed() if x is None else x.astype(self.dtype)
        mx.eval(x)
        for unit in self.resident(self.driver.units(self.blocks)):
            if train and unit.stop > self._lowest and unit.start not in self._checkpointed:
                x, backward = self._record(state.driver, unit, x)
                state.tape.append((unit, backward))
                continue
            if train and unit.stop > self._lowest:
                state.tape.append((unit, x))
            x = self._run(state.driver, unit, x, *(self.vectors[block] for block in self._adapted(unit)))
            mx.eval(x)
        return x, state

    def backward(self, state: Pass, cotangent: mx.array) -> mx.array:
        """Adds to `gradients`. Returns the gradient by the stage's input, if it `passes_gradient_on`."""
        for unit in self.resident([unit for unit, _ in reversed(state.tape)]):
            _, kept = state.tape.pop()
            gradients = (self._record(state.driver, unit, kept)[1] if isinstance(kept, mx.array) else kept)(cotangent)
            if unit.start > self._lowest:
                cotangent = gradients.pop(0)
            for block, gradient in zip(self._adapted(unit), gradients, strict=True):
                self.gradients[block] = self.gradients[block] + gradient if block in self.gradients else gradient
            del kept, gradients
            mx.eval([self.gradients[block] for block in self._adapted(unit)])
        return cotangent

    def _adapted(self, unit: range) -> list[int]:
        return [block for block in unit if block in self.vectors and not self.as_base]

    def adapting(self, unit: range) -> AbstractContextManager[None]:
        """For running the model's own blocks, with no gradient."""
        return self.adapters.applied({block: self.vectors[block] for block in self._adapted(unit)}, None)

    def _run(self, driver: Driver, unit: range, x: mx.array, *vectors: mx.array) -> mx.array:
        adapted = dict(zip(self._adapted(unit), vectors, strict=True))
        with self.adapters.applied(adapted, driver.dropout if driver.noise else None):
            return driver.run(unit, x)

    def _record(self, driver: Driver, unit: range, x: mx.array) -> tuple[mx.array, Backward]:
        vectors = [self.vectors[block] for block in self._adapted(unit)]
        if unit.start > self._lowest:
            return record(partial(self._run, driver, unit), [x, *vectors])
        return record(partial(self._run, driver, unit, x), vectors)

    def resident(self, units: Sequence[range]) -> Iterator[range]:
        """Yields each unit with its weights in memory. The next streamed block is read while one runs."""
        network = self.network
        names = [network.block_weights[unit.start] for unit in units if unit.start in self._streamed]
        lazy = network.read(name for block in names for name in block) if names else {}
        mx.async_eval([lazy[name] for block in names[:1] for name in block])
        for unit in units:
            if unit.start not in self._streamed:
                yield unit
                continue
            current = names.pop(0)
            network.install({name: lazy.pop(name) for name in current})
            mx.async_eval([lazy[name] for block in names[:1] for name in block])
            yield unit
            network.release(current)
