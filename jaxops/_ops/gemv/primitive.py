"""The gemv primitive, whose derivatives are mostly gemv again."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxops._core.choice import Implementation
from jaxops._core.dtypes import arithmetic_dtype
from jaxops._core.equation import Definition
from jaxops._core.formats import CODES_BESIDE_FP8
from jaxops._core.gradient_guard import forbidden_tangent
from jaxops._core.mosaic.kernel import pallas_kernel
from jaxops._core.primitive import Op
from jaxops._core.shapes import broadcast_axes, sum_to
from jaxops._core.sharding import explicit
from jaxops._ops.gemv import ffi, math, matrix_gradient, reference, sharding
from jaxops._ops.gemv.signature import Operands, Options

gemv_p = Op(
    Definition(
        "gemv",
        reference.gemv,
        sharding.axes,
        sharding.on_shard,
        {
            "pallas": pallas_kernel("jaxops._ops.gemv.pallas.entry", CODES_BESIDE_FP8),
            "ffi": ffi.kernel,
        },
        reference_has_loops=True,
    )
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
        terms.append(product(without_y._replace(a=tangents.a)))
    if tangents.x is not None:
        terms.append(product(without_y._replace(x=tangents.x)))
    if tangents.y is not None:
        beta = None if operands.beta is None else operands.beta.astype(wide)
        terms.append(math.scale(beta, tangents.y.astype(wide)))
    if tangents.alpha is not None:
        unscaled = product(without_y._replace(alpha=None), out_dtype=wide)
        terms.append(tangents.alpha.astype(wide) * unscaled)
    if tangents.beta is not None:
        terms.append(tangents.beta.astype(wide) * operands.y.astype(wide))
    if tangents.scale is not None or tangents.tensor_scale is not None:
        terms.append(forbidden_tangent(result, tangents.matrices).astype(wide))
    tangent = functools.reduce(jnp.add, terms).astype(result.dtype)
    return [result], [jnp.broadcast_to(tangent, result.shape)]


@gemv_p.define_transpose
def _transpose(
    cotangents: Any, operands: Operands, options: Options, implementation: Implementation | None
) -> Operands:
    (cotangent,) = cotangents
    a, x, y, alpha, beta, *_ = operands
    is_linear = ad.is_undefined_primal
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
        da = _matrix_gradient(cotangent if alpha is None else scaled(alpha), operands, options)
    if is_linear(x):
        # Where a sum or a real part is still to come, the product stays wide.
        finished = x.aval.shape[:-1] == cotangent.shape[:-1] and (
            jnp.iscomplexobj(cotangent) == jnp.issubdtype(x.aval.dtype, jnp.complexfloating)
        )
        flipped = dataclasses.replace(
            options, transpose=not options.transpose, out_dtype=x.aval.dtype
        )
        flipped = flipped if finished else flipped.unrounded(wide)
        (product,) = gemv_p(
            operands._replace(x=cotangent, y=None, beta=None), flipped, implementation
        )
        dx = sum_to(product, x.aval)
    return Operands(da, dx, dy, dalpha, dbeta)


def _matrix_gradient(cotangent: jax.Array, operands: Operands, options: Options) -> jax.Array:
    a_type, x, axis = operands.a.aval, operands.x, options.stack_axis
    if operands.alpha is not None:
        x = jnp.where(operands.alpha == 0, jnp.zeros((), x.dtype), x)
    vectors = (x, cotangent) if options.transpose else (cotangent, x)
    factors = matrix_gradient.Operands(
        *(each.conj() if options.conjugate else each for each in vectors)
    )
    shared = broadcast_axes(a_type.shape[:-2], cotangent.shape[:-1])
    summed = tuple(at - x.ndim for at in shared if a_type.shape[at] == 1)
    if axis:
        size, others = a_type.shape[axis], [at for at in range(-x.ndim, 0) if at != axis + 1]
        stack = jnp.expand_dims(jnp.arange(size, dtype=jnp.int32), others)
        spec = jax.P(
            *[()] * (a_type.ndim + axis), explicit.spec_of(a_type)[axis], *[()] * (-axis - 2)
        )
        factors = factors._replace(
            position=math.position_in_stack(operands.index, size),
            stack=explicit.reshard(stack, a_type.sharding.update(spec=spec)),
        )
    own = matrix_gradient.Options(a_type.dtype, summed, axis and axis + 1)
    return matrix_gradient.matrix_gradient_p(factors, own, None)[0]
