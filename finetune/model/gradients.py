"""Tools for taking gradients a piece at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

Backward = Callable[[mx.array], list[mx.array]]

# While `record` traces: the NumPy steps of the pass that it is tracing, in order.
_postponed: list[deque[Callable[[], None]]] = []


def record(function: Callable[..., mx.array], inputs: Sequence[mx.array]) -> tuple[mx.array, Backward]:
    """Runs `function` now. The second result turns a cotangent into the inputs' gradients later, once.

    `mx.vjp` wants the cotangent at the start, but a block's is known only when the blocks above it are done, perhaps
    on another host. So the backward graph is built on a blank array, which is filled in when the time comes. The graph
    keeps alive exactly the activations that it needs, and nothing is recomputed.
    """
    outputs: list[mx.array] = []
    blanks: list[mx.array] = []
    forward_steps: deque[Callable[[], None]] = deque()
    backward_steps = forward_steps.copy()

    def traced(*arguments: mx.array) -> mx.array:
        output = function(*arguments)
        _postponed[-1] = backward_steps
        blanks.append(mx.zeros(output.shape, mx.uint16 if output.itemsize == 2 else mx.uint32))
        outputs.append(output)
        return with_gradient(mx.array(0.0), [output], lambda _: blanks[0].view(output.dtype))

    _postponed.append(forward_steps)
    try:
        _, gradients = mx.vjp(traced, list(inputs), [mx.array(1.0)])
    finally:
        _postponed.pop()
    output, blank = outputs.pop(), blanks.pop()
    dtype = output.dtype  # `backward` must not keep the output alive
    while forward_steps:
        forward_steps.popleft()()
    mx.eval(output)

    def backward(cotangent: mx.array) -> list[mx.array]:
        bits = cotangent.astype(dtype).view(blank.dtype)
        mx.eval(blank, bits)
        np.asarray(blank)[...] = bits  # a NumPy view shares an evaluated array's memory
        del bits
        while backward_steps:
            backward_steps.popleft()()
        mx.eval(gradients)
        return gradients

    return output, backward


def in_numpy(fill: Callable[..., object], inputs: Sequence[mx.array], *shapes: Sequence[int]) -> list[mx.array]:
    """Float32 arrays that `fill(*inputs, *outputs)` writes. No gradient passes through them.

    It may also overwrite an input that nothing else has used, and whatever uses that afterwards sees the new values.

    On a CPU, MLX's `exp` and reductions are scalar loops, and NumPy's are ten times as fast. Evaluating during a trace
    would keep every intermediate alive, so there the outputs stay blank until `record` gets to them.
    """
    outputs = [mx.zeros(shape) for shape in shapes]
    arrays = [*inputs, *outputs]

    def step() -> None:
        mx.eval(arrays)
        with np.errstate(all="ignore"):
            fill(*map(np.asarray, arrays))

    _postponed[-1].append(step) if _postponed else step()
    return outputs


def with_gradient(value: mx.array, inputs: Sequence[mx.array], backward: Callable[[mx.array], Any]) -> mx.array:
    """`value`, which was computed from `inputs`, with `backward(cotangent)` as their gradients."""
    function: Any = mx.custom_function(lambda *_: value)
    function.vjp(lambda _inputs, cotangent, _output: backward(cotangent))
    return function(*inputs)
