"""The layout of our own files. It does not depend on how the kernels pack their words."""

import json
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._core import blocks
from jaxops._core.formats import FORMATS
from jaxops._core.quantized import Quantized, as_stored, with_column_order
from jaxops._core.shapes import ceil_div
from jaxops._files import bits, values
from jaxops._files.config import require
from jaxops._files.layer import Layer

type Record = dict[str, Any]

KEY = "jaxops"
_VERSION = 1
_PARTS = ("values", "scale", "zero_point", "tensor_scale", "column_order")


def metadata(records: dict[str, Record]) -> dict[str, str]:
    return {KEY: json.dumps({"version": _VERSION, "quantized": records})}


def records(metadata: dict[str, str]) -> dict[str, Record]:
    content = json.loads(metadata[KEY])
    require(content, "version", _VERSION)
    return dict(content["quantized"])


def describe(quantized: Quantized) -> tuple[dict[str, Any], Record]:
    """The tensors to store, by the suffix of their names, and the record that names the format."""
    plain, order, is_transposed = as_stored(quantized)
    codes = np.asarray(plain.values)
    if FORMATS[plain.dtype].bits == 4:
        codes = bits.pack_nibbles(codes)
    tensors = (codes, plain.scale, plain.zero_point, plain.tensor_scale, order)
    parts = {name: each for name, each in zip(_PARTS, tensors, strict=True) if each is not None}
    record = {
        "dtype": plain.dtype.name,
        "shape": plain.shape,
        "block": plain.block,
        "transposed": is_transposed,
        "parts": list(parts),
    }
    return {f".{name}": each for name, each in parts.items()}, record


def read(layer: Layer, record: Record) -> Quantized:
    require(record, "dtype", *map(str, FORMATS))
    for part in record["parts"]:
        require({"part": part}, "part", *_PARTS)
    dtype, shape = jnp.dtype(record["dtype"]), tuple(record["shape"])
    if FORMATS[dtype].bits == 4:
        octets = (*shape[:-1], ceil_div(shape[-1], 2))
        codes = values.packed(layer.take(".values", np.uint8, shape=octets), 4, dtype, shape)
    else:
        codes = values.unpacked(layer.take(".values", dtype, shape=shape))
    zero_point, tensor_scale, order = (
        layer.take(f".{part}") if part in record["parts"] else None for part in _PARTS[2:]
    )
    block = blocks.check_block(record["block"])
    quantized = values.build(codes, layer.take(".scale"), block, zero_point, tensor_scale)
    quantized = quantized if order is None else with_column_order(quantized, order)
    return quantized.mT if record["transposed"] else quantized
