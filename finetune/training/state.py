"""Moves the adapter and the optimizer state between rank 0 and the ranks that hold them, by global name."""

import json
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import numpy as np
from safetensors.numpy import load, save

from finetune.errors import UserError
from finetune.model.adapters import Adapters
from finetune.training.checkpoints import ADAPTER, ADAPTER_CONFIG, Checkpoint, Tensors
from finetune.training.trainer import Trainer


def collect(trainer: Trainer) -> Iterator[tuple[int, Tensors, Tensors]]:
    """Each block's parameters and optimizer state. All ranks must go through it."""
    for block, layout in trainer.job.adapters.layouts.items():
        data = b""
        if trainer.speaks_for_its_blocks and block in trainer.vectors:
            arrays = layout.split(trainer.vectors[block]) | trainer.optimizers[block].state()
            mx.eval(arrays)
            data = save({name: np.array(array) for name, array in arrays.items()})
        tensors = load(b"".join(trainer.world.exchange(data)))
        yield block, {name: tensors.pop(name) for name in layout.shapes}, tensors


def restore(trainer: Trainer, adapter: Tensors | None, checkpoint: Checkpoint | None, updates: int) -> None:
    """Gives all ranks rank 0's `adapter`, if it has one, and its checkpoint's optimizer state."""
    if not trainer.world.broadcast(adapter is not None, bool):
        return
    for block, layout in trainer.job.adapters.layouts.items():
        data = b""
        if adapter is not None:
            parameters = {name: adapter[name] for name in layout.shapes}
            data = save(parameters | (checkpoint.optimizer(block) if checkpoint else {}))
        tensors = load(trainer.world.exchange(data)[0])
        if block in trainer.vectors:
            trainer.vectors[block] = layout.join(tensors)
            mx.eval(trainer.vectors[block])
            if updates:
                trainer.optimizers[block].restore({name: mx.array(value) for name, value in tensors.items()}, updates)


def read_adapter(folder: str, adapters: Adapters) -> Tensors:
    """An adapter in mlx-lm's format, rescaled so that it computes the same under this recipe's `lora.alpha`."""
    path = Path(folder).expanduser()
    try:
        scale = json.loads((path / ADAPTER_CONFIG).read_bytes())["lora_parameters"]["scale"]
        arrays = mx.load(str(path / ADAPTER))
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise UserError(f"lora.init_from is {folder}, which holds no adapter in mlx-lm's format: {error}") from error
    assert isinstance(arrays, dict)
    wanted = {name: shape for layout in adapters.layouts.values() for name, shape in layout.shapes.items()}
    for name in sorted(wanted.keys() | arrays.keys()):
        theirs, ours = arrays[name].shape if name in arrays else "absent", wanted.get(name, "absent")
        if theirs != ours:
            raise UserError(
                f"the adapter in {folder} doesn't match: {name} is {theirs} there and {ours} here. "
                "Set lora.rank, lora.layers and lora.targets as they were for it"
            )
    factor = {"a": 1, "b": scale / adapters.recipe.scale}
    return {name: np.array(array.astype(mx.float32) * factor[name[-1]]) for name, array in arrays.items()}
