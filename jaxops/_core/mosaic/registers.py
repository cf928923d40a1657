"""Operations that Pallas cannot spell, written on a thread's own registers.

The interpreter has no registers, so each has a `jax.numpy` stand-in for it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.ptx import SCALAR, as_scalar
from jaxops._core.mosaic.threads import LANES
from jaxops._core.shapes import Shape

_ANY_NOT_FINITE = """{
    .reg .pred own, any;
    testp.finite.f32 own, $1;
    bar.red.or.pred any, 0, !own;
    selp.u32 $0, 1, 0, any;
}"""


def from_registers(
    registers: Sequence[ir.Value],
    shape: Shape,
    layout: mgpu.TiledLayout,
    is_signed: bool | None = None,
) -> mgpu.FragmentedArray:
    """Inside `inline_mgpu`, the array that a thread's vector registers are part of."""
    zero = mgpu.c(0, ir.VectorType(registers[0].type).element_type)
    blank = mgpu.FragmentedArray.splat(zero, shape, layout, is_signed=is_signed)
    return jax.tree.unflatten(jax.tree.structure(blank), registers)


def scalars_of(register: ir.Value) -> list[ir.Value]:
    return [vector.extract(register, [], [at]) for at in range(*ir.VectorType(register.type).shape)]


def vector_of(scalars: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(scalars),), scalars[0].type), scalars)


def map_registers(
    fn: Callable[..., ir.Value],
    layout: Layout,
    values: Sequence[jax.Array],
    result_layout: Layout,
    result_shape: Shape,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """Makes each register of the result from the matching ones of the values."""

    @plgpu.inline_mgpu(
        arg_types=(layout.mosaic,) * len(values),
        return_type=plgpu.ShapeDtypeStruct(result_shape, jnp.dtype(dtype), result_layout.mosaic),
    )
    def emit(_: mgpu.LaunchContext, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = list(map(fn, *(array.registers.flat for array in arrays)))
        return from_registers(registers, result_shape, result_layout.mosaic.to_mgpu())

    return emit(*values)


def relabel(value: jax.Array, layout: Layout, twin: Layout) -> jax.Array:
    """Moves a value to a layout that differs only in how it counts the threads that repeat."""
    if target_chip().interpreted:
        return value
    return map_registers(lambda register: register, layout, [value], twin, value.shape)


def sum_vectors(value: jax.Array, layout: Layout, summed: Layout) -> jax.Array:
    """Adds up each vector of the last axis. `summed` is `layout` with a vector width of 1."""
    width = layout.spans[-1] // summed.spans[-1]
    shape = (*value.shape[:-1], value.shape[-1] // width)
    if target_chip().interpreted:
        return value.reshape(*shape, width).sum(-1)

    def chain(register: ir.Value) -> ir.Value:
        # In a chain, each product that is added fuses into a multiply-add.
        add = functools.partial(arith.addf, fastmath=arith.FastMathFlags.contract)
        return vector_of([functools.reduce(add, scalars_of(register))])

    return map_registers(chain, layout, [value], summed, shape)


def sum_over_lanes(value: jax.Array, layout: Layout) -> jax.Array:
    """`value.sum(-1)` for a last axis of one element a lane, and a multiple of 32 sums a thread.

    Mosaic shuffles each sum five times. Here each shuffle halves the sums that a lane still works
    on, which adds the same pairs in half of the instructions.
    """
    if target_chip().interpreted:
        return value.sum(-1)
    result, shape = layout.without(value.ndim - 1).mosaic, value.shape[:-1]

    @plgpu.inline_mgpu(
        arg_types=(layout.mosaic,), return_type=plgpu.ShapeDtypeStruct(shape, value.dtype, result)
    )
    def emit(_: mgpu.LaunchContext, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = [scalar for register in array.registers.flat for scalar in scalars_of(register)]
        totals = [each for terms in itertools.batched(own, LANES) for each in _butterfly(terms)]
        return from_registers([vector_of([each]) for each in totals], shape, result.to_mgpu())

    return emit(value)


def _butterfly(terms: Sequence[ir.Value]) -> list[ir.Value]:
    """The warp's totals of 32 terms. Lane `i` ends up with total `i`, and then shares it."""
    thread, distance = mgpu_utils.thread_idx(), 1
    while len(terms) > 1:
        bit = arith.andi(thread, mgpu.c(distance, thread.type))
        is_odd = arith.cmpi(arith.CmpIPredicate.ne, bit, mgpu.c(0, thread.type))
        terms = [
            arith.addf(
                arith.select(is_odd, odd, even),
                mgpu_utils.shfl_bfly(arith.select(is_odd, even, odd), distance),
            )
            for even, odd in itertools.batched(terms, 2)
        ]
        distance *= 2
    (total,) = terms
    return [
        mgpu_utils.inline_ptx(
            f"shfl.sync.idx.b32 $0, $1, {lane}, 31, -1;",
            total,
            result_types=total.type,
            has_side_effects=True,
            convergent=True,
        )
        for lane in range(LANES)
    ]


def interleave_pairs(
    pairs: Sequence[jax.Array], layout: Layout, result_layout: Layout, dtype: DType
) -> jax.Array:
    """Reads each 32-bit word as two 16-bit values, and puts the arrays' words side by side.

    Each word of `layout` gives one register of `result_layout`.
    """
    rows, words = pairs[0].shape
    shape = (rows, 2 * len(pairs) * words)
    if target_chip().interpreted:
        return lax.bitcast_convert_type(jnp.stack(pairs, -1), dtype).reshape(shape)

    @plgpu.inline_mgpu(
        arg_types=(layout.mosaic,) * len(pairs),
        return_type=plgpu.ShapeDtypeStruct(shape, dtype, result_layout.mosaic),
    )
    def emit(_: mgpu.LaunchContext, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        values = ir.VectorType.get((2 * len(pairs),), mgpu_utils.dtype_to_ir_type(dtype))
        own = (
            [word for each in array.registers.flat for word in scalars_of(each)] for array in arrays
        )
        registers = [vector.bitcast(values, vector_of(words)) for words in zip(*own, strict=True)]
        return from_registers(registers, shape, result_layout.mosaic.to_mgpu())

    return emit(*pairs)


def any_not_finite(value: jax.Array, layout: Layout) -> jax.Array:
    """The same answer in all of a block's threads, at the cost of one barrier.

    Each thread tests the sum of its elements, so values near float32's largest can also give True.
    """
    if target_chip().interpreted:
        return ~jnp.isfinite(value).all()

    @plgpu.inline_mgpu(arg_types=(layout.mosaic,), return_type=SCALAR)
    def vote(_: mgpu.LaunchContext, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = [scalar for register in array.registers.flat for scalar in scalars_of(register)]
        verdict = mgpu_utils.inline_ptx(
            _ANY_NOT_FINITE,
            functools.reduce(arith.addf, own),
            result_types=ir.IntegerType.get_signless(32),
            has_side_effects=True,
            convergent=True,
        )
        return as_scalar(verdict)

    return vote(value) != 0
