"""Chooses the driver for a model, and gives the planner its sizes."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from finetune.data.example import Example
from finetune.data.packing import micro_batch
from finetune.model import lean
from finetune.model.adapters import Adapters
from finetune.model.driver import Driver
from finetune.model.gradients import record
from finetune.model.lean import LeanDriver
from finetune.model.network import Network
from finetune.model.projections import Matrix, Projection
from finetune.model.stock import StockDriver, WholeDriver, is_cuttable
from finetune.planning.inputs import BlockSize, ModelSize


def choose_driver(network: Network) -> type[Driver]:
    if _is_lean(network):
        return LeanDriver
    return StockDriver if is_cuttable(network) else WholeDriver


def driver_for(size: ModelSize) -> type[Driver]:
    """The choice that `size` was made with, so that all ranks follow one."""
    return LeanDriver if size.lean else StockDriver if size.cuttable else WholeDriver


def _is_lean(network: Network) -> bool:
    if network.family not in lean.FAMILIES or any(getattr(block, "use_sliding", False) for block in network.blocks):
        return False
    try:
        return _lean_matches_stock(network)
    except (AttributeError, TypeError, ValueError):  # such as a rotation that depends on the example's length
        return False


def _lean_matches_stock(network: Network) -> bool:
    """Compares output and gradient on a narrow random block with this model's settings, on this device."""
    attention = network.blocks[0].self_attn
    size = Matrix.of(attention.q_proj).shape[0] // attention.n_heads
    narrow = {"hidden_size": 2 * size, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    block = type(network.blocks[0])(replace(network.model.args, **narrow))
    random = np.random.RandomState(0)
    block.update(tree_map(lambda w: mx.array(random.normal(w.ndim == 1, 0.1, w.shape), mx.float32), block.parameters()))
    tokens = np.arange(25, dtype=np.int32)
    x, cotangent = (mx.array(random.normal(size=(24, 2 * size)), mx.float32) for _ in range(2))
    # The second example shares the whole first one, so the stream is that of the second alone.
    batch = micro_batch([Example(0, tokens[:13], tokens[:13] > 0), Example(1, tokens, tokens > 0)], True)
    ours, backward = record(lambda x: LeanDriver(network, batch, None).block(block, x, last=False), [x])
    (stock,), (gradient,) = mx.vjp(lambda x: block(x[None], "causal")[0], [x], [cotangent])
    # Loose enough for the TF32 matmuls of CUDA; a block that differs in structure is off by far more.
    pairs = (ours, stock), (backward(cotangent)[0], gradient)
    return all(bool(mx.linalg.norm(a - b) < 5e-3 * mx.linalg.norm(b)) for a, b in pairs)


def model_size(network: Network, adapters: Adapters, quantize: int | None) -> ModelSize:
    driver = choose_driver(network)
    config = network.text_config
    experts = next(
        (config[k] for k in ("num_experts_per_tok", "top_k_experts", "experts_per_token") if config.get(k)), 8
    )
    blocks = []
    for i, names in enumerate(network.block_weights):
        shapes = [shape for module in network.blocks[i].modules() for shape in _multiplied(module, experts)]
        blocks.append(
            BlockSize(
                weights=network.nbytes(names),
                cpu_weights=network.nbytes(names, cpu=True),
                multiplied=sum(outputs * inputs for outputs, inputs in shapes),
                adapter=adapters.layouts[i].size if i in adapters.layouts else 0,
                width=sum(map(sum, shapes)),
            )
        )
    largest = max(network.nbytes(network.head_weights), *(block.weights for block in blocks))
    return ModelSize(
        family=network.family,
        cuttable=driver is not WholeDriver,
        lean=driver is LeanDriver,
        blocks=tuple(blocks),
        embedding=network.nbytes(network.embedding_weights, cpu=True),
        head=network.nbytes(network.head_weights, cpu=True),
        tied=network.nbytes(set(network.embedding_weights) & set(network.head_weights), cpu=True),
        hidden=network.hidden,
        heads=config.get("num_attention_heads") or config.get("n_head") or 1,
        vocabulary=network.vocabulary,
        itemsize=network.dtype.size,
        loading=int(largest * 8 * network.dtype.size / quantize) if quantize else 0,
    )


def _multiplied(module: Any, experts: int) -> list[tuple[int, int]]:
    """The (outputs, inputs) of each of this layer's matrices that one token goes through."""
    if isinstance(module, SwitchLinear | QuantizedSwitchLinear):
        return [(module.output_dims, module.input_dims)] * min(experts, module.num_experts)
    return [Matrix.of(module).shape] if isinstance(module, Projection) else []
