"""Llama-shaped families, run from their own submodules on a flat token stream."""

from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from finetune import device
from finetune.data.packing import MicroBatch
from finetune.model.attention import Attention
from finetune.model.driver import Driver, Noise
from finetune.model.gradients import in_numpy, with_gradient
from finetune.model.loss import Scored, linear_head_loss
from finetune.model.network import Network
from finetune.model.projections import Matrix

FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}


class LeanDriver(Driver):
    shares_prefixes = True

    def __init__(self, network: Network, batch: MicroBatch, noise: Noise | None) -> None:
        super().__init__(network, batch, noise)
        self._attention = Attention(batch)
        self._positions = mx.array(batch.positions)

    def embed(self) -> mx.array:
        return self.network.table(mx.array(self.batch.tokens))

    def run(self, unit: range, x: mx.array) -> mx.array:
        return self.block(self.network.blocks[unit.start], x, last=unit.stop == len(self.network.blocks))

    def block(self, block: Any, x: mx.array, last: bool) -> mx.array:
        attention, mlp = block.self_attn, block.mlp
        self.rows = None
        normed = block.input_layernorm(x)
        q = attention.q_proj(normed).reshape(len(x), attention.n_heads, -1)
        k, v = (
            layer(normed).reshape(len(x), attention.n_kv_heads, -1) for layer in (attention.k_proj, attention.v_proj)
        )
        if "q_norm" in attention:
            q, k = attention.q_norm(q), attention.k_norm(k)
        # To the rotation, each row is a sequence of one token with its own offset.
        q, k = (attention.rope(heads[:, :, None], offset=self._positions).squeeze(2) for heads in (q, k))
        mixed = self._attention(q, k, v, attention.scale).reshape(len(x), -1)
        if last:
            self.rows = self.batch.target_rows
            x, mixed = x[self.target_rows], mixed[self.target_rows]
        x = x + attention.o_proj(mixed)
        normed = block.post_attention_layernorm(x)
        return x + mlp.down_proj(_swiglu(mlp.gate_proj(normed), mlp.up_proj(normed)))

    def loss(self, x: mx.array, gradient: bool) -> Scored:
        norm = self.network.model.model.norm
        loss, pull = linear_head_loss(norm(x), Matrix.of(self.network.head), self.labels, gradient)
        return loss, None if pull is None else mx.vjp(norm, [x], [pull])[1][0]


def _swiglu(gate: mx.array, up: mx.array) -> mx.array:
    if device.current().is_gpu:  # one kernel each way, and only the inputs are kept
        return with_gradient(_fused_swiglu(gate, up), [gate, up], lambda g: _fused_swiglu_gradients(g, gate, up))
    (sigmoid,) = in_numpy(_sigmoid, [gate], gate.shape)  # most of the cost on a CPU, so it is kept
    return with_gradient(gate * sigmoid * up, [gate, up], lambda g: _swiglu_gradients(g, gate, up, sigmoid))


def _sigmoid(x: np.ndarray, out: np.ndarray) -> None:
    np.exp(np.negative(x, out=out), out=out)
    np.divide(1, np.add(out, 1, out=out), out=out)


def _swiglu_gradients(g: mx.array, gate: mx.array, up: mx.array, sigmoid: mx.array) -> tuple[mx.array, mx.array]:
    opened = g * sigmoid
    return opened * up * (1 + gate * (1 - sigmoid)), opened * gate


# Shapeless: compiled once, whatever the lengths.
@partial(mx.compile, shapeless=True)
def _fused_swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


@partial(mx.compile, shapeless=True)
def _fused_swiglu_gradients(g: mx.array, gate: mx.array, up: mx.array) -> tuple[mx.array, mx.array]:
    return _swiglu_gradients(g, gate, up, mx.sigmoid(gate))
