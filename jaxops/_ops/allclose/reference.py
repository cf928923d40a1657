"""allclose in `jax.numpy`."""

import jax
import jax.numpy as jnp

from jaxops._core.dtypes import arithmetic_dtype, widen
from jaxops._ops.allclose import math
from jaxops._ops.allclose.signature import Operands, Options


def allclose(operands: Operands, options: Options) -> list[jax.Array]:
    arrays = jax.tree.leaves(operands)
    integers = [jnp.isdtype(array.dtype, ("bool", "integral")) for array in operands[:2]]
    # Float32 holds neither a 32-bit integer nor the modulus of a large complex number.
    needs_double = any(array.dtype.itemsize >= 4 and array.dtype != jnp.float32 for array in arrays)
    with jax.enable_x64(needs_double or jax.config.jax_enable_x64):
        real = jnp.float64 if needs_double else jnp.float32
        dtype = arithmetic_dtype(real, operands.a.dtype, operands.b.dtype)
        wide = Operands(
            *(widen(array, dtype) for array in operands[:2]),
            *jax.tree.map(lambda tolerance: widen(tolerance, real), operands[2:]),
        )
        if all(integers) and 8 in (operands.a.dtype.itemsize, operands.b.dtype.itemsize):
            close = _long_integers_are_close(operands, wide)
        else:
            close = math.is_close(wide, options.equal_nan)
        return [jnp.all(close, axis=tuple(range(-options.core_rank, 0)))]


def _long_integers_are_close(integers: Operands, wide: Operands) -> jax.Array:
    """Subtracts by halves, each of which float64 holds exactly."""

    def halves(array: jax.Array) -> tuple[jax.Array, jax.Array]:
        array = array if array.dtype == jnp.uint64 else array.astype(jnp.int64)
        return (array >> 32).astype(jnp.float64), (array & 0xFFFFFFFF).astype(jnp.float64)

    (a_high, a_low), (b_high, b_low) = halves(integers.a), halves(integers.b)
    distance = jnp.abs((a_high - b_high) * 2.0**32 + (a_low - b_low))
    rtol, atol = math.tolerances(wide)
    return (distance <= atol + rtol * jnp.abs(wide.b)) | (distance == 0)
