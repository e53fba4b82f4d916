"""How one micro-batch goes through a model. Hidden states between blocks are flat: [rows, hidden]."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from finetune.data.packing import MicroBatch
from finetune.model.adapters import keyed
from finetune.model.loss import Scored
from finetune.model.network import Network


@dataclass(frozen=True)
class Noise:
    """Dropout for one step."""

    rate: float
    seed: int
    step: int


class Driver(ABC):
    shares_prefixes = False

    def __init__(self, network: Network, batch: MicroBatch, noise: Noise | None) -> None:
        self.network, self.batch, self.noise = network, batch, noise
        self.labels = mx.array(batch.labels)
        self.target_rows = mx.array(batch.target_rows)
        self.rows: np.ndarray | None = None  # the rows that projections are being given, where not all in order

    @staticmethod
    def units(blocks: range) -> list[range]:
        """`blocks` in the pieces that `run` takes."""
        return [range(block, block + 1) for block in blocks]

    @abstractmethod
    def embed(self) -> mx.array:
        """The first block's input."""

    @abstractmethod
    def run(self, unit: range, x: mx.array) -> mx.array:
        """The model's last block gives only the target rows."""

    @abstractmethod
    def loss(self, x: mx.array, gradient: bool) -> Scored:
        """From the last block's output."""

    def dropout(self, name: str, x: mx.array) -> mx.array:
        """Keyed by step, example and projection, so that no layout, batching or recomputation changes it."""
        noise = self.noise
        assert noise and not any(self.batch.shared)
        masks = [
            mx.random.bernoulli(
                1 - noise.rate,
                (len(rows), x.shape[-1]),
                key=mx.array(keyed(noise.seed, noise.step, example.index, name)),
            )
            for example, rows in zip(self.batch.examples, self.batch.rows, strict=True)
        ]
        keep = mx.concatenate(masks)
        keep = keep if self.rows is None else keep[mx.array(self.rows)]
        return x * keep.reshape(x.shape) * (1 / (1 - noise.rate))
