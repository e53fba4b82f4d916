"""Moves the adapter and the optimizer state between rank 0 and the ranks that hold them, by global name."""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np
from safetensors.numpy import load, save

from finetune.model.adapter_files import Tensors
from finetune.training.checkpoints import Checkpoint
from finetune.training.scorer import Scorer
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


def load_adapter(scorer: Scorer, adapter: Tensors | None) -> None:
    """Gives all ranks rank 0's `adapter`, if it has one."""
    if not scorer.world.broadcast(adapter is not None, bool):
        return
    for block, layout in scorer.job.adapters.layouts.items():
        data = save({name: adapter[name] for name in layout.shapes}) if adapter else b""
        tensors = load(scorer.world.exchange(data)[0])
        if block in scorer.vectors:
            scorer.vectors[block] = layout.join(tensors)
            mx.eval(scorer.vectors[block])


def load_optimizers(trainer: Trainer, checkpoint: Checkpoint | None, updates: int) -> None:
    """Gives all ranks the optimizer state in rank 0's `checkpoint`."""
    for block in trainer.job.adapters.layouts:
        tensors = load(trainer.world.exchange(save(checkpoint.optimizer(block)) if checkpoint else b"")[0])
        if block in trainer.optimizers:
            trainer.optimizers[block].restore({name: mx.array(value) for name, value in tensors.items()}, updates)
