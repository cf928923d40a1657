"""The norm through its handlers: all of it on the CPU, and the quantising forward pass on CUDA."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import fp8
from jaxops._core.dtypes import FP8S
from jaxops._core.ffi_kernel import ffi_kernel, too_many_axes
from jaxops._core.ffi_library import call_handler
from jaxops._core.shapes import full_shape, is_at_most
from jaxops._ops.rms_norm import rows
from jaxops._ops.rms_norm.signature import BackwardOperands, BackwardOptions, Operands, Options


def run_forward(operands: Operands, options: Options, platform: str) -> list[jax.Array]:
    shape, length = full_shape(operands), rows.row_length(operands, options)
    flat, (extents,) = rows.flatten(operands, options)
    recipe, stride = options.recipe, rows.row_stride(operands, options)
    flat_shape = (*extents, length * stride)
    y_type, scale_type = (flat_shape, options.out_dtype), None
    if recipe:
        groups = length // options.group(shape)
        y_type = (flat_shape, jnp.dtype(jnp.uint8))
        scale_type = ((*extents, groups), fp8.packed_scale_dtype(recipe))
    sum_type = None if operands.residual is None else (flat_shape, operands.sum_dtype)
    results = call_handler(
        "rms_norm",
        flat,
        [y_type, scale_type, sum_type],
        normalise=options.eps is not None,
        eps=np.float32(options.eps or 0),
        weight_offset=np.float32(options.weight_offset),
        stride=np.int64(stride),
        code_type=jnp.dtype(recipe.dtype).name if recipe else "",
    )
    shapes = (shape, (*shape[:-1], shape[-1] // options.group(shape)), shape)
    return [
        each.reshape(own) for each, own in zip(results, shapes, strict=True) if each is not None
    ]


def _run_backward(
    operands: BackwardOperands, options: BackwardOptions, platform: str
) -> list[jax.Array]:
    norm, shapes = options.norm, (full_shape(operands), rows.parameter_shape(operands, options))
    flat, row_shapes = rows.flatten(operands, norm, shapes[1])
    # The handler takes the shape of the whole from dy.
    flat = flat._replace(dy=jnp.broadcast_to(flat.dy, (*row_shapes[0], flat.dy.shape[-1])))
    input_dtypes = [*options.input_dtypes, None, None][:2]
    dtypes = (input_dtypes, (options.weight_dtype, options.bias_dtype))
    length, stride = rows.row_length(operands, norm), rows.row_stride(operands, norm)
    types: list[Any] = [
        None if dtype is None else ((*extents, size), dtype)
        for extents, size, pair in zip(row_shapes, (length * stride, length), dtypes, strict=True)
        for dtype in pair
    ]
    results = call_handler(
        "rms_norm_backward",
        flat,
        types,
        eps=np.float32(norm.eps),
        weight_offset=np.float32(norm.weight_offset),
        stride=np.int64(stride),
    )
    return [each.reshape(shapes[at // 2]) for at, each in enumerate(results) if each is not None]


def _drawback(operands: Any, options: Options, platform: str) -> str | None:
    length, stride = rows.row_length(operands, options), rows.row_stride(operands, options)
    # As in ffi/cpu/norm_short.h, shorter rows are transposed to fill the SIMD lanes.
    if platform == "cpu" and 1 < stride < 8 and not is_at_most(length * stride, 1024):
        return "XLA is faster for long rows, too few of which lie side by side to fill a vector"
    return None


def _backward_refusal(
    operands: BackwardOperands, options: BackwardOptions, platform: str
) -> str | None:
    shapes = [each.shape for each in jax.tree.leaves(operands)]
    shapes.append(rows.parameter_shape(operands, options))
    return rows.backward_refusal(operands, options) or too_many_axes(shapes)


def _is_on_cuda(operands: Operands, options: Options) -> bool:
    has_fp8 = any(dtype in FP8S for dtype in (operands.x.dtype, *options.dtypes.values()))
    return has_fp8 and rows.row_stride(operands, options) == 1


forward_kernel = ffi_kernel(
    run_forward,
    lambda operands, options, _: rows.forward_refusal(operands, options),
    _drawback,
    on_cuda=_is_on_cuda,
)
backward_kernel = ffi_kernel(
    _run_backward,
    _backward_refusal,
    lambda operands, options, platform: _drawback(operands, options.norm, platform),
)
