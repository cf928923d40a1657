"""Finds a checkpoint's quantisation settings."""

import pathlib
from typing import Any

from jaxops._files.shards import read_json

type Settings = dict[str, Any]

# Older writers keep their settings in a file of their own, which does not name the method.
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def read_settings(folder: pathlib.Path) -> Settings:
    """config.json's `quantization_config`, over the writer's own file. Empty if there is none."""
    config = _read(folder / "config.json")
    settings = (
        _section(config, "quantization_config")
        or _section(_section(config, "text_config"), "quantization_config")
        or _section(config, "compression_config")
    )
    for name, method in _OWN_FILES.items():
        if settings.get("quant_method", method) == method and (own := _read(folder / name)):
            return {"quant_method": method} | (_section(own, "quantization") or own) | settings
    return settings


def _read(path: pathlib.Path) -> Settings:
    # A link that leads nowhere is an unfinished download, and not a model without settings.
    return read_json(path) if path.exists() or path.is_symlink() else {}


def _section(settings: Settings, key: str) -> Settings:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key} must be a JSON object, and is {section!r}.")
    return section


def require(settings: Settings, key: str, *known: Any) -> None:
    """Refuses a setting that would change what the tensors mean. None stands for no setting."""
    value = settings.get(key) or None
    if (value.lower() if isinstance(value, str) else value) not in known:
        choices = ", ".join(str(each) for each in known if each is not None)
        advice = f"it reads {choices}" if choices else "it reads only checkpoints without one"
        raise ValueError(f"jaxops cannot read the {key} {settings.get(key)!r}; {advice}.")
