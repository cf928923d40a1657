"""The ways to multiply a matrix of plain values by vectors in one go."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import dequantize
from jaxops._core.dtypes import DType, widen
from jaxops._core.formats import FORMATS
from jaxops._ops.gemv.signature import Operands, Options

# (matrices, vectors, options, the dtype of the sums) -> products
type Multiply = Callable[[jax.Array, jax.Array, Options, DType], jax.Array]


def at_once(multiply: Multiply, operands: Operands, options: Options, dtype: DType) -> jax.Array:
    return multiply(matrix(operands, options, dtype), operands.x, options, dtype)


def matrix(
    operands: Operands, options: Options, dtype: DType, may_have_tiny_scales: bool = True
) -> jax.Array:
    """A plain matrix as it is, and the value of any other in the precision of `dtype`."""
    if options.code_type is None:
        return operands.a
    weights = FORMATS[options.code_type]
    codes = weights.unpack(operands.a)
    if operands.scale is None:
        return weights.decode(codes)
    return dequantize.reference(
        dequantize.Operands(codes, operands.scale, operands.zero_point, operands.tensor_scale),
        dequantize.Options(
            options.block,
            options.code_type,
            options.scale_type,
            jnp.finfo(dtype).dtype,
            may_have_tiny_scales,
        ),
    )[0]


def multiply_and_sum(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    """XLA fuses the matrix's decoding into this sum, while it stores what a dot reads."""
    outputs_axis, terms_axis = matrix_axes(options)
    return jnp.sum(widen(a, dtype) * jnp.expand_dims(widen(x, dtype), outputs_axis), terms_axis)


def dot(
    a: jax.Array, x: jax.Array, options: Options, dtype: DType, matrix_first: bool = False
) -> jax.Array:
    """With the vectors first, the result needs no transpose."""
    axes = "...ko" if options.transpose else "...ok"
    if matrix_first:
        return einsum(f"{axes},...k->...o", a, x, dtype)
    return einsum(f"...k,{axes}->...o", x, a, dtype)


def einsum(spelling: str, left: jax.Array, right: jax.Array, dtype: DType) -> jax.Array:
    if left.dtype != right.dtype:
        # A GPU fuses a plain cast into the dot. The barrier keeps it from undoing an earlier one.
        left, right = (
            each if each.dtype == dtype else lax.optimization_barrier(each).astype(dtype)
            for each in (left, right)
        )
    # Float64 has one precision. Asked for the highest, JAX 0.12's CPU backend sums a row in order,
    # which takes four times as long.
    precision = lax.Precision.DEFAULT if dtype == jnp.float64 else lax.Precision.HIGHEST
    return jnp.einsum(spelling, left, right, precision=precision, preferred_element_type=dtype)


def matrix_axes(options: Options) -> tuple[int, int]:
    """The axes of the outputs and of the terms."""
    return (-1, -2) if options.transpose else (-2, -1)
