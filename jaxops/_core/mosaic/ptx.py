"""Inline PTX, for the few instructions that Pallas does not offer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from jaxops._core.chip import Instructions, target_chip
from jaxops._core.mosaic.threads import LINE_BYTES, THREADS
from jaxops._core.mosaic.versions import input_ref_type

# The type, for `inline_mgpu`, of an int32 that all threads hold.
SCALAR = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), plgpu.Layout.WG_SPLAT(()))

# Declares the predicate `first`, which holds in one thread of the block.
ELECT_FIRST = """
    .reg .pred first;
    .reg .u32 thread;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
"""

# Threads past the end repeat the last line.
_PREFETCH_LINES = """{{
    .reg .u32 offset;
    .reg .u64 address;
    mov.u32 offset, %tid.x;
    mad.lo.u32 offset, offset, {line_bytes}, {first_byte};
    min.u32 offset, offset, {last_byte};
    mad.wide.u32 address, offset, 1, $0;
    prefetch.global.L2 [address];
}}"""


def as_scalar(value: ir.Value) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray.splat(value, (), is_signed=True)


def run_ptx(code: str, *arguments: jax.Ref | jax.Array) -> None:
    """Runs PTX in every thread. `$0`, `$1`, ... are the scalars, or the addresses of the refs."""
    _inline(code, arguments, has_result=False)


def evaluate_ptx(code: str, *arguments: jax.Ref | jax.Array) -> jax.Array:
    """Like `run_ptx`, but `$0` is an int32 result, which must be the same in every thread."""
    return _inline(code, arguments, has_result=True)


def _inline(code: str, arguments: tuple[jax.Ref | jax.Array, ...], has_result: bool) -> jax.Array:
    is_scalar = [hasattr(each, "astype") and each.ndim == 0 for each in arguments]
    types = [SCALAR.layout if scalar else input_ref_type() for scalar in is_scalar]

    @plgpu.inline_mgpu(arg_types=types, return_type=SCALAR if has_result else None)
    def emit(
        _: mgpu.LaunchContext, *values: mgpu.FragmentedArray | ir.Value
    ) -> mgpu.FragmentedArray | None:
        operands = (
            value.registers.item()
            if isinstance(value, mgpu.FragmentedArray)
            else mgpu_utils.memref_ptr(value)
            for value in values
        )
        results = mgpu_utils.inline_ptx(
            f"{{{code}}}",
            *operands,
            result_types=[ir.IntegerType.get_signless(32)] if has_result else [],
            has_side_effects=True,
            convergent=True,
        )
        return as_scalar(results[0]) if has_result else None

    return emit(*arguments)


def sync_block() -> None:
    """Orders the block's accesses to shared memory. The interpreter runs a block as one thread."""
    if not target_chip().interpreted:
        run_ptx("bar.sync 0;")


def start_loads() -> None:
    """Starts the loads so far. To save registers, the assembler would start each near its use."""
    sync_block()


def opaque_zero() -> jax.Array | int:
    """A zero that the compiler cannot see through: the block's place on an axis that is unused."""
    return 0 if target_chip().interpreted else evaluate_ptx("mov.u32 $0, %ctaid.z;")


def rolled_loop[T](count: int, body: Callable[[jax.Array, T], T], first: T) -> T:
    """A `fori_loop` that is never unrolled, which would take registers for all its trips."""

    def trip(number: jax.Array, carry: T) -> T:
        if not target_chip().interpreted:
            run_ptx('.pragma "nounroll";')
        return body(number, carry)

    return lax.fori_loop(0, count + opaque_zero(), trip, first)


def prefetch_to_l2(ref: jax.Ref, *, aligned: bool) -> None:
    """Starts to fetch a contiguous ref, at no cost in registers.

    `aligned` promises that it starts and ends at multiples of 16 bytes.
    """
    chip, size = target_chip(), ref.size * ref.dtype.itemsize
    if chip.interpreted:
        return
    if aligned and Instructions.TMA in chip.instructions:
        # `plgpu.async_prefetch` takes at most 256 elements along an axis.
        code = f"{ELECT_FIRST} @first cp.async.bulk.prefetch.L2.global [$0], {size};"
    else:
        code = "".join(
            _PREFETCH_LINES.format(line_bytes=LINE_BYTES, first_byte=first, last_byte=size - 1)
            for first in range(0, size, THREADS * LINE_BYTES)
        )
    run_ptx(code, ref)
