"""Times llama.cpp on the CPU, on a model that it is given as a GGUF file."""

import json
import os
import pathlib
import subprocess
from typing import Any

import gguf
import numpy as np

from examples import llama

# llama.cpp's nearest type to each of our formats. It quantises the vectors too, to 8 bits.
TYPES = {
    "f32": "F32",
    "bf16": "BF16",
    "fp8": "Q8_0",
    "int8": "Q8_0",
    "int4": "Q4_0",
    "int4-32": "Q4_0",
    "mxfp4": "MXFP4",
    "nvfp4": "Q4_0",
}


def write(path: pathlib.Path, config: llama.Config, tensors: dict[str, Any], weights: str) -> None:
    """Every matrix gets the one type, as with `llama-quantize --pure`. The file is for timing only:
    it has no tokenizer, and llama.cpp pairs a head's elements in another order."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(8192)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[TYPES[weights] if tensor.ndim == 2 else "F32"]
        stored = gguf.quantize(np.asarray(tensor, np.float32), kind)
        writer.add_tensor(names.get_name(name, [".weight"]) or name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(llama_bench: str, path: pathlib.Path, tokens: int, is_prefill: bool) -> float:
    """One warm run on all the cores, with or without flash attention, whichever is faster."""
    options = {
        "--model": path,
        "--n-prompt": tokens if is_prefill else 0,
        "--n-gen": 0 if is_prefill else tokens,
        "--threads": len(os.sched_getaffinity(0)),
        "--n-gpu-layers": 0,
        "--flash-attn": "0,1",
        "--repetitions": 1,
        "--output": "json",
    }
    command = [llama_bench, *(str(each) for option in options.items() for each in option)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return min(run["avg_ns"] for run in json.loads(printed)) / 1e9
