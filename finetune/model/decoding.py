"""One stage's part in generating text: the model's own blocks, with their caches of keys and values."""

import math
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from finetune import device
from finetune.model.projections import Matrix, Projection, Table
from finetune.model.stage import Stage
from finetune.model.stock import WholeDriver, standing_in


def keep_ready(stage: Stage, room: int) -> None:
    """Makes the stage's matrices ready once, if they fit in `room`. Otherwise a CPU widens them for every token."""
    network = stage.network
    modules = [module for block in stage.blocks for module in network.blocks[block].modules()]
    layers = [module for module in modules + [network.head] * stage.scores if isinstance(module, Projection | Table)]
    if (
        device.current().is_gpu
        or stage.streams
        or 4 * sum(math.prod(Matrix.of(layer).shape) for layer in layers) > room
    ):
        return
    for layer in layers:
        layer.weight = Matrix.of(layer).dense()
        mx.eval(layer.weight)
        for part in ("scales", "biases"):
            layer.pop(part, None)


class Decoder:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._caches = make_prompt_cache(stage.network.model)
        if stage.driver is not WholeDriver:
            # The model builds its masks from the first cache of each kind, which must be one that this stage fills.
            own = {type(self._caches[block]): self._caches[block] for block in stage.blocks}
            self._caches = [c if i in stage.blocks else own.get(type(c), c) for i, c in enumerate(self._caches)]

    def advance(self, tokens: list[int], x: mx.array | None) -> mx.array:
        """The next token's logits from the last stage, and [tokens, hidden] from any other. `x` is the one below's."""
        stage, network, inputs = self._stage, self._stage.network, mx.array([tokens])
        if stage.driver is WholeDriver:
            with stage.adapting(stage.blocks):
                return network.model(inputs, cache=self._caches)[0, -1]
        units = stage.resident(stage.driver.units(stage.blocks))
        output = x

        def run(index: int, h: mx.array, args: tuple[Any, ...], kwargs: dict[str, Any]) -> mx.array:
            nonlocal output
            if index not in stage.blocks:
                return h
            h = x[None].astype(stage.dtype) if index == stage.blocks.start and x is not None else h
            with stage.adapting(next(units)):
                output = h = network.blocks[index](h, *args, **kwargs)
            if stage.streams:  # before its weights go
                mx.eval(h)
            return h[:, -1:] if index == len(network.blocks) - 1 else h

        with standing_in(network, run):
            logits = network.model(inputs, cache=self._caches)
        next(units, None)
        assert output is not None
        return logits[0, -1] if stage.scores else output[0]
