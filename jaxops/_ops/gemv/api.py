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
from jaxops._core.quantized import Quantized, as_plain
from jaxops._core.shapes import Shape
from jaxops._ops.gemv import quantized_operands
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.stacks import call_primitive

_DTYPES = FLOATS + COMPLEXES
# Plain matrices of these count as float32, but are read as they are.
_BYTES = (jnp.dtype(jnp.int8), jnp.dtype(jnp.uint8))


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
    """Computes `alpha * op(a) @ x + beta * y`, reading `a` once for several vectors.

    Sums are float32 or wider. The error is at most half an ULP of the result plus
    `2**-18 * (|alpha| * sum(|a * x|) + |beta * y|)`. From 512 vectors a matrix, where they and the
    result have 16 bits, quantised weights may first be rounded to the vectors' dtype.

    As in BLAS, `beta == 0` ignores `y`, and `alpha == 0` ignores `a` and `x`, NaNs included.
    Leading axes of all five broadcast.

    Args:
      a: Matrices, `(..., m, n)`, plain or `Quantized`.
      x: Vectors, `(..., n)`, or `(..., m)` when `a` is transposed.
      y: Vectors to add, such as a bias.
      alpha: A scalar, or one for each batch entry.
      beta: Like `alpha`.
      trans: `op(a)` is `a` for "N", its transpose for "T" and its conjugate transpose for "C".
      index: Integers, traced or not. The result is `gemv(a[index], ...)`, without the copy.
      out_dtype: The default is the promotion of those of `a`, `x` and `y` that are neither fp8 nor
        `Quantized`, or else bfloat16.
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
        is_kept |= name == "a" and getattr(value, "dtype", None) in _BYTES
        return value if is_kept else as_float_array(name, value, _DTYPES + FP8S)

    a, x, y, alpha, beta = map(convert, Operands._fields, (a, x, as_plain(y), alpha, beta))
    index = None if index is None else _as_index(index, a.shape)
    _check_shapes(Operands(a, x, y, alpha, beta, index=index), trans)
    arrays = [array for array in (a, x, y) if array is not None]
    out_dtype = _result_dtype(out_dtype, arrays, [f for f in (alpha, beta) if f is not None])
    wide = arithmetic_dtype(out_dtype, *(array.dtype for array in arrays))
    options = Options(trans != "N", trans == "C" and a.dtype in COMPLEXES, out_dtype)

    alpha, beta = jax.tree.map(lambda factor: factor.astype(wide)[..., None], (alpha, beta))
    if isinstance(x, Quantized) or x.dtype in FP8S:
        x, alpha = quantized_operands.widen_vectors(x, alpha, a.dtype, wide)
    operands = Operands(a, x, y, alpha, beta, index=index)
    if isinstance(a, Quantized):
        return quantized_operands.multiply(operands, options, implementation)
    if a.dtype in _BYTES:
        options = dataclasses.replace(options, code_type=a.dtype)
    return call_primitive(operands, options, implementation)


def _as_index(value: Any, a_shape: Shape) -> jax.Array:
    index = jnp.asarray(value)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"index is {index.dtype}; use an integer or an array of integers.")
    if len(a_shape) < 3 or a_shape[0] == 0:
        raise ValueError(f"a has shape {a_shape}; index needs a stack of matrices, (k, ..., m, n).")
    if index.dtype.itemsize >= 4 and index.dtype != jnp.int32:
        index = jnp.clip(index, -a_shape[0] if index.dtype == jnp.int64 else 0, a_shape[0])
    return index.astype(jnp.int32)


def _check_shapes(operands: Operands, trans: str) -> None:
    a, x, y, alpha, beta, _, index, *_ = operands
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
        jnp.broadcast_shapes(*batches.values())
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
    plain = [each for each in arrays if not isinstance(each, Quantized)]
    dtype = promote(
        *(jnp.zeros((), jnp.float32) if each.dtype in _BYTES else each for each in plain)
    )
    return arithmetic_dtype(dtype, jnp.complex64) if is_complex else dtype
