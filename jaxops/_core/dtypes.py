"""Groups of dtypes, and the checks and casts that the ops share."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

type DType = np.dtype[Any]

KERNEL_FLOATS = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
FLOATS = (*KERNEL_FLOATS, jnp.dtype(jnp.float64))
HOPPER_FP8S = (jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2))
FP8S = (*HOPPER_FP8S, jnp.dtype(jnp.float8_e4m3fnuz), jnp.dtype(jnp.float8_e5m2fnuz))
E8M0 = jnp.dtype(jnp.float8_e8m0fnu)
COMPLEXES = (jnp.dtype(jnp.complex64), jnp.dtype(jnp.complex128))


def arithmetic_dtype(*dtypes: DTypeLike) -> DType:
    """The dtype to compute in: at least float32, and indifferent to strict promotion."""
    kinds = {jnp.dtype(dtype).name for dtype in dtypes}
    double = bool(kinds & {"float64", "complex128"})
    if kinds & {"complex64", "complex128"}:
        return jnp.dtype(jnp.complex128 if double else jnp.complex64)
    return jnp.dtype(jnp.float64 if double else jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def widen(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Casts up from the values as stored.

    After a cast down in the same fusion XLA drops both casts, and with them the rounding.
    """
    if array.dtype == jnp.bfloat16:
        bits = lax.bitcast_convert_type(array, jnp.int16).astype(jnp.int32)
        # A shift would keep XLA from fusing this into a normalisation on a GPU.
        array = lax.bitcast_convert_type(bits * 2**16, jnp.float32)
    elif array.dtype == jnp.float16:
        # A narrower exponent would flush float16's subnormals.
        array = lax.reduce_precision(array.astype(jnp.float32), exponent_bits=8, mantissa_bits=10)
        array = jnp.where(jnp.abs(array) >= 2.0**16, array * jnp.inf, array)
    elif array.dtype in FP8S:
        array = lax.optimization_barrier(array)
    return array.astype(dtype)


@widen.defjvp
def _widen_jvp(dtype: DTypeLike, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return widen(primals[0], dtype), tangents[0].astype(dtype)


def narrow(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds to `dtype`. Fp8 saturates, where a plain cast would give NaN or infinity."""
    if jnp.dtype(dtype) in FP8S and value.dtype != dtype:
        largest = float(jnp.finfo(dtype).max)
        value = jnp.minimum(jnp.maximum(value, -largest), largest)
    return value.astype(dtype)


def promote(*arrays: Any) -> DType:
    """The promotion of the arrays that are not fp8, else bfloat16, also under strict promotion."""
    wide = [array for array in arrays if array.dtype not in FP8S]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*wide or [jnp.bfloat16])


def as_float_array(name: str, value: Any, allowed: tuple[DType, ...] = FLOATS + FP8S) -> jax.Array:
    """Converts an argument to an array. Integers and booleans become floats, as in `jnp.mean`."""
    if value is None:
        raise TypeError(f"{name} is None; pass an array.")
    array = jnp.asarray(value)
    if jnp.isdtype(array.dtype, ("bool", "integral")):
        return array.astype(jnp.float64 if array.dtype.itemsize == 8 else jnp.float32)
    check_dtype(f"the dtype of {name}", array.dtype, allowed)
    return array


def as_numpy(name: str, value: Any) -> np.ndarray:
    """`np.asarray`, which would drop a mask without a word."""
    if np.ma.is_masked(value):
        raise TypeError(
            f"{name} is a masked array; choose what stands under its mask with .filled."
        )
    return np.asarray(value)


def check_dtype(name: str, dtype: DTypeLike, allowed: tuple[DType, ...]) -> DType:
    """Returns the dtype that JAX stores for `dtype`, or raises unless it is an allowed one."""
    if jnp.dtype(dtype) not in allowed:
        choices = ", ".join(map(str, allowed))
        raise TypeError(f"{name} is {jnp.dtype(dtype)}; use one of {choices}.")
    return jax.dtypes.canonicalize_dtype(dtype)
