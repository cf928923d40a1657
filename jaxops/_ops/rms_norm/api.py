"""`rms_norm` and `add_rms_norm`: argument checks, and the call of the primitive."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.choice import Implementation, check_implementation
from jaxops._core.dtypes import FLOATS, FP8S, arithmetic_dtype, as_float_array, check_dtype
from jaxops._core.fp8 import row_group
from jaxops._core.quantized import Quantized, as_plain, assemble
from jaxops._core.recipes import Fp8, Recipe
from jaxops._core.shapes import Shape, with_rank
from jaxops._core.storage import Leaves
from jaxops._ops.quantize.api import quantize
from jaxops._ops.rms_norm import fp8_blocks
from jaxops._ops.rms_norm.primitive import rms_norm_p
from jaxops._ops.rms_norm.signature import Operands, Options


def rms_norm(
    x: ArrayLike | Quantized,
    weight: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] | None = None,
    eps: float = 1e-6,
    bias: ArrayLike | None = None,
    weight_offset: float = 0.0,
    out_dtype: DTypeLike | Recipe | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Computes `x / sqrt(mean(x**2, axis) + eps) * (weight + weight_offset) + bias`.

    The arithmetic is float32 or wider, and the result is rounded once: it is within 0.51 ULP in
    16 bits and 8 ULP in float32, for any finite row.

    Args:
      x: The array to normalise.
      weight: Has the shape of the normalised axes, or a higher rank and broadcasts against `x`.
      axis: The axis or axes to normalise. The default is the last.
      eps: A non-negative Python number.
      bias: Shaped like `weight`.
      weight_offset: A Python number. Gemma's `1 + weight` is `weight_offset=1`.
      out_dtype: The default is the dtype of `x`, or bfloat16 for a `Quantized`. A plain fp8 dtype
        saturates, and a recipe such as `Fp8()` gives a `Quantized`.
      implementation: Forces one implementation. See `jaxops.explain`.

    Example:
      >>> jaxops.rms_norm(jnp.array([3.0, -3.0]), jnp.array([1.0, 2.0]), eps=0).round(4)
      Array([ 1., -2.], dtype=float32)
    """
    settings = _settings(axis, eps, weight_offset, out_dtype, implementation)
    return _rms_norm(x, None, weight, bias, settings)[0]


def add_rms_norm(
    x: ArrayLike | Quantized,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] | None = None,
    eps: float = 1e-6,
    bias: ArrayLike | None = None,
    weight_offset: float = 0.0,
    out_dtype: DTypeLike | Recipe | None = None,
    implementation: Implementation | None = None,
) -> tuple[Any, jax.Array]:
    """Computes `(rms_norm(x + residual, ...), x + residual)` in one pass.

    The sum is rounded to its dtype before it is normalised. The norm has the dtype of `x` by
    default, so a float32 residual keeps the stream in float32 beside 16-bit activations. The
    other arguments are those of `rms_norm`.

    Example:
      >>> y, total = jaxops.add_rms_norm(jnp.array([1.0, -1.0]), jnp.array([1.0, -1.0]), eps=0)
      >>> print(y.round(4), total)
      [ 1. -1.] [ 2. -2.]
    """
    if residual is None:
        raise TypeError("residual is None; call jaxops.rms_norm when there is nothing to add.")
    settings = _settings(axis, eps, weight_offset, out_dtype, implementation)
    y, total = _rms_norm(x, residual, weight, bias, settings)
    return y, total


def _settings(axis: Any, eps: Any, weight_offset: Any, *others: Any) -> tuple[Any, ...]:
    """Makes the static arguments hashable. All other checks run once, under `jit`."""
    if axis is not None and type(axis) is not int:
        axis = _axis_tuple(axis)
    if type(eps) is not float:
        eps = _number("eps", eps)
    if type(weight_offset) is not float:
        weight_offset = _number("weight_offset", weight_offset)
    return (axis, eps, weight_offset, *others)


def _axis_tuple(axis: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, axis if np.iterable(axis) else [axis]))
    except TypeError:
        raise TypeError(f"axis={axis!r} must be an int or a tuple of ints, not traced.") from None


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name}={value!r} must be a Python number. Under jit, close over it or mark it static."
        ) from None


@functools.partial(jax.jit, static_argnums=4)
def _rms_norm(x: Any, residual: Any, weight: Any, bias: Any, settings: Any) -> list[Any]:
    axis, eps, weight_offset, out_dtype, implementation = settings
    check_implementation(implementation)
    default_dtype = jnp.dtype(jnp.bfloat16) if isinstance(x, Quantized) else None
    x = as_float_array("x", as_plain(x))
    if residual is not None:
        residual = as_float_array("residual", as_plain(residual))
        if residual.shape != x.shape:
            raise ValueError(
                f"residual has shape {residual.shape} and x has {x.shape}; make them equal."
            )
    if weight is None and weight_offset:
        raise ValueError(f"weight_offset={weight_offset} needs a weight; pass one, or no offset.")

    axes = _normalised_axes(axis, x.shape)
    weight, bias = (
        None if value is None else _parameter(name, value, x.shape, axes, axis is not None)
        for name, value in (("weight", weight), ("bias", bias))
    )
    operands = Operands(x, residual, *(_widen_if_shared(each, x) for each in (weight, bias)))
    recipe = out_dtype if isinstance(out_dtype, Recipe) else None
    out_dtype = (
        jnp.float32 if recipe else (default_dtype or x.dtype) if out_dtype is None else out_dtype
    )
    out_dtype = check_dtype("out_dtype", out_dtype, FLOATS + FP8S)
    wide = arithmetic_dtype(out_dtype, *(each.dtype for each in jax.tree.leaves(operands)))
    largest = float(np.finfo(wide).max)
    if not 0 <= eps <= largest:
        raise ValueError(f"eps={eps} must be a finite {wide}, zero or more.")
    if not abs(weight_offset) <= largest:
        raise ValueError(f"weight_offset={weight_offset} must be a finite {wide}.")
    options = Options(axes, float(wide.type(eps)), float(wide.type(weight_offset)), out_dtype)
    if recipe:
        return _quantized_norm(operands, options, recipe, implementation)
    return rms_norm_p(operands, options, implementation)


def _widen_if_shared(parameter: jax.Array | None, x: jax.Array) -> jax.Array | None:
    """Inside `shard_map`, the devices' gradients are then added up before they are rounded."""
    if parameter is None:
        return None
    rows_vary, own = (jax.typeof(each).manual_axis_type.varying for each in (x, parameter))
    return parameter.astype(arithmetic_dtype(parameter.dtype)) if rows_vary - own else parameter


def _quantized_norm(
    operands: Operands, options: Options, recipe: Recipe, implementation: Implementation | None
) -> list[Any]:
    if isinstance(recipe, Fp8) and fp8_blocks.applies(operands, options, recipe):
        return fp8_blocks.quantized_norm(operands, options, recipe, implementation)
    group = row_group(recipe.block, operands.x.shape)
    spans_rows = -1 not in options.axes or (len(options.axes) > 1 and recipe.block == "row")
    if not isinstance(recipe, Fp8) or not group or spans_rows:
        # The norm's kernels find only fp8 scales, and only those that lie within one row.
        y, *total = rms_norm_p(operands, options, implementation)
        return [quantize(y, recipe, implementation=implementation), *total]
    fused = dataclasses.replace(options, recipe=recipe)
    codes, scale, *total = rms_norm_p(operands, fused, implementation)
    leaves = Leaves(codes, scale)
    return [
        assemble(leaves, recipe.dtype, recipe.scale_dtype, recipe.block, codes.shape, operands),
        *total,
    ]


def _normalised_axes(axis: int | tuple[int, ...] | None, shape: Shape) -> tuple[int, ...]:
    rank = len(shape)
    if rank == 0:
        raise ValueError("x is a scalar; rms_norm needs an axis to normalise, as in x[None].")
    given = (-1,) if axis is None else (axis,) if isinstance(axis, int) else axis
    axes = {each % rank - rank for each in given if -rank <= each < rank}
    if not given or len(axes) != len(given):
        raise ValueError(
            f"axis={axis} must name one or more different axes of x, which has shape {shape}: "
            f"use values from {-rank} to {rank - 1}."
        )
    return tuple(sorted(axes))


def _parameter(
    name: str, value: Any, shape: Shape, axes: tuple[int, ...], axis_given: bool
) -> jax.Array:
    """Lines a weight or bias up with `x`."""
    array = as_float_array(name, value)
    row_shape = tuple(shape[axis] for axis in axes)
    if array.ndim > 1 and not axis_given:
        raise ValueError(
            f"{name} has shape {array.shape}, so say which axes to normalise: axis=-1 for one "
            f"{name} a head, or axis={tuple(range(-array.ndim, 0))} for all of its axes."
        )
    if array.shape == row_shape:
        return jnp.expand_dims(array, [axis for axis in range(-len(shape), 0) if axis not in axes])
    fits = len(axes) < array.ndim <= len(shape) and all(
        size in (1, full) for size, full in zip(array.shape[::-1], shape[::-1], strict=False)
    )
    if not fits:
        raise ValueError(
            f"{name} has shape {array.shape}; give it the shape of the normalised axes, "
            f"{row_shape}, or a higher rank that broadcasts against x's shape {shape}."
        )
    array = with_rank(array, len(shape))
    spanning = [
        shape[axis] if axis in axes else array.shape[axis] for axis in range(-len(shape), 0)
    ]
    if tuple(spanning) == array.shape:
        return array
    # Widening first makes the gradient's sum over these axes round once.
    return jnp.broadcast_to(array.astype(arithmetic_dtype(array.dtype)), spanning)
