"""Finds a Llama's checkpoint, and reads it."""

import json
import pathlib
from typing import Any

from absl import app, flags

import jaxops

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
_FILES = ["config.json", "tokenizer.json"]


def read(model: str) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """The settings, the tensors and the tokenizer of a folder, or of a model on the hub."""
    # Imported here, since check_decoder_layer.py can run from a saved layer without them.
    import huggingface_hub
    import tokenizers

    folder = pathlib.Path(model)
    if not folder.is_dir():
        patterns = ["*.json", "model*.safetensors"]
        folder = pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
    if missing := [name for name in _FILES if not (folder / name).is_file()]:
        raise app.UsageError(f"{folder} lacks {' and '.join(missing)}.")
    settings = json.loads((folder / "config.json").read_bytes())
    # transformers 5 writes rope_theta and the kind of scaling here.
    settings |= settings.get("rope_parameters") or {}
    is_scaled = settings.get("rope_scaling") or settings.get("rope_type", "default") != "default"
    has_biases = settings.get("attention_bias") or settings.get("mlp_bias")
    if settings.get("model_type") != "llama" or is_scaled or has_biases:
        raise app.UsageError(f"{folder} must hold a Llama without rope_scaling or biases.")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    try:
        return settings, jaxops.load_safetensors(folder), tokenizer
    except (FileNotFoundError, ValueError) as error:
        raise app.UsageError(str(error)) from None
