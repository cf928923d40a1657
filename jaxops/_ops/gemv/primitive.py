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
from jaxops._ops.gemv import math, reference
from jaxops._ops.gemv.signature import Operands, Options

gemv_p = Op("gemv", reference.gemv, {"pallas": pallas_kernel("jaxops._ops.gemv.pallas.batches")})


@gemv_p.define_jvp
def _jvp(
    operands: Operands, tangents: Operands, options: Options, implementation: Implementation | None
) -> Any:
    (result,) = gemv_p(operands, options, implementation)
    a, x, y, alpha, beta = operands
    wide = arithmetic_dtype(result.dtype, *(each.dtype for each in jax.tree.leaves(operands)))

    def product(a: jax.Array, x: jax.Array, alpha: Any, dtype: Any = result.dtype) -> jax.Array:
        changed = dataclasses.replace(options, out_dtype=dtype)
        return gemv_p(Operands(a, x, None, alpha, None), changed, implementation)[0].astype(wide)

    terms = []
    if tangents.a is not None:
        terms.append(product(tangents.a, x, alpha))
    if tangents.x is not None:
        terms.append(product(a, tangents.x, alpha))
    if tangents.y is not None:
        terms.append(tangents.y.astype(wide) * (1 if beta is None else beta.astype(wide)))
    if tangents.alpha is not None:
        terms.append(tangents.alpha.astype(wide) * product(a, x, None, wide))
    if tangents.beta is not None:
        terms.append(tangents.beta.astype(wide) * y.astype(wide))
    tangent = functools.reduce(jnp.add, terms).astype(result.dtype)
    return [result], [jnp.broadcast_to(tangent, result.shape)]


@gemv_p.define_transpose
def _transpose(
    cotangents: Any, operands: Operands, options: Options, implementation: Implementation | None
) -> Operands:
    (cotangent,) = cotangents
    a, x, y, alpha, beta = operands
    if ad.is_undefined_primal(alpha) or ad.is_undefined_primal(beta):
        return gemv_p.reference_transpose(cotangents, operands, options, implementation)
    wide = arithmetic_dtype(cotangent.dtype)

    def scaled(factor: Any) -> jax.Array:
        return math.scale(None if factor is None else factor.astype(wide), cotangent.astype(wide))

    da = dx = dy = None
    if ad.is_undefined_primal(y):
        dy = sum_to(scaled(beta), y.aval)
    if ad.is_undefined_primal(a):
        da = _outer_product(
            cotangent if alpha is None else scaled(alpha), x, alpha, a.aval, options
        )
    if ad.is_undefined_primal(x):
        # Where a sum or a real part is still to come, the product stays wide.
        finished = x.aval.shape[:-1] == cotangent.shape[:-1] and (
            jnp.iscomplexobj(cotangent) == jnp.issubdtype(x.aval.dtype, jnp.complexfloating)
        )
        flipped = Options(
            not options.transpose, options.conjugate, x.aval.dtype if finished else wide
        )
        (product,) = gemv_p(Operands(a, cotangent, None, alpha, None), flipped, implementation)
        dx = sum_to(product, x.aval)
    return Operands(da, dx, dy, None, None)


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
        out_sharding=a_type.sharding.update(
            spec=jax.P(
                *(part for axis, part in enumerate(a_type.sharding.spec) if axis not in shared)
            )
        )
        if a_type.sharding.mesh.explicit_axes
        else None,
    )
    gradient = jnp.expand_dims(gradient, shared)
    return sum_to(gradient.conj() if options.conjugate else gradient, a_type)
