"""`gemv`: argument checks, and the call of the primitive."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.choice import Implementation, check_implementation
from jaxops._core.dtypes import (
    COMPLEXES,
    FLOATS,
    FP8S,
    DType,
    arithmetic_dtype,
    as_float_array,
    check_dtype,
    promote,
)
from jaxops._core.fp8 import unpack_scale
from jaxops._core.quantized import Quantized, as_plain, unpack
from jaxops._core.shapes import Shape, with_rank
from jaxops._ops.gemv import math
from jaxops._ops.gemv.primitive import gemv_p
from jaxops._ops.gemv.signature import Operands, Options

_DTYPES = FLOATS + COMPLEXES


def gemv(
    a: ArrayLike | Quantized,
    x: ArrayLike | Quantized,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    trans: Literal["N", "T", "C"] = "N",
    index: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Computes `alpha * op(a) @ x + beta * y`, reading `a` once for up to 16 vectors.

    Sums are float32 or wider. The error is at most half an ULP of the result plus
    `2**-18 * (|alpha| * sum(|a * x|) + |beta * y|)`. As in BLAS, `beta == 0` ignores `y`, and
    `alpha == 0` ignores `a` and `x`, NaNs included. Leading axes of all five broadcast.

    Args:
      a: Matrices, `(..., m, n)`, plain or `Quantized`.
      x: Vectors, `(..., n)`, or `(..., m)` when `a` is transposed.
      y: Vectors to add, such as a bias.
      alpha: A scalar, or one for each batch entry.
      beta: Like `alpha`.
      trans: `op(a)` is `a` for "N", its transpose for "T" and its conjugate transpose for "C".
      index: Integers, traced or not. The result is `gemv(a[index], ...)`, without the copy.
      out_dtype: The default is the promotion of those of `a`, `x` and `y` that are not fp8, or
        bfloat16.
      implementation: Forces one implementation. See `jaxops.explain`.

    Example:
      >>> a = jnp.array([[1.0, 2.0], [3.0, 4.0]])
      >>> jaxops.gemv(a, jnp.ones(2), jnp.array([10.0, 20.0]), alpha=2.0)
      Array([16., 34.], dtype=float32)
    """
    if type(index) is tuple:
        raise TypeError(
            f"index={index!r} is a tuple, and gemv picks along the first axis of a only. Pass a "
            "list to pick several matrices, or reshape a to join its leading axes."
        )
    # A factor of 1 is left out, which saves a transfer outside `jit` and a load inside it.
    return _gemv(
        a,
        x,
        y,
        None if type(alpha) in (float, int) and alpha == 1 else alpha,
        None if y is None or (type(beta) in (float, int) and beta == 1) else beta,
        index,
        (trans, out_dtype, implementation),
    )


@functools.partial(jax.jit, static_argnums=6)
def _gemv(a: Any, x: Any, y: Any, alpha: Any, beta: Any, index: Any, settings: Any) -> jax.Array:
    trans, out_dtype, implementation = settings
    check_implementation(implementation)
    if trans not in (*"NTC", *"ntc"):
        raise ValueError(f"trans={trans!r} is unknown; use 'N', 'T' or 'C'.")
    trans = trans.upper()

    def convert(name: str, value: Any) -> Any:
        is_kept = isinstance(value, Quantized) or (value is None and name not in ("a", "x"))
        return value if is_kept else as_float_array(name, value, _DTYPES + FP8S)

    a, x, y, alpha, beta = map(convert, Operands._fields, (a, x, as_plain(y), alpha, beta))
    index = None if index is None else _as_index(index, a.shape)
    batch_rank = _check_shapes(Operands(a, x, y, alpha, beta, index=index), trans)
    arrays = [array for array in (a, x, y) if array is not None]
    out_dtype = _result_dtype(out_dtype, arrays, [f for f in (alpha, beta) if f is not None])
    wide = arithmetic_dtype(out_dtype, *(array.dtype for array in arrays))
    conjugate = trans == "C" and a.dtype in COMPLEXES
    options = Options(trans != "N", conjugate, out_dtype)

    alpha, beta = jax.tree.map(lambda factor: factor.astype(wide)[..., None], (alpha, beta))
    if x.dtype in FP8S:
        x, alpha = _widen_vectors(x, alpha, a.dtype, wide)
    scale = None
    if isinstance(a, Quantized):
        options = dataclasses.replace(options, code_type=a.dtype, block=a.block)
        a, scale = unpack(a)
    x, y, alpha, beta = jax.tree.map(lambda v: with_rank(v, batch_rank + 1), (x, y, alpha, beta))
    if index is None:
        a, scale = jax.tree.map(lambda m: with_rank(m, batch_rank + 2), (a, scale))
        return gemv_p(Operands(a, x, y, alpha, beta, scale), options, implementation)[0]

    # The stack axis joins the batch axes, where the axes of the index end.
    options, axis = dataclasses.replace(options, stack_axis=-a.ndim), 1 - a.ndim
    index = jnp.expand_dims(index, range(axis, 0))
    x, y, alpha, beta = jax.tree.map(lambda v: jnp.expand_dims(v, axis), (x, y, alpha, beta))
    a, scale = jax.tree.map(lambda m: with_rank(m, batch_rank + 3), (a, scale))
    operands = Operands(a, x, y, alpha, beta, scale, with_rank(index, batch_rank + 2))
    return gemv_p(operands, options, implementation)[0].squeeze(axis)


def _as_index(value: Any, a_shape: Shape) -> jax.Array:
    index = jnp.asarray(value)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"index is {index.dtype}; use an integer or an array of integers.")
    if len(a_shape) < 3 or a_shape[0] == 0:
        raise ValueError(f"a has shape {a_shape}; index needs a stack of matrices, (k, ..., m, n).")
    if index.dtype.itemsize >= 4 and index.dtype != jnp.int32:
        index = jnp.clip(index, -a_shape[0] if index.dtype == jnp.int64 else 0, a_shape[0])
    return index.astype(jnp.int32)


def _widen_vectors(x: Any, alpha: Any, a_dtype: DType, wide: DType) -> tuple[jax.Array, Any]:
    """Gives fp8 vectors a dtype that the tensor cores take. A vector's scale joins alpha."""
    dtype = jnp.float16 if a_dtype == jnp.float16 else jnp.bfloat16
    if not isinstance(x, Quantized):
        return x.astype(dtype), alpha
    if x.block not in ("tensor", "row"):
        return x.dequantize(), alpha
    values, scale = x.values.astype(dtype), unpack_scale(unpack(x)[1])
    if dtype == jnp.bfloat16:
        # The codes alone could make the sums overflow, so they take the scale's power of two.
        # Within these limits, bfloat16 holds every code times that power.
        exponent = (jax.lax.bitcast_convert_type(scale, jnp.int32) >> 23) & 0xFF
        power = jax.lax.bitcast_convert_type(jnp.clip(exponent, 18, 238) << 23, jnp.float32)
        values, scale = values * power.astype(dtype), scale / power
    rank = scale.ndim if alpha is None else max(scale.ndim, alpha.ndim)
    alpha = None if alpha is None else with_rank(alpha, rank)
    return values, math.scale(alpha, with_rank(scale.astype(wide), rank))


def _check_shapes(operands: Operands, trans: str) -> int:
    """Returns the number of batch axes."""
    a, x, y, alpha, beta, _, index = operands
    if a.ndim < 2:
        raise ValueError(f"a has shape {a.shape}; gemv needs a matrix, (..., m, n).")
    outputs, terms = a.shape[-2:] if trans == "N" else a.shape[:-3:-1]
    for name, vector, length in (("x", x, terms), ("y", y, outputs)):
        if vector is not None and vector.shape[-1:] != (length,):
            raise ValueError(
                f"{name} has shape {vector.shape}, but a has shape {a.shape} and trans={trans!r}, "
                f"so {name} must have shape (..., {length})."
            )
    batches = {"a": a.shape[:-2]} if index is None else {"a[index]": index.shape + a.shape[1:-2]}
    batches |= {name: v.shape[:-1] for name, v in (("x", x), ("y", y)) if v is not None}
    batches |= {name: f.shape for name, f in (("alpha", alpha), ("beta", beta)) if f is not None}
    try:
        return len(jnp.broadcast_shapes(*batches.values()))
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in batches.items())
        raise ValueError(
            f"The leading axes do not broadcast: {listed}. Make their sizes equal or 1."
        ) from None


def _result_dtype(requested: Any, arrays: list[jax.Array], factors: list[jax.Array]) -> DType:
    is_complex = any(each.dtype in COMPLEXES for each in arrays + factors)
    if requested is not None:
        name = "out_dtype for complex operands" if is_complex else "out_dtype"
        return check_dtype(name, requested, COMPLEXES if is_complex else _DTYPES)
    dtype = promote(*arrays)
    return arithmetic_dtype(dtype, jnp.complex64) if is_complex else dtype
