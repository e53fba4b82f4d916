"""Causal attention on a flat token stream: each example attends to its own rows, shared or not."""

from functools import lru_cache, partial

import mlx.core as mx
import numpy as np

from finetune import device
from finetune.data.packing import MicroBatch
from finetune.model.gradients import in_numpy, with_gradient

# Metal's fused backward pass is reported to raise for fewer queries than this.
MIN_FUSED_QUERIES = 9


class Attention:
    """The layout of one micro-batch, for all its blocks."""

    def __init__(self, batch: MicroBatch) -> None:
        # The stream is split wherever an example's rows jump. Splitting and joining are each other's gradient, whereas
        # the gradient of every slice or gather would be as large as the whole stream.
        runs = [np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1) for rows in batch.rows]
        ends = np.unique([run[-1] + 1 for example in runs for run in example])
        own = [len(rows) - shared for rows, shared in zip(batch.rows, batch.shared, strict=True)]
        self._key_cuts = ends[:-1].tolist()
        self._query_cuts = np.cumsum([count for count in own if count])[:-1].tolist()
        self._pieces = [
            np.unique(np.searchsorted(ends, rows, side="right")).tolist()
            for rows, count in zip(batch.rows, own, strict=True)
            if count
        ]

    def __call__(self, queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
        """All [rows, heads, head size]; keys and values may have fewer heads."""
        key_pieces, value_pieces = _split(keys, self._key_cuts), _split(values, self._key_cuts)
        outputs = []
        for own, pieces in zip(_split(queries, self._query_cuts), self._pieces, strict=True):
            k, v = (_join([parts[i] for i in pieces]) for parts in (key_pieces, value_pieces))
            fused = device.current().is_gpu and len(own) >= MIN_FUSED_QUERIES
            outputs.append((_fused if fused else _tiled)(own, k, v, scale))
        return _join(outputs)


def _split(array: mx.array, cuts: list[int]) -> list[mx.array]:
    return list(mx.split(array, cuts)) if cuts else [array]


def _join(arrays: list[mx.array], axis: int = 0) -> mx.array:
    return mx.concatenate(arrays, axis) if len(arrays) > 1 else arrays[0]


def _fused(queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
    q, k, v = (array.swapaxes(0, 1)[None] for array in (queries, keys, values))
    # With fewer queries than keys, "causal" takes the queries to be the last ones.
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal")[0].swapaxes(0, 1)


def _tiled(queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
    """Without a fused kernel: a tile of queries at a time, skipping the keys after it and keeping no scores."""
    count, _, size = queries.shape
    length, groups, _ = keys.shape
    # Query heads that share a key head become rows of one matrix: [groups, count * repeats, size].
    q = mx.contiguous((queries.astype(mx.float32) * scale).reshape(count, groups, -1).swapaxes(0, 1))
    k, v = (mx.contiguous(array.astype(mx.float32).swapaxes(0, 1)) for array in (keys, values))
    output = _tiles(q.reshape(groups, -1, size), k, v, count, length)
    return output.reshape(groups, count, -1).swapaxes(0, 1).reshape(queries.shape).astype(queries.dtype)


def _tiles(q: mx.array, k: mx.array, v: mx.array, count: int, length: int) -> mx.array:
    repeats = q.shape[1] // count
    tile = -(-count // max(1, round(count / 64)))
    # A tile's rows, and how many keys it sees.
    spans = [
        (slice(i * repeats, min(count, i + tile) * repeats), length - count + min(count, i + tile))
        for i in range(0, count, tile)
    ]

    outputs: list[mx.array] = []
    logs = []
    for rows, seen in spans:
        # Ordered, or MLX would hold many tiles' scores at once.
        weights = (mx.depends(q, outputs[-1:]) if outputs else q)[:, rows] @ k[:, :seen].swapaxes(1, 2)
        total, log = in_numpy(partial(_softmax, repeats), [weights], *[(*weights.shape[:2], 1)] * 2)
        outputs.append(weights @ v[:, :seen] / total)
        logs.append(log)
        del weights
    log = _join(logs, 1)
    output = mx.depends(_join(outputs, 1), [log])

    def backward(g: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        mean = (g * output).sum(axis=-1, keepdims=True)
        dq: list[mx.array] = []
        dk = dv = k[:, :0]
        for rows, seen in spans:
            weights = mx.depends(q, [g, dk, dv, *dq[-1:]])[:, rows] @ k[:, :seen].swapaxes(1, 2)
            ds = g[:, rows] @ v[:, :seen].swapaxes(1, 2)
            in_numpy(partial(_softmax_gradient, repeats), [weights, log[:, rows], ds, mean[:, rows]])
            dq.append(ds @ k[:, :seen])
            dk = _accumulate(dk, ds.swapaxes(1, 2) @ q[:, rows])
            dv = _accumulate(dv, weights.swapaxes(1, 2) @ g[:, rows])
        return _join(dq, 1), dk, dv

    return with_gradient(output, [q, k, v], backward)


def _softmax(repeats: int, scores: np.ndarray, total: np.ndarray, log: np.ndarray) -> None:
    """Turns `scores` into weights that are yet to be divided by their `total`. `log` is their log-sum-exp."""
    _mask(scores, repeats)
    top = scores.max(axis=-1, keepdims=True)
    scores -= top
    log[...] = top + np.log(np.exp(scores, out=scores).sum(axis=-1, keepdims=True, out=total))


def _softmax_gradient(
    repeats: int, scores: np.ndarray, log: np.ndarray, gradient: np.ndarray, mean: np.ndarray
) -> None:
    """Turns `scores` into weights, and the `gradient` by the weights into that by the scores."""
    _mask(scores, repeats)
    scores -= log
    gradient -= mean
    gradient *= np.exp(scores, out=scores)


def _mask(scores: np.ndarray, repeats: int) -> None:
    """A tile's queries are the last of its keys."""
    count = scores.shape[1] // repeats
    scores[..., -count:] += _triangle(count, repeats)


@lru_cache(maxsize=128)
def _triangle(count: int, repeats: int) -> np.ndarray:
    return np.triu(np.full((count, count), -np.inf, np.float32), 1).repeat(repeats, axis=0)


def _accumulate(shorter: mx.array, longer: mx.array) -> mx.array:
    missing = longer.shape[1] - shorter.shape[1]
    return longer + mx.pad(shorter, [(0, 0), (0, missing), (0, 0)]) if shorter.size else longer
