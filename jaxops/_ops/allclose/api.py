"""`allclose`: argument checks, and the call of the primitive."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops._core.choice import Implementation, check_implementation
from jaxops._core.dtypes import as_numpy
from jaxops._core.quantized import Quantized, as_plain
from jaxops._core.shapes import with_rank
from jaxops._ops.allclose.primitive import allclose_p
from jaxops._ops.allclose.signature import DEFAULT_ATOL, DEFAULT_RTOL, Operands, Options


def allclose(
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    rtol: ArrayLike = DEFAULT_RTOL,
    atol: ArrayLike = DEFAULT_ATOL,
    equal_nan: bool = False,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Says whether `|a - b| <= atol + rtol * |b|` everywhere, as NumPy would in float64.

    `jnp.allclose` rounds in the dtype of its inputs, and so passes pairs that it should fail.
    This verdict is float64's unless a distance is within one part in a million of its threshold
    without equalling it. The kernels stop early at a mismatch.

    Args:
      a: An array of any dtype, or a `Quantized`.
      b: Like `a`, and broadcasts against it.
      rtol: The tolerance relative to `b`. It may be traced.
      atol: The absolute tolerance. It may be traced.
      equal_nan: Whether two NaNs are close.
      implementation: Forces one implementation. See `jaxops.explain`.

    Example:
      >>> a, b = jnp.bfloat16(1.1015625), jnp.bfloat16(1)
      >>> print(jaxops.allclose(a, b, rtol=0, atol=0.1014), jnp.allclose(a, b, 0, 0.1014))
      False True
    """
    if type(equal_nan) is not bool:
        equal_nan = _flag(equal_nan)
    # A default tolerance is left out, which saves a transfer outside `jit` and a load inside it.
    tolerances = (
        None if rtol is DEFAULT_RTOL else _tolerance(rtol),
        None if atol is DEFAULT_ATOL else _tolerance(atol),
    )
    if not (isinstance(a, jax.Array) and isinstance(b, jax.Array)):
        a, b = _host_array(a), _host_array(b)
    for each in (a, b, *tolerances):
        if type(each) is np.ndarray and each.itemsize >= 8:
            with jax.enable_x64(True):
                return _allclose(a, b, *tolerances, equal_nan, implementation)
    return _allclose(a, b, *tolerances, equal_nan, implementation)


def _flag(value: Any) -> bool:
    try:
        return bool(value)
    except (TypeError, ValueError):
        raise TypeError(f"equal_nan={value!r} must be True or False, and not traced.") from None


def _tolerance(value: Any) -> Any:
    """Float32 is precise enough for a tolerance, as long as it is a normal number there."""
    if isinstance(value, float | int) and (value == 0 or 2.0**-126 <= value < 2.0**127):
        return np.float32(value)
    return _host_array(value)


def _host_array(value: Any) -> Any:
    """Keeps Python and NumPy values in 64 bits, except for scalars that float32 holds exactly."""
    if isinstance(value, jax.Array | Quantized):
        return value
    if isinstance(value, list | tuple) and any(
        isinstance(v, jax.Array) for v in jax.tree.leaves(value)
    ):
        return jnp.asarray(value)
    array = as_numpy("an argument of allclose", value)
    if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
        raise TypeError(f"allclose compares arrays of numbers, and got {value!r:.80}.")
    if array.ndim == 0 and array.dtype in (np.float64, np.int64):
        with np.errstate(over="ignore"):
            narrow = array.astype(np.float32)
        is_short = array.dtype == np.float64 or abs(int(array)) <= 2**24
        if is_short and (narrow == array or np.isnan(array)):
            return narrow
    return array


@functools.partial(jax.jit, static_argnums=(4, 5))
def _allclose(
    a: Any, b: Any, rtol: Any, atol: Any, equal_nan: bool, implementation: Implementation | None
) -> jax.Array:
    check_implementation(implementation)
    a, b = (as_plain(lax.stop_gradient(each)) for each in (a, b))
    operands = jax.tree.map(jnp.asarray, Operands(a, b, rtol, atol))
    named = {name: array for name, array in operands._asdict().items() if array is not None}
    for name in named.keys() & {"rtol", "atol"}:
        if jnp.iscomplexobj(named[name]):
            raise TypeError(f"{name} is {named[name].dtype}; a tolerance must be real.")
    try:
        rank = len(jnp.broadcast_shapes(*(array.shape for array in named.values())))
    except ValueError:
        listed = ", ".join(f"{name} {array.shape}" for name, array in named.items())
        raise ValueError(
            f"The shapes do not broadcast: {listed}. Make the trailing sizes equal or 1."
        ) from None
    aligned = jax.tree.map(lambda array: with_rank(array, rank), operands)
    return allclose_p(aligned, Options(rank, equal_nan), implementation)[0]
