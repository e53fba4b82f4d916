"""Measures the time and memory of a model's worst-case blocks on this device, before any weights are fetched."""

import time
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from finetune import device
from finetune.data.example import Example
from finetune.data.packing import micro_batch
from finetune.model.adapters import Adapters
from finetune.model.driver import Driver, Noise
from finetune.model.families import driver_for
from finetune.model.gradients import record
from finetune.model.network import Network
from finetune.planning.costs import OVERHEAD_TOKENS, block_flops, estimate_footprint, ideal_tokens
from finetune.planning.inputs import Footprint, Growth, ModelSize

FEW_TOKENS = 16
TIMING_SECONDS = 0.4


class BlockProbe:
    """Runs blocks on zeros, which take as long and as much memory as real weights."""

    def __init__(self, network: Network, adapters: Adapters, size: ModelSize, limit: int) -> None:
        self._network, self._adapters, self._size, self._limit = network, adapters, size, limit
        # One block of each kind; the last block is left out because it does less.
        kinds = {(block.weights, bool(block.adapter)): i for i, block in enumerate(size.blocks[:-1] or size.blocks)}
        self._blocks = list({weights: i for (weights, _), i in sorted(kinds.items())}.values())

    def footprint(self, longest: int) -> Footprint | None:
        """None where even the measurement might not fit, so that the planner's estimate must do."""
        tokens = self._affordable(longest, max(longest, ideal_tokens(device.current().is_gpu) // 2), longest)
        if not tokens:
            return None
        many = max(tokens, 2 * FEW_TOKENS)
        small = np.max([self._memory(block, FEW_TOKENS, FEW_TOKENS) for block in self._blocks], axis=0)
        large = np.max([self._memory(block, many, longest) for block in self._blocks], axis=0)
        slopes = np.maximum(0, large - small) / (many - FEW_TOKENS)
        return Footprint(
            *(Growth(float(top - many * s), float(s)) for top, s in zip(np.maximum(small, large), slopes, strict=True))
        )

    def flops(self, length: int, together: Callable[[], None]) -> float:
        """Operations a second. After `together`, all ranks measure at once, so that those sharing a core notice."""
        block, length = self._blocks[0], min(length, 256)
        tokens = self._affordable(length, 1024 if device.current().is_gpu else 256, FEW_TOKENS)
        if tokens:
            driver, x = self._set_up(block, tokens, length)
            operations = (len(x) + OVERHEAD_TOKENS) * sum(
                block_flops(self._size.blocks[block], self._size.hidden, length)
            )

            def work() -> None:
                self._record(driver, block, x)[1](x)
        else:
            square = mx.zeros((256, 256), device.activation_type(self._network.dtype))
            operations = 2 * 256**3

            def work() -> None:
                mx.eval(square @ square)

        if device.current().is_gpu:
            work()  # compiles its kernels
        together()
        times = [time.perf_counter()]
        while times[-1] - times[0] < TIMING_SECONDS:
            work()
            times.append(time.perf_counter())
        times = times[1:] if len(times) > 2 else times  # the first run also fetches its memory from the system
        self._network.release(self._network.block_weights[block])
        return (len(times) - 1) * operations / (times[-1] - times[0])

    def _affordable(self, length: int, most: int, least: int) -> int:
        """The most tokens, in halving steps, that are sure to fit; 0 if `least` may not."""
        estimate = estimate_footprint(self._size, device.current().is_gpu, length)
        room = self._limit - max(block.cpu_weights + 12 * block.adapter for block in self._size.blocks)
        for tokens in (most, most // 2, most // 4, least):
            if (
                self._size.cuttable
                and tokens >= least
                and estimate.saved.at(tokens) + estimate.backward.at(tokens) <= room
            ):
                return tokens
        return 0

    def _set_up(self, block: int, tokens: int, length: int) -> tuple[Driver, mx.array]:
        network = self._network
        network.install(network.zeros(network.block_weights[block]))
        pieces = np.split(np.zeros(tokens, np.int32), range(length, tokens, length))
        examples = [Example(0, np.append(piece, piece[:1]), np.arange(len(piece) + 1) > 0) for piece in pieces]
        rate = self._adapters.recipe.dropout
        driver = driver_for(self._size)(network, micro_batch(examples, False), Noise(rate, 0, 0) if rate else None)
        x = mx.ones((tokens, network.hidden), device.activation_type(network.dtype))
        mx.eval(x)
        return driver, x

    def _run(self, driver: Driver, block: int, x: mx.array, *vectors: mx.array) -> mx.array:
        with self._adapters.applied(
            dict(zip([block], vectors, strict=False)), driver.dropout if driver.noise else None
        ):
            return driver.run(range(block, block + 1), x)

    def _record(self, driver: Driver, block: int, x: mx.array) -> tuple[mx.array, Callable[[mx.array], object]]:
        vectors = [mx.zeros(size) for size in [self._size.blocks[block].adapter] if size]
        return record(lambda *inputs: self._run(driver, block, *inputs), [x, *vectors])

    def _memory(self, block: int, tokens: int, length: int) -> tuple[float, float, float]:
        """Bytes saved, at work without a gradient, and at work with one."""
        driver, x = self._set_up(block, tokens, length)
        before = _settled()
        mx.eval(self._run(driver, block, x, *(mx.zeros(size) for size in [self._size.blocks[block].adapter] if size)))
        forward = mx.get_peak_memory() - before
        before = _settled()
        output, backward = self._record(driver, block, x)
        peak = mx.get_peak_memory()
        held = _settled()
        backward(x)
        self._network.release(self._network.block_weights[block])
        saved = max(output.nbytes, held - before - 4 * self._size.blocks[block].adapter)
        return saved, forward, max(peak, mx.get_peak_memory()) - before - saved


def _settled() -> int:
    mx.synchronize()
    mx.reset_peak_memory()
    return mx.get_active_memory()
