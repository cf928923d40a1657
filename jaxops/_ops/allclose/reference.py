"""allclose in `jax.numpy`."""

import functools
from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import subnormals
from jaxops._core.dtypes import DType, arithmetic_dtype, widen
from jaxops._core.shapes import ceil_div, full_shape, is_static
from jaxops._ops.allclose import math
from jaxops._ops.allclose.batches import verdict_shape
from jaxops._ops.allclose.signature import Operands, Options

_STEP_ELEMENTS = 2**20


def allclose(operands: Operands, options: Options) -> list[jax.Array]:
    arrays = jax.tree.leaves(operands)
    # Float32 holds neither a 32-bit integer nor the modulus of a large complex number.
    needs_double = any(array.dtype.itemsize >= 4 and array.dtype != jnp.float32 for array in arrays)
    with jax.enable_x64(needs_double or jax.config.jax_enable_x64):
        real = jnp.dtype(jnp.float64 if needs_double else jnp.float32)
        plainly, with_subnormals = (
            functools.partial(_verdicts, options=options, real=real, magnifies=each)
            for each in (False, True)
        )

        def on_cpu(operands: Operands) -> jax.Array:
            if operands.atol is None:
                return plainly(operands)
            # There XLA takes subnormals for zero, which only a tiny atol can tell.
            hides_them = jnp.all(widen(operands.atol, real) >= 1 / subnormals.MAGNIFICATION)
            return lax.cond(hides_them, plainly, with_subnormals, operands)

        in_steps = functools.partial(_in_steps, on_cpu, options)
        return [lax.platform_dependent(operands, cpu=in_steps, default=plainly)]


def _in_steps(
    verdicts: Callable[[Operands], jax.Array], options: Options, operands: Operands
) -> jax.Array:
    """On a CPU, XLA stores a flag for each pair, and operands that broadcast make many pairs."""
    shape = full_shape(operands)
    if not (options.core_rank and is_static(shape)):
        return verdicts(operands)
    axis = max(range(-options.core_rank, 0), key=shape.__getitem__)
    most = max(_STEP_ELEMENTS, *(each.size for each in jax.tree.leaves(operands)))
    if prod(shape) <= most or shape[axis] == 1:
        return verdicts(operands)
    size = max(1, shape[axis] * _STEP_ELEMENTS // prod(shape))

    def step(number: jax.Array, so_far: jax.Array) -> jax.Array:
        def part(array: jax.Array) -> jax.Array:
            # The last slice steps back, and compares some pairs again.
            return lax.dynamic_slice_in_dim(
                array, number * size, min(size, array.shape[axis]), axis
            )

        return so_far & _in_steps(verdicts, options, jax.tree.map(part, operands))

    start = jnp.ones(verdict_shape(operands, options), bool)
    return lax.fori_loop(0, ceil_div(shape[axis], size), step, start)


def _verdicts(operands: Operands, options: Options, real: DType, magnifies: bool) -> jax.Array:
    a, b = operands[:2]
    dtype = arithmetic_dtype(real, a.dtype, b.dtype)
    tolerances = jax.tree.map(lambda tolerance: widen(tolerance, real), operands[2:])
    wide = Operands(widen(a, dtype), widen(b, dtype), *tolerances)
    if _is_integer(a) and _is_integer(b) and 8 in (a.dtype.itemsize, b.dtype.itemsize):
        close = _long_integers_are_close(operands, wide)
    elif magnifies:
        is_small = (jnp.abs(wide.a) <= 1) & (jnp.abs(wide.b) <= 1)

        def magnify(stored: jax.Array, plain: jax.Array) -> jax.Array:
            own = plain if _is_integer(stored) else widen(stored, arithmetic_dtype(stored.dtype))
            return jnp.where(is_small, subnormals.magnify(own).astype(plain.dtype), plain)

        magnified = jax.tree.map(magnify, operands._replace(rtol=None), wide._replace(rtol=None))
        close = math.is_close(magnified._replace(rtol=wide.rtol), options.equal_nan)
    else:
        close = math.is_close(wide, options.equal_nan)
    return jnp.all(close, axis=tuple(range(-options.core_rank, 0)))


def _is_integer(array: jax.Array) -> bool:
    return jnp.isdtype(array.dtype, ("bool", "integral"))


def _long_integers_are_close(integers: Operands, wide: Operands) -> jax.Array:
    """Subtracts by halves, each of which float64 holds exactly."""

    def halves(array: jax.Array) -> tuple[jax.Array, jax.Array]:
        array = array if array.dtype == jnp.uint64 else array.astype(jnp.int64)
        return (array >> 32).astype(jnp.float64), (array & 0xFFFFFFFF).astype(jnp.float64)

    (a_high, a_low), (b_high, b_low) = halves(integers.a), halves(integers.b)
    distance = jnp.abs((a_high - b_high) * 2.0**32 + (a_low - b_low))
    rtol, atol = math.tolerances(wide)
    return (distance <= atol + rtol * jnp.abs(wide.b)) | (distance == 0)
