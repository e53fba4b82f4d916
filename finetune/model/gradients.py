"""Two tools for taking gradients a piece at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

Backward = Callable[[mx.array], list[mx.array]]


def record(function: Callable[..., mx.array], inputs: Sequence[mx.array]) -> tuple[mx.array, Backward]:
    """Runs `function` now. The second result turns a cotangent into the inputs' gradients later, once.

    `mx.vjp` wants the cotangent at the start, but a block's is known only when the blocks above it are done, perhaps
    on another host. So the backward graph is built on a blank array, which is filled in when the time comes. The graph
    keeps alive exactly the activations that it needs, and nothing is recomputed.
    """
    outputs: list[mx.array] = []
    blanks: list[mx.array] = []

    def traced(*arguments: mx.array) -> mx.array:
        output = function(*arguments)
        blanks.append(mx.zeros(output.shape, mx.uint16 if output.itemsize == 2 else mx.uint32))
        outputs.append(output)
        return with_gradient(mx.array(0.0), [output], lambda _: blanks[0].view(output.dtype))

    _, gradients = mx.vjp(traced, list(inputs), [mx.array(1.0)])
    output, blank = outputs.pop(), blanks.pop()
    dtype = output.dtype  # `backward` must not keep the output alive
    mx.eval(output)

    def backward(cotangent: mx.array) -> list[mx.array]:
        bits = cotangent.astype(dtype).view(blank.dtype)
        mx.eval(blank, bits)
        np.asarray(blank)[...] = bits  # a NumPy view shares an evaluated array's memory
        del bits
        mx.eval(gradients)
        return gradients

    return output, backward


def with_gradient(value: mx.array, inputs: Sequence[mx.array], backward: Callable[[mx.array], Any]) -> mx.array:
    """`value`, which was computed from `inputs`, with `backward(cotangent)` as their gradients."""
    function: Any = mx.custom_function(lambda *_: value)
    function.vjp(lambda _inputs, cotangent, _output: backward(cotangent))
    return function(*inputs)
