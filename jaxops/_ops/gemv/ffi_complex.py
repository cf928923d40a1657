"""A complex64 product as a real one of twice the vectors, for the CPU's handler.

The handler reads a complex matrix as a real one of twice the columns, so it is not copied.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.shapes import Shape
from jaxops._ops.gemv import batches, math
from jaxops._ops.gemv.signature import Operands, Options


def serves(operands: Operands, options: Options) -> bool:
    extras = jax.tree.leaves((operands.y, operands.alpha, operands.beta))
    return operands.a.dtype == operands.x.dtype == options.out_dtype == jnp.complex64 and all(
        each.dtype in (jnp.float32, jnp.complex64) for each in extras
    )


def multiply(
    real_product: Callable[[Operands, Shape], jax.Array], flat: Operands, options: Options
) -> jax.Array:
    """`real_product` takes the operands and the shape of its float32 result."""
    *batch, vectors, outputs = batches.flat_result_shape(flat, options)
    x = flat.x.conj() if options.conjugate else flat.x
    if options.transpose:
        parts, width = [x.real, x.imag], 2 * outputs
    else:
        parts, width = [_interleave(x.real, -x.imag), _interleave(x.imag, x.real)], outputs
    factors = Operands(flat.a, jnp.concatenate(parts, -2), index=flat.index)
    first, second = jnp.split(real_product(factors, (*batch, 2 * vectors, width)), 2, -2)
    if options.transpose:
        first, second = first[..., ::2] - second[..., 1::2], first[..., 1::2] + second[..., ::2]
    product = lax.complex(first, -second if options.conjugate else second)
    return math.combine(product, flat.y, flat.alpha, flat.beta)


def _interleave(even: jax.Array, odd: jax.Array) -> jax.Array:
    return lax.collapse(jnp.stack([even, odd], -1), -2)
