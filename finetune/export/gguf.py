"""An adapter for llama.cpp, with a Modelfile for Ollama."""

from pathlib import Path

import gguf
import numpy as np

from finetune.errors import UserError
from finetune.model.adapter_files import Tensors
from finetune.model.adapters import Adapters

FILE = "adapter.gguf"
# Families whose projections llama.cpp keeps as they are, but for Llama's order of rotated rows.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), gguf.MODEL_ARCH.LLAMA),
    **dict.fromkeys(("gemma3", "gemma3_text"), gguf.MODEL_ARCH.GEMMA3),
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "phi3": gguf.MODEL_ARCH.PHI3,
}


def write_gguf(adapters: Adapters, tensors: Tensors, folder: Path, base: str | None, system: str | None) -> str:
    network, lora = adapters.network, adapters.recipe
    if lora.variant == "dora":
        raise UserError("llama.cpp has no DoRA: export --to fused, and convert that model")
    if network.family not in ARCHITECTURES:
        raise UserError(
            f"GGUF adapters are written for {', '.join(ARCHITECTURES)}, not {network.family}: export --to fused"
        )
    if system and '"""' in system:
        raise UserError(
            'a Modelfile can\'t hold the """ in data.system: add data.system=null, and send it with each request'
        )
    architecture, config = ARCHITECTURES[network.family], network.text_config
    names = gguf.get_tensor_name_map(architecture, len(network.blocks))
    interleaves = architecture == gguf.MODEL_ARCH.LLAMA and not config.get("rope_traditional")
    heads = {
        "q_proj": config["num_attention_heads"],
        "k_proj": config.get("num_key_value_heads") or config["num_attention_heads"],
    }

    writer = gguf.GGUFWriter(folder / FILE, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, lora.scale * lora.rank)  # llama.cpp divides it by the rank
    for layer in adapters.layers:
        name = names.get_name(layer.removeprefix("language_model."))
        if name is None:
            raise UserError(f"llama.cpp has no name for {layer}: export --to fused")
        a, b = tensors[f"{layer}.lora_a"].T, tensors[f"{layer}.lora_b"].T
        if interleaves and (count := heads.get(layer.rpartition(".")[2])):  # a head's two halves become pairs
            b = b.reshape(count, 2, -1, lora.rank).swapaxes(1, 2).reshape(b.shape)
        writer.add_tensor(f"{name}.weight.lora_a", np.ascontiguousarray(a))
        writer.add_tensor(f"{name}.weight.lora_b", np.ascontiguousarray(b))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    lines = [f"FROM {base or 'BASE'}", f"ADAPTER ./{FILE}", *([f'SYSTEM """{system}"""'] if system else [])]
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return "" if base else f"In the Modelfile, replace BASE with Ollama's name or a GGUF file of {network.files.name}."
