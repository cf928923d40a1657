"""GPTQ and AWQ. Both store a matrix transposed, as unsigned codes in 32-bit words."""

import warnings

import jax.numpy as jnp
import numpy as np

from jaxops._core.quantized import Quantized
from jaxops._core.shapes import ceil_div
from jaxops._files import bits
from jaxops._files.config import Settings, require
from jaxops._files.layer import SCALES, Layer, Layout, Scheme
from jaxops._files.values import Values, build_by_index, packed, slabs_of, without_offset

_MARKS = (".qweight", ".qzeros")
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def _check_awq(settings: Settings) -> None:
    for key in ("version", "format", "checkpoint_format"):
        require(settings, key, "gemm", None)
    for key in ("bits", "w_bit"):
        require(settings, key, 4, None)
    if settings.get("backend") == "llm-awq":
        raise ValueError("jaxops cannot read the backend 'llm-awq'; it reads AutoAWQ's GEMM.")
    require(settings, "rotation", None)


def _read_awq(layer: Layer, settings: Settings) -> Quantized:
    scale = layer.take(".scales", *SCALES).T
    (outputs, count), inputs = scale.shape, layer.peek(".qweight").shape[0]
    g_idx = _groups_in_order(settings, inputs, count)
    zeros = layer.take(".qzeros", np.int32, shape=(count, outputs // 8))
    words = slabs_of(layer.take(".qweight", np.int32, shape=(inputs, outputs // 8)).T)
    slabs = (bits.unpack_rows(np.ascontiguousarray(slab), 4, _AWQ_ORDER) for slab in words)
    codes = Values(jnp.dtype(jnp.uint4), (outputs, inputs), slabs)
    return _assemble(codes, scale, bits.unpack_rows(zeros.T, 4, _AWQ_ORDER), g_idx, 4)


def _check_gptq(settings: Settings) -> None:
    for key in ("format", "checkpoint_format"):
        require(settings, key, "gptq", "gptq_v2", None)
    require(settings, "bits", *bits.WIDTHS)
    for key in ("is_marlin_format", "rotation"):
        require(settings, key, None)


def _read_gptq(layer: Layer, settings: Settings) -> Quantized:
    scale = layer.take(".scales", *SCALES).T
    outputs, count = scale.shape
    # GPTQModel's `dynamic` setting can give each layer its own width, so the tensors decide.
    words = layer.peek(".qzeros").shape[-1]
    widths = [width for width in bits.WIDTHS if words == ceil_div(outputs * width, 32)]
    if not widths:
        raise ValueError(f"qzeros has {32 * words / outputs:g} bits a zero; jaxops reads 2, 4, 8.")
    width = settings["bits"] if settings["bits"] in widths else widths[0]
    zeros = layer.take(".qzeros", np.int32, shape=(count, words))
    if layer.has(".g_idx") or settings.get("desc_act"):
        g_idx = layer.take(".g_idx", np.int32, np.int64)
    else:
        g_idx = _groups_in_order(settings, layer.peek(".qweight").shape[0] * 32 // width, count)
    stored, shape = (ceil_div(g_idx.size * width, 32), outputs), (outputs, g_idx.size)
    dtype = jnp.uint8 if width > 4 else jnp.uint4
    codes = packed(layer.take(".qweight", np.int32, shape=stored).T, width, dtype, shape)
    if str(settings.get("checkpoint_format") or settings.get("format")).lower() != "gptq_v2":
        zeros = _v1_to_v2(zeros, width, settings)
    zero_point = bits.unpack_columns(zeros, width)[:, :outputs].T
    return _assemble(codes, scale, zero_point, g_idx, width)


def _v1_to_v2(zeros: np.ndarray, width: int, settings: Settings) -> np.ndarray:
    """Version 1 stores each zero point less 1, so a zero point of 0 spills into its neighbours.

    GPTQModel subtracts from the whole word, which adding to the whole word undoes. AutoGPTQ
    overwrites the neighbours, and no reader can bring them back.
    """
    largest = 2**width - 1
    writer = str((settings.get("meta") or {}).get("quantizer"))
    if "gptqmodel" not in writer and np.any(bits.unpack_columns(zeros, width) == largest):
        warnings.warn(
            "This GPTQ v1 checkpoint has zero points of 0, which AutoGPTQ stores wrongly. They are "
            "read as GPTQModel reads them, and some groups may differ from what was quantised.",
            stacklevel=1,
        )
    return zeros.view(np.uint32) + np.uint32((2**32 - 1) // largest)


def _groups_in_order(settings: Settings, inputs: int, count: int) -> np.ndarray:
    size = settings.get("group_size", settings.get("q_group_size", 128))
    size = inputs if size == -1 else size
    if not isinstance(size, int) or size < 1 or ceil_div(inputs, size) != count:
        raise ValueError(
            f"The group_size {size!r} does not cut {inputs} inputs into {count} groups."
        )
    return np.arange(inputs) // size


def _assemble(
    codes: Values, scale: np.ndarray, zero_point: np.ndarray, g_idx: np.ndarray, width: int
) -> Quantized:
    # A symmetric layer stores the middle code as every zero point. Signed values need none.
    if np.all(zero_point == 2 ** (width - 1)):
        return build_by_index(without_offset(codes, width), scale, None, g_idx)
    return build_by_index(codes, scale, zero_point, g_idx)


AWQ = Scheme((Layout(_MARKS, ".weight", _read_awq),), _check_awq)
GPTQ = Scheme((Layout(_MARKS, ".weight", _read_gptq),), _check_gptq)
