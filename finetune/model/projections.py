"""Frozen matrices, full-precision or quantised, and the low-rank update that an adapter adds to one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from finetune import device
from finetune.model.gradients import with_gradient


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear or embedding layer, [outputs, inputs], as it is stored."""

    parts: Any  # the weight, and if quantised its scales and perhaps biases
    packing: dict[str, Any]  # empty unless quantised

    @staticmethod
    def of(layer: Any) -> "Matrix":
        parts = tuple(layer[name] for name in ("weight", "scales", "biases") if layer.get(name) is not None)
        return Matrix(parts, {key: getattr(layer, key) for key in ("group_size", "bits", "mode") if len(parts) > 1})

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.parts[0].shape
        return outputs, inputs * 32 // self.packing["bits"] if self.packing else inputs

    def rows(self, index: slice | mx.array) -> "Matrix":
        return Matrix(tuple(part[index] for part in self.parts), self.packing)

    def dense(self) -> mx.array:
        """In the type of the device's activations."""
        parts: Any = [p.astype(device.activation_type(p.dtype)) if _is_float(p) else p for p in self.parts]
        dense = mx.dequantize(*parts, **self.packing) if self.packing else parts[0]
        return dense.astype(device.activation_type(dense.dtype))

    def ready(self) -> "Matrix":
        """In the form that the device multiplies fastest: on a CPU, that is dense float32 by far."""
        return self if device.current().is_gpu else Matrix((self.dense(),), {})

    def times(self, x: mx.array, transpose: bool = True) -> mx.array:
        if self.packing:
            return mx.quantized_matmul(x, *self.parts, **{**self.packing, "transpose": transpose})
        return x @ (self.parts[0].T if transpose else self.parts[0])

    def apply(self, x: mx.array) -> mx.array:
        # Made ready a second time for the backward pass, so that no dense copy stays in memory until then.
        return with_gradient(self.ready().times(x), [x], lambda g: self.ready().times(g, transpose=False))


@dataclass(frozen=True)
class LowRank:
    a: mx.array  # float32 [inputs, rank]
    b: mx.array  # float32 [rank, outputs]
    scale: float
    dropout: Callable[[mx.array], mx.array] | None

    def add(self, y: mx.array, x: mx.array) -> mx.array:
        x = self.dropout(x) if self.dropout else x
        flat, a = x.reshape(-1, x.shape[-1]), self.a

        def backward(g: mx.array) -> tuple[mx.array, mx.array]:
            # Widened again here, so that a 16-bit input is not also kept as float32.
            return (g @ a.T).astype(flat.dtype), flat.astype(mx.float32).T @ g

        narrow = with_gradient(flat.astype(mx.float32) @ a, [flat, a], backward) * self.scale
        if y.dtype == mx.float32:
            return mx.addmm(y.reshape(len(flat), -1), narrow, self.b).reshape(y.shape)
        return y + (narrow @ self.b).astype(y.dtype).reshape(y.shape)


class Projection(nn.Module):
    """A frozen linear layer. `adapter` is set while its block runs."""

    adapter: LowRank | None = None

    def __call__(self, x: mx.array) -> mx.array:
        y = Matrix.of(self).apply(x)
        y = y + self["bias"] if "bias" in self else y
        return self.adapter.add(y, x) if self.adapter else y


class Table(nn.Module):
    """A frozen embedding."""

    def __call__(self, tokens: mx.array) -> mx.array:
        return Matrix.of(self).rows(tokens).dense()

    def as_linear(self, x: mx.array) -> mx.array:
        return Matrix.of(self).apply(x)


_CLASSES = {
    stock: type(stock.__name__, (ours, stock), {})
    for ours, stocks in ((Projection, (nn.Linear, nn.QuantizedLinear)), (Table, (nn.Embedding, nn.QuantizedEmbedding)))
    for stock in stocks
}


def take_over(model: nn.Module) -> None:
    """Makes this one model's linear and embedding layers ours. They stay instances of their stock classes."""
    for module in model.modules():
        if type(module) in _CLASSES and module.get("global_scale") is None:
            object.__setattr__(module, "__class__", _CLASSES[type(module)])


def _is_float(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.floating)
