"""The norm through its handlers: all of it on the CPU, and the quantising forward pass on CUDA."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import fp8
from jaxops._core.dtypes import FP8S
from jaxops._core.ffi_kernel import ffi_kernel
from jaxops._core.ffi_library import call_handler
from jaxops._core.shapes import full_shape
from jaxops._ops.rms_norm import rows
from jaxops._ops.rms_norm.signature import BackwardOperands, BackwardOptions, Operands, Options


def run_forward(operands: Operands, options: Options, platform: str) -> list[jax.Array]:
    shape, length = full_shape(operands), rows.row_length(operands, options)
    flat, (extents,) = rows.flatten(operands, options)
    recipe, flat_shape = options.recipe, (*extents, length)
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
        code_type=jnp.dtype(recipe.dtype).name if recipe else "",
    )
    return [result.reshape(*shape[:-1], -1) for result in results if result is not None]


def _run_backward(
    operands: BackwardOperands, options: BackwardOptions, platform: str
) -> list[jax.Array]:
    norm, shapes = options.norm, (full_shape(operands), rows.parameter_shape(operands, options))
    flat, row_shapes = rows.flatten(operands, norm, shapes[1])
    # The handler takes the shape of the whole from dy.
    flat = flat._replace(dy=jnp.broadcast_to(flat.dy, (*row_shapes[0], flat.dy.shape[-1])))
    input_dtypes = [*options.input_dtypes, None, None][:2]
    dtypes = (input_dtypes, (options.weight_dtype, options.bias_dtype))
    types: list[Any] = [
        None if dtype is None else ((*extents, flat.x.shape[-1]), dtype)
        for extents, pair in zip(row_shapes, dtypes, strict=True)
        for dtype in pair
    ]
    results = call_handler(
        "rms_norm_backward",
        flat,
        types,
        eps=np.float32(norm.eps),
        weight_offset=np.float32(norm.weight_offset),
    )
    return [each.reshape(shapes[at // 2]) for at, each in enumerate(results) if each is not None]


forward_kernel = ffi_kernel(
    run_forward,
    lambda operands, options, _: rows.refusal(operands, options),
    on_cuda=lambda operands, options: any(
        dtype in FP8S for dtype in (operands.x.dtype, *options.dtypes.values())
    ),
)
backward_kernel = ffi_kernel(
    _run_backward, lambda operands, options, _: rows.refusal(operands, options.norm)
)
