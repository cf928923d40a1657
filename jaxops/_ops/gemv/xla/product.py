"""The rewrites of a product that pay on every platform, and then the platform's own choice."""

import dataclasses
from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.dtypes import DType, arithmetic_dtype
from jaxops._core.shapes import is_at_most, is_static
from jaxops._ops.gemv.prefill import rounds_weights
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.xla import cpu, dots, gpu

# A prefill holds the rounded weights of one matrix at a time, or of as many as fit in this.
_ROUNDED_ELEMENTS = 2**24


def product(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    """Of the matrix operands and `x`. The sums are in `dtype`, and then rounded to the result's."""
    a, x = operands.a, operands.x
    if jnp.issubdtype(dtype, jnp.complexfloating) and not jnp.iscomplexobj(a):
        return _of_real_matrix(operands, options, dtype).astype(options.out_dtype)
    if options.conjugate:
        plain = dataclasses.replace(options, conjugate=False)
        # A conjugate is a copy, so the smaller operand gets it.
        if is_at_most(a.size, x.size):
            return product(operands._replace(a=a.conj()), plain, dtype)
        return product(operands._replace(x=x.conj()), plain, dtype).conj()
    if not is_static(a.shape[-2:]) or a.size == 0:
        return dots.at_once(dots.dot, operands, options, dtype).astype(options.out_dtype)

    if rounds_weights(operands, options) and is_static(a.shape):
        return _in_groups_of_matrices(operands, options, dtype)
    return _on_platform(operands, options, dtype)


def _on_platform(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    # Batch axes of size 1 can keep XLA's CPU backend from its fast routines.
    arrays, batch = jax.tree.leaves(operands), range(operands.x.ndim - 1)
    ones = [at for at in batch if all(each.shape[at] == 1 for each in arrays)]
    result = lax.platform_dependent(
        jax.tree.map(lambda each: each.squeeze(ones), operands),
        cpu=lambda own: cpu.product(own, options, dtype).astype(options.out_dtype),
        default=lambda own: gpu.product(own, options, dtype).astype(options.out_dtype),
    )
    return jnp.expand_dims(result, ones)


def _in_groups_of_matrices(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    """Rounds one large matrix of a batch at a time, or several small ones."""
    shape = options.matrix_shape(operands.a)
    axis = next((at for at, size in enumerate(shape[:-2]) if size > 1), None)
    if axis is None or prod(shape) <= _ROUNDED_ELEMENTS:
        return _on_platform(operands, options, dtype)
    count = shape[axis]
    most = max(1, _ROUNDED_ELEMENTS * count // prod(shape))
    size = max(size for size in range(1, most + 1) if count % size == 0)

    def group(start: jax.Array) -> jax.Array:
        def cut(array: jax.Array) -> jax.Array:
            is_shared = array.shape[axis] == 1
            return array if is_shared else lax.dynamic_slice_in_dim(array, start, size, axis)

        return _in_groups_of_matrices(jax.tree.map(cut, operands), options, dtype)

    products = lax.map(group, jnp.arange(0, count, size, dtype=jnp.int32))
    return lax.collapse(jnp.moveaxis(products, 0, axis), axis, axis + 2)


def _of_real_matrix(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    """A complex vector is two real ones, which spares a complex copy of the matrix."""
    x, real = operands.x, arithmetic_dtype(jnp.finfo(dtype).dtype)
    if not jnp.iscomplexobj(x):
        return product(operands, options.unrounded(real), real)
    parts = operands.map_matrices(lambda each: each[None])._replace(x=jnp.stack([x.real, x.imag]))
    return lax.complex(*product(parts, options.unrounded(real), real))
