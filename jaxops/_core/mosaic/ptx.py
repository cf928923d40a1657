"""The few Hopper instructions that Pallas does not offer."""

from typing import Any

from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.chip import target_chip
from jaxops._core.mosaic.versions import input_ref_type


def run_ptx(code: str, *arguments: Any) -> None:
    """Runs PTX in every thread. `$0`, `$1`, ... are the scalars, or the addresses of the refs."""
    is_scalar = [hasattr(each, "astype") and each.ndim == 0 for each in arguments]
    types = [plgpu.Layout.WG_SPLAT(()) if scalar else input_ref_type() for scalar in is_scalar]

    @plgpu.inline_mgpu(arg_types=types)
    def emit(_: Any, *values: Any) -> None:
        registers = (
            value.registers.item() if scalar else mgpu_utils.memref_ptr(value)
            for value, scalar in zip(values, is_scalar, strict=True)
        )
        mgpu_utils.inline_ptx(f"{{{code}}}", *registers, has_side_effects=True, convergent=True)

    emit(*arguments)


def sync_block() -> None:
    """Orders the block's accesses to shared memory. The interpreter runs a block as one thread."""
    if not target_chip().interpreted:
        run_ptx("bar.sync 0;")


def start_loads() -> None:
    """Starts the loads so far. To save registers, the assembler would start each near its use."""
    sync_block()


def prefetch_to_l2(ref: Any) -> None:
    """Starts to fetch a contiguous ref, at no cost in registers. It must be 16-byte aligned."""
    # `plgpu.async_prefetch` takes at most 256 elements along an axis.
    code = f"""
        .reg .pred first;
        .reg .u32 thread;
        mov.u32 thread, %tid.x;
        setp.eq.u32 first, thread, 0;
        @first cp.async.bulk.prefetch.L2.global [$0], {ref.size * ref.dtype.itemsize};
    """
    if not target_chip().interpreted:
        run_ptx(code, ref)
