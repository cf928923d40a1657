"""The formats of vLLM's compressed-tensors, which LLM Compressor writes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._core import blocks
from jaxops._core.blocks import Block
from jaxops._core.dtypes import FP8S
from jaxops._core.quantized import Quantized
from jaxops._core.shapes import Shape, ceil_div
from jaxops._files import bits
from jaxops._files.config import Settings, require
from jaxops._files.layer import (
    SCALES,
    Layer,
    Layout,
    Scheme,
    as_grid,
    fits,
    fitting_block,
)
from jaxops._files.values import build, build_by_index, packed, unpacked, without_offset

_FORMATS = (
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    None,
)


class _Group(NamedTuple):
    """What one of the `config_groups` says about weights."""

    is_float: bool
    bits: int
    block: Block
    is_symmetric: bool


def _check(settings: Settings) -> None:
    # Rotations change what a layer's input must be, and sparse formats store other tensors.
    require(settings, "transform_config", None)
    require(settings.get("sparsity_config") or {}, "format", "dense", None)
    if _groups(settings):
        require(settings, "format", *_FORMATS)


def _groups(settings: Settings) -> list[_Group]:
    groups = []
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            require(group, "format", *_FORMATS)
            require(weights, "type", "int", "float")
            require(weights, "num_bits", *bits.WIDTHS)
            is_float, is_symmetric = weights["type"] == "float", weights.get("symmetric", True)
            groups.append(_Group(is_float, weights["num_bits"], _block(weights), is_symmetric))
    return groups


def _block(weights: Settings) -> Block:
    size = weights.get("group_size")
    known = {
        "tensor": "tensor",
        "channel": "row",
        "group": (1, size),
        "tensor_group": (1, size),
        "block": weights.get("block_structure"),
    }
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    require({"strategy": strategy}, "strategy", *known)
    if strategy.endswith("group") and not isinstance(size, int):
        raise ValueError(f"The group_size {size!r} must be an integer.")
    return blocks.check_block(known[strategy])


def _read(layer: Layer, settings: Settings) -> Quantized:
    # A group's targets name PyTorch classes, which a file does not record. So a layer's group is
    # the one that its tensors fit.
    suffix = ".weight_packed" if layer.has(".weight_packed") else ".weight"
    stored, groups = layer.peek(suffix), _groups(settings)
    grid, width = layer.peek(".weight_scale").shape, None
    if suffix == ".weight":
        values = unpacked(layer.take(suffix, np.int8, *FP8S))
        groups = [group for group in groups if group.is_float == (values.dtype != np.int8)]
    elif stored.dtype == np.uint8:
        values = layer.take_e2m1(suffix)
        groups = [group for group in groups if group.is_float and group.bits == 4]
    else:
        shape = tuple(layer.take(".weight_shape", np.int64, np.int32).tolist())
        groups = _packed_groups(groups, shape, stored.shape, grid)
        width = groups[0].bits
        values = without_offset(packed(layer.take(suffix, np.int32), width, np.uint8, shape), width)
    block = fitting_block((group.block for group in groups), values.shape, grid)
    is_symmetric = any(g.is_symmetric for g in groups if fits(g.block, values.shape, grid))
    is_nvfp4 = values.dtype == jnp.float4_e2m1fn and block == (1, 16)
    scale = layer.take(".weight_scale", *SCALES, jnp.float8_e4m3fn)
    scale, zero_point, tensor_scale = as_grid(scale, block, values.shape), None, None
    if layer.has(".weight_zero_point") or not is_symmetric:
        zero_point = _zero_point(layer, scale.shape, width)
    if is_nvfp4 or layer.has(".weight_global_scale"):
        tensor_scale = 1 / layer.take(".weight_global_scale", np.float32).squeeze()
    # -1 is what the writer starts with, and leaves there if it does not reorder the layer.
    if layer.has(".weight_g_idx") and np.any((g_idx := layer.take(".weight_g_idx")) != -1):
        if tensor_scale is not None or scale.shape[:-1] != values.shape[:-1]:
            raise ValueError("weight_g_idx needs groups within rows, and no global scale.")
        return build_by_index(values, scale, zero_point, g_idx)
    return build(values, scale, block, zero_point, tensor_scale)


def _packed_groups(groups: list[_Group], shape: Shape, words: Shape, grid: Shape) -> list[_Group]:
    fitting = [
        group
        for group in groups
        if not group.is_float
        and words == (*shape[:-1], ceil_div(shape[-1] * group.bits, 32))
        and fits(group.block, shape, grid)
    ]
    if len({group.bits for group in fitting}) != 1:
        raise ValueError(
            f"A weight of shape {shape}, packed as {words} with scales of shape {grid}, must fit "
            "exactly one of the config_groups."
        )
    return fitting


def _zero_point(layer: Layer, grid: Shape, width: int | None) -> np.ndarray | None:
    suffix = ".weight_zero_point"
    if width and layer.peek(suffix).dtype == np.int32:
        words = (*grid[:-2], ceil_div(grid[-2] * width, 32), grid[-1])
        fields = bits.unpack_rows(layer.take(suffix, shape=words), width)
        return bits.remove_offset(fields, width)[..., : grid[-2], :]
    # Older versions also stored the zeros of symmetric layers, in the dtype of the values.
    zero_point = layer.take(suffix)
    return zero_point.reshape(grid) if zero_point.astype(np.float32).any() else None


SCHEME = Scheme((Layout((".weight_scale", ".weight_packed"), ".weight", _read),), _check)
