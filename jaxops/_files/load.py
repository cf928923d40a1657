"""Reads a checkpoint into arrays and `Quantized` matrices."""

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxops._core.dtypes import FP8S
from jaxops._core.quantized import Quantized
from jaxops._files import native
from jaxops._files.config import Settings, read_settings, require
from jaxops._files.layer import Layer, Layout
from jaxops._files.schemes import SCHEMES, SELF_DESCRIBING
from jaxops._files.shards import Stored, open_shards

_BYTE_CODES = (np.int8, np.uint8, *FP8S)


def load_safetensors(path: str | os.PathLike[str], *, prefix: str = "") -> dict[str, Any]:
    """Reads a safetensors file, or a model's folder with its shards.

    The config.json in the folder, or beside the file, names the scheme: compressed-tensors, AWQ,
    GPTQ, ModelOpt, fp8 or gpt-oss's MXFP4. A file from `save_safetensors` describes itself.

    Args:
      path: The file or the folder.
      prefix: Reads only the tensors whose names in the result start with this.

    Returns:
      The tensors by name. Each quantised layer is one `Quantized` of shape `(..., out, in)`, under
      the name that its plain weight would have. The others are JAX arrays as stored, except that
      64-bit ones are NumPy arrays if x64 is off.

    Raises:
      FileNotFoundError: The path, or a shard, is missing.
      ValueError: A file is cut short, its scheme is unknown, or its tensors do not fit the scheme.
    """
    path = pathlib.Path(path)
    loaded: dict[str, Any] = {}
    with open_shards(path) as shards:
        unread: dict[str, Stored] = {}
        for shard in shards:
            if native.KEY not in shard.metadata:
                unread |= shard.tensors
                continue
            with _blame(path):
                records = native.records(shard.metadata)
            for name, record in _select(records, prefix).items():
                with _blame(f"{name} in {path}"):
                    loaded[name] = _settled(native.read(Layer(name, shard.tensors), record))
            loaded |= {name: _plain(each) for name, each in _select(shard.tensors, prefix).items()}
        if unread:
            loaded |= _read_published(path, unread, prefix)
    return dict(sorted(loaded.items()))


def _read_published(path: pathlib.Path, unread: dict[str, Stored], prefix: str) -> dict[str, Any]:
    with _blame(path):
        settings = read_settings(path if path.is_dir() else path.parent)
        layers = _find_layers(settings, unread)
    loaded: dict[str, Any] = {}
    for stem, layout in layers:
        if not (name := stem + layout.weight).startswith(prefix):
            continue
        with _blame(f"{name} in {path}"):
            quantized = _settled(layout.read(Layer(stem, unread), settings))
            if name in unread or name in loaded:
                raise ValueError("The layer is stored twice, in different forms.")
        loaded[name] = quantized
    unread = _select(unread, prefix)
    for name, stored in unread.items():
        # Some older models keep their attention mask as bytes, under the name "bias".
        if settings and _holds_codes(stored, _BYTE_CODES) and not name.endswith("bias"):
            raise ValueError(
                f"Cannot load {name} in {path}: it is {stored.dtype}, and has no scale that "
                f"{settings['quant_method']} defines. If that is in another shard, pass the folder."
            )
    return loaded | {name: _plain(stored) for name, stored in unread.items()}


def _find_layers(settings: Settings, tensors: dict[str, Stored]) -> list[tuple[str, Layout]]:
    """The tensors show which layers are quantised, so the lists of ignored ones are not needed."""

    def with_codes(layout: Layout) -> list[str]:
        return [
            stem
            for stem in layout.stems(tensors)
            if any(
                _holds_codes(tensors.get(stem + suffix), (*_BYTE_CODES, np.int32))
                for suffix in (layout.weight, *layout.marks)
            )
        ]

    if settings:
        require(settings, "quant_method", *SCHEMES)
        scheme = SCHEMES[settings["quant_method"].lower()]
        scheme.check(settings)
        layers = [(stem, layout) for layout in scheme.layouts for stem in layout.stems(tensors)]
    else:
        layers = [(stem, layout) for layout in SELF_DESCRIBING for stem in with_codes(layout)]
    others = {
        stem for each in SCHEMES.values() for layout in each.layouts for stem in with_codes(layout)
    }
    if unexplained := others - {stem for stem, _ in layers}:
        cause = (
            f"not as {settings['quant_method']} does it" if settings else "no config.json says how"
        )
        raise ValueError(f"{min(unexplained)} is quantised, but {cause}.")
    return layers


def _select[T](named: dict[str, T], prefix: str) -> dict[str, T]:
    return {name: each for name, each in named.items() if name.startswith(prefix)}


def _holds_codes(stored: Stored | None, dtypes: tuple[Any, ...]) -> bool:
    return stored is not None and stored.dtype in dtypes and len(stored.shape) > 1


def _plain(stored: Stored) -> jax.Array | np.ndarray:
    array = stored.read()
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    return _settled(jax.device_put(array))


def _settled[T: (jax.Array, Quantized)](value: T) -> T:
    """Waits for the copy to the device, so that the host's copies do not pile up behind it."""
    return jax.block_until_ready(value)


@contextlib.contextmanager
def _blame(what: object) -> Iterator[None]:
    """Settings of the wrong type and tensors of the wrong rank fail in several ways."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot load {what}: {error}") from error
