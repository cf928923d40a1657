"""`gemv`: argument checks, and the call of the primitive."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.choice import Implementation, check_implementation
from jaxops._core.dtypes import (
    COMPLEXES,
    FLOATS,
    DType,
    arithmetic_dtype,
    as_float_array,
    check_dtype,
    promote,
)
from jaxops._core.shapes import with_rank
from jaxops._ops.gemv.primitive import gemv_p
from jaxops._ops.gemv.signature import Operands, Options

_DTYPES = FLOATS + COMPLEXES


def gemv(
    a: ArrayLike,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    trans: Literal["N", "T", "C"] = "N",
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Computes `alpha * op(a) @ x + beta * y`, reading `a` once for up to 16 vectors.

    Sums are float32 or wider. The error is at most half an ULP of the result plus
    `2**-18 * (|alpha| * sum(|a * x|) + |beta * y|)`. As in BLAS, `beta == 0` ignores `y`, and
    `alpha == 0` ignores `a` and `x`, NaNs included. Leading axes of all five broadcast.

    Args:
      a: Matrices, `(..., m, n)`.
      x: Vectors, `(..., n)`, or `(..., m)` when `a` is transposed.
      y: Vectors to add, such as a bias.
      alpha: A scalar, or one for each batch entry.
      beta: Like `alpha`.
      trans: `op(a)` is `a` for "N", its transpose for "T" and its conjugate transpose for "C".
      out_dtype: The default is the promotion of `a`, `x` and `y`.
      implementation: Forces one implementation. See `jaxops.explain`.

    Example:
      >>> a = jnp.array([[1.0, 2.0], [3.0, 4.0]])
      >>> jaxops.gemv(a, jnp.ones(2), jnp.array([10.0, 20.0]), alpha=2.0)
      Array([16., 34.], dtype=float32)
    """
    # A factor of 1 is left out, which saves a transfer outside `jit` and a load inside it.
    return _gemv(
        a,
        x,
        y,
        None if type(alpha) in (float, int) and alpha == 1 else alpha,
        None if y is None or (type(beta) in (float, int) and beta == 1) else beta,
        (trans, out_dtype, implementation),
    )


@functools.partial(jax.jit, static_argnums=5)
def _gemv(a: Any, x: Any, y: Any, alpha: Any, beta: Any, settings: Any) -> jax.Array:
    trans, out_dtype, implementation = settings
    check_implementation(implementation)
    if trans not in ("N", "T", "C"):
        raise ValueError(f"trans={trans!r} is unknown; use 'N', 'T' or 'C'.")
    a, x, y, alpha, beta = (
        None if value is None else as_float_array(name, value, _DTYPES)
        for name, value in zip(Operands._fields, (a, x, y, alpha, beta), strict=True)
    )
    batch_rank = _check_shapes(Operands(a, x, y, alpha, beta), trans)
    arrays = [array for array in (a, x, y) if array is not None]
    out_dtype = _result_dtype(out_dtype, arrays, [f for f in (alpha, beta) if f is not None])
    wide = arithmetic_dtype(out_dtype, *(array.dtype for array in arrays))

    def as_factor(factor: jax.Array) -> jax.Array:
        return with_rank(factor.astype(wide)[..., None], batch_rank + 1)

    operands = Operands(
        with_rank(a, batch_rank + 2),
        *jax.tree.map(lambda vector: with_rank(vector, batch_rank + 1), (x, y)),
        *jax.tree.map(as_factor, (alpha, beta)),
    )
    options = Options(trans != "N", trans == "C" and jnp.iscomplexobj(a), out_dtype)
    return gemv_p(operands, options, implementation)[0]


def _check_shapes(operands: Operands, trans: str) -> int:
    """Returns the number of batch axes."""
    a, x, y, _, _ = operands
    if a.ndim < 2:
        raise ValueError(f"a has shape {a.shape}; gemv needs a matrix, (..., m, n).")
    outputs, terms = a.shape[-2:] if trans == "N" else a.shape[:-3:-1]
    for name, vector, length in (("x", x, terms), ("y", y, outputs)):
        if vector is not None and vector.shape[-1:] != (length,):
            raise ValueError(
                f"{name} has shape {vector.shape}, but a has shape {a.shape} and trans={trans!r}, "
                f"so {name} must have shape (..., {length})."
            )
    core_ranks = {"a": 2, "x": 1, "y": 1, "alpha": 0, "beta": 0}
    batches = {
        name: array.shape[: array.ndim - core_ranks[name]]
        for name, array in operands._asdict().items()
        if array is not None
    }
    try:
        return len(jnp.broadcast_shapes(*batches.values()))
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in batches.items())
        raise ValueError(
            f"The leading axes do not broadcast: {listed}. Make their sizes equal or 1."
        ) from None


def _result_dtype(requested: Any, arrays: list[jax.Array], factors: list[jax.Array]) -> DType:
    is_complex = any(map(jnp.iscomplexobj, arrays + factors))
    if requested is not None:
        name = "out_dtype for complex operands" if is_complex else "out_dtype"
        return check_dtype(name, requested, COMPLEXES if is_complex else _DTYPES)
    dtype = promote(*arrays)
    return arithmetic_dtype(dtype, jnp.complex64) if is_complex else dtype
