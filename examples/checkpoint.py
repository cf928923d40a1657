"""Finds a Llama's checkpoint, and reads it."""

import json
import pathlib
from typing import Any

from absl import app, flags

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
_FILES = ["config.json", "tokenizer.json", "model.safetensors"]


def read() -> tuple[dict[str, Any], dict[str, Any], Any]:
    """The settings, the tensors and the tokenizer of `--model`."""
    # Imported here, since check_decoder_layer.py can run from a saved layer without them.
    import huggingface_hub
    import safetensors.numpy
    import tokenizers

    folder = pathlib.Path(MODEL.value)
    if not folder.is_dir():
        folder = pathlib.Path(huggingface_hub.snapshot_download(MODEL.value, allow_patterns=_FILES))
    if missing := [name for name in _FILES if not (folder / name).is_file()]:
        raise app.UsageError(f"{folder} lacks {' and '.join(missing)}.")
    settings = json.loads((folder / "config.json").read_text())
    if settings.get("model_type") != "llama" or settings.get("rope_scaling"):
        raise app.UsageError(f"{folder} must hold a Llama without rope_scaling.")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    return settings, safetensors.numpy.load_file(folder / "model.safetensors"), tokenizer
