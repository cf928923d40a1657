"""Finds the checkpoint of a Llama, a Mistral or a Qwen, and reads it."""

import json
import pathlib
from typing import Any

import numpy as np
from absl import app, flags

import jaxops

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
_FILES = ["config.json", "tokenizer.json"]
_MODEL_TYPES = ["llama", "mistral", "qwen2", "qwen3"]
_SIZES = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
]


def read(model: str) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """The fields of `llama.Config`, the tensors and the tokenizer of a folder or a hub's model."""
    # Imported here, since check_decoder_layer.py can run from a saved layer without them.
    import huggingface_hub
    import tokenizers

    folder = pathlib.Path(model)
    try:
        if not folder.is_dir():
            patterns = ["*.json", "model*.safetensors"]
            folder = pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
        if missing := [name for name in _FILES if not (folder / name).is_file()]:
            raise ValueError(f"It lacks {' and '.join(missing)}.")
        settings = _settings(json.loads((folder / "config.json").read_bytes()))
        tensors = jaxops.load_safetensors(folder)
    except (OSError, ValueError) as error:
        raise app.UsageError(f"Cannot read {model}. {error}") from None
    # Each family has settings of its own for these, and the tensors tell them all alike.
    settings |= {
        "tie_word_embeddings": settings["tie_word_embeddings"] and "lm_head.weight" not in tensors,
        "biased": tuple(sorted({n.split(".")[-2] for n in tensors if n.endswith(".bias")})),
        "qk_norm": "model.layers.0.self_attn.q_norm.weight" in tensors,
    }
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    return settings, tensors, tokenizer


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("model_type") not in _MODEL_TYPES or config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"Its model_type must be one of {_MODEL_TYPES}, with silu.")
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        raise ValueError("It has a sliding_window, which this attention lacks.")
    if missing := [name for name in _SIZES if name not in config]:
        raise ValueError(f"Its config.json lacks {' and '.join(missing)}.")
    heads = config["num_attention_heads"]
    depth = config.get("head_dim") or config["hidden_size"] // heads
    # transformers 5 writes rope_parameters in place of the other two.
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {name: config[name] for name in _SIZES} | {
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": depth,
        "rope_frequencies": rope_frequencies(
            depth, {"rope_theta": config.get("rope_theta", 1e4)} | rope
        ),
        "rms_norm_eps": config.get("rms_norm_eps", 1e-6),
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
    }


def rope_frequencies(head_dim: int, rope: dict[str, Any]) -> tuple[float, ...]:
    """The rotary embedding's radians a position, for each pair of a head's elements."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Pairs that turn rarely in the original context are slowed, and those that turn often not.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        limits = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, limits, (1 / rope["factor"], 1))
    elif kind != "default":
        raise ValueError(f"Its rope_type is {kind}; only default, linear and llama3 are known.")
    return tuple(frequencies.tolist())
