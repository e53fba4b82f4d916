"""Which projections are adapted. A block's trained parameters are one float32 vector, with a name for each part."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from finetune.errors import UserError, suggest
from finetune.model.network import Network
from finetune.model.projections import LowRank, Matrix, Projection
from finetune.recipe import LoraRecipe

ROUTERS = {"gate", "router", "wg", "shared_expert_gate"}

Dropout = Callable[[str, mx.array], mx.array]  # (a projection's name, its input)


@dataclass(frozen=True)
class Layout:
    """The parts of one block's vector, by their names in mlx-lm's adapter format."""

    shapes: dict[str, tuple[int, int]]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def split(self, vector: mx.array) -> dict[str, mx.array]:
        parts = mx.split(vector, list(accumulate(map(math.prod, self.shapes.values())))[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def join(self, parts: Mapping[str, Any]) -> mx.array:
        return mx.concatenate([mx.array(parts[name]).reshape(-1) for name in self.shapes])


class Adapters:
    def __init__(self, network: Network, recipe: LoraRecipe) -> None:
        self.recipe = recipe
        self._network = network
        depth = len(network.blocks)
        if recipe.layers != "all" and recipe.layers > depth:
            raise UserError(f"lora.layers is {recipe.layers}, but the model has {depth} blocks: use {depth} or all")
        top = range(0 if recipe.layers == "all" else depth - recipe.layers, depth)
        found = {block: _projections(network.blocks[block]) for block in top}
        if recipe.targets != "all":
            keys = {key for projections in found.values() for key in projections}
            for target in recipe.targets:
                if not any(_is_named(key, target) for key in keys):
                    known = sorted({key.rpartition(".")[2] for key in keys})
                    raise UserError(
                        f"lora.targets has {target}, which the adapted blocks lack: {suggest(target, known)}"
                    )
        self._layers = {
            block: chosen
            for block, projections in found.items()
            if (chosen := {key: layer for key, layer in projections.items() if self._is_target(key)})
        }
        if not self._layers:
            raise UserError(f"the adapted blocks of this {network.family} model have no linear layer to train")
        self.layouts = {block: self._layout(block) for block in self._layers}

    def _is_target(self, key: str) -> bool:
        if self.recipe.targets != "all":
            return any(_is_named(key, target) for target in self.recipe.targets)
        return not {"experts", *ROUTERS}.intersection(key.split("."))

    def _layout(self, block: int) -> Layout:
        shapes: dict[str, tuple[int, int]] = {}
        for key, layer in self._layers[block].items():
            outputs, inputs = Matrix.of(layer).shape
            name = f"{self._network.block_names[block]}.{key}"
            shapes |= {f"{name}.lora_a": (inputs, self.recipe.rank), f"{name}.lora_b": (self.recipe.rank, outputs)}
        return Layout(shapes)

    def initial(self, block: int, seed: int) -> mx.array:
        """Keyed by name, so that it is the same whichever rank holds the block."""
        parts = {}
        for name, shape in self.layouts[block].shapes.items():
            bound = shape[0] ** -0.5 if name.endswith("lora_a") else 0
            parts[name] = np.random.RandomState(keyed(seed, name)).uniform(-bound, bound, shape).astype(np.float32)
        return self.layouts[block].join(parts)

    @contextmanager
    def applied(self, vectors: Mapping[int, mx.array], dropout: Dropout | None) -> Iterator[None]:
        """While open, the projections of these blocks add their low-rank updates."""
        for block, vector in vectors.items():
            parts = self.layouts[block].split(vector)
            for key, layer in self._layers[block].items():
                name = f"{self._network.block_names[block]}.{key}"
                drop = partial(dropout, name) if dropout else None
                layer.adapter = LowRank(parts[f"{name}.lora_a"], parts[f"{name}.lora_b"], self.recipe.scale, drop)
        try:
            yield
        finally:
            for block in vectors:
                for layer in self._layers[block].values():
                    layer.adapter = None

    def config(self) -> dict[str, Any]:
        """`adapter_config.json`, as mlx-lm reads it."""
        keys = sorted({key for layers in self._layers.values() for key in layers})
        return {
            "model": self._network.files.name,
            "fine_tune_type": "lora",
            "num_layers": len(self._network.blocks) - min(self._layers),
            "lora_parameters": {
                "rank": self.recipe.rank,
                "scale": self.recipe.scale,
                "dropout": self.recipe.dropout,
                "keys": keys,
            },
        }


def keyed(*parts: object) -> np.ndarray:
    """A random key, two uint32, that depends on `parts` alone."""
    return np.frombuffer(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8], np.uint32)


def _projections(block: Any) -> dict[str, Projection]:
    return {
        key: module
        for key, module in sorted(block.named_modules(), key=lambda item: item[0])
        if isinstance(module, Projection)
    }


def _is_named(key: str, target: str) -> bool:
    return key == target or key.endswith(f".{target}")
