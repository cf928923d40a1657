"""The gemv primitive, whose derivatives are mostly gemv again."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxops._core.choice import Implementation
from jaxops._core.dtypes import arithmetic_dtype
from jaxops._core.mosaic.kernel import pallas_kernel
from jaxops._core.primitive import Op
from jaxops._core.shapes import broadcast_axes, sum_to
from jaxops._ops.gemv import ffi, math, reference
from jaxops._ops.gemv.signature import Operands, Options

gemv_p = Op(
    "gemv",
    reference.gemv,
    {"pallas": pallas_kernel("jaxops._ops.gemv.pallas.entry"), "ffi": ffi.kernel},
)


@gemv_p.define_jvp
def _jvp(
    operands: Operands, tangents: Operands, options: Options, implementation: Implementation | None
) -> Any:
    (result,) = gemv_p(operands, options, implementation)
    wide = arithmetic_dtype(result.dtype, *(each.dtype for each in jax.tree.leaves(operands)))
    without_y = operands._replace(y=None, beta=None)

    def product(operands: Operands, **changes: Any) -> jax.Array:
        changed = dataclasses.replace(options, **changes)
        return gemv_p(operands, changed, implementation)[0].astype(wide)

    terms = []
    if tangents.a is not None:
        da = reference.pick(tangents.a, operands.index)
        terms.append(product(without_y._replace(a=da, index=None), indexed=False))
    if tangents.x is not None:
        terms.append(product(without_y._replace(x=tangents.x)))
    if tangents.y is not None:
        beta = 1 if operands.beta is None else operands.beta.astype(wide)
        terms.append(tangents.y.astype(wide) * beta)
    if tangents.alpha is not None:
        unscaled = product(without_y._replace(alpha=None), out_dtype=wide)
        terms.append(tangents.alpha.astype(wide) * unscaled)
    if tangents.beta is not None:
        terms.append(tangents.beta.astype(wide) * operands.y.astype(wide))
    tangent = functools.reduce(jnp.add, terms).astype(result.dtype)
    return [result], [jnp.broadcast_to(tangent, result.shape)]


@gemv_p.define_transpose
def _transpose(
    cotangents: Any, operands: Operands, options: Options, implementation: Implementation | None
) -> Operands:
    (cotangent,) = cotangents
    a, x, y, alpha, beta, _, _ = operands
    is_linear = ad.is_undefined_primal
    if is_linear(a) and options.indexed:
        return gemv_p.reference_transpose(cotangents, operands, options, implementation)
    wide = arithmetic_dtype(cotangent.dtype)

    def scaled(factor: Any) -> jax.Array:
        return math.scale(None if factor is None else factor.astype(wide), cotangent.astype(wide))

    da = dx = dy = dalpha = dbeta = None
    if is_linear(alpha):
        unscaled = operands._replace(y=None, alpha=None, beta=None)
        (product,) = gemv_p(unscaled, dataclasses.replace(options, out_dtype=wide), implementation)
        dalpha = sum_to(scaled(None) * product, alpha.aval)
    if is_linear(beta):
        dbeta = sum_to(scaled(None) * y.astype(wide), beta.aval)
    if is_linear(y):
        dy = sum_to(scaled(beta), y.aval)
    if is_linear(a):
        da = _outer_product(
            cotangent if alpha is None else scaled(alpha), x, alpha, a.aval, options
        )
    if is_linear(x):
        # Where a sum or a real part is still to come, the product stays wide.
        finished = x.aval.shape[:-1] == cotangent.shape[:-1] and (
            jnp.iscomplexobj(cotangent) == jnp.issubdtype(x.aval.dtype, jnp.complexfloating)
        )
        flipped = dataclasses.replace(
            options, transpose=not options.transpose, out_dtype=x.aval.dtype if finished else wide
        )
        (product,) = gemv_p(
            operands._replace(x=cotangent, y=None, beta=None), flipped, implementation
        )
        dx = sum_to(product, x.aval)
    return Operands(da, dx, dy, dalpha, dbeta)


def _outer_product(
    cotangent: jax.Array, x: jax.Array, alpha: Any, a_type: Any, options: Options
) -> jax.Array:
    """The cotangent of `a`, summed over the vectors that share it in one matrix product."""
    if alpha is not None:
        x = jnp.where(alpha == 0, jnp.zeros((), x.dtype), x)
    x = jnp.broadcast_to(x, (*cotangent.shape[:-1], x.shape[-1]))
    wide = arithmetic_dtype(cotangent.dtype, x.dtype)
    if x.dtype != cotangent.dtype:
        x, cotangent = x.astype(wide), cotangent.astype(wide)
    shared = broadcast_axes(a_type.shape[:-2], cotangent.shape[:-1])
    batch = tuple(axis for axis in range(x.ndim - 1) if axis not in shared)
    gradient = lax.dot_general(
        *((x, cotangent) if options.transpose else (cotangent, x)),
        ((shared, shared), (batch, batch)),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=wide,
    )
    gradient = jnp.expand_dims(gradient, shared)
    return sum_to(gradient.conj() if options.conjugate else gradient, a_type)
