"""Offers a function made of Mosaic GPU launches as the "pallas" implementation."""

import dataclasses
import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxops._core.chip import Chip, Instructions, assume_chip, describe, requested_chip, target_chip
from jaxops._core.choice import Kernel, dtype_refusal
from jaxops._core.dtypes import HOPPER_FP8S, KERNEL_FLOATS, DType

# Making a user context is not thread-safe, so that of the plans is made when jaxops is imported.
from jaxops._core.mosaic import plans  # noqa: F401
from jaxops._core.shapes import is_static
from jaxops._core.sharding.explicit import NO_MESH

# With two multiprocessors, small inputs take the loops that large ones take on a GPU.
_SMALL_HOPPER = dataclasses.replace(describe((9, 0)), multiprocessors=2)

# JAX's GPU interpreter keeps its simulated memory in global state.
_interpreter_lock = threading.Lock()
# In jaxlib 0.12.2, XLA's YNNPACK fusions crash on some of the kernels' reshapes.
_INTERPRETER_OPTIONS: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": ""}


def pallas_kernel(module_name: str, dtypes: tuple[DType, ...] = ()) -> Kernel:
    """Wraps a module with `run`, `refusal` and `drawback`, each taking `(operands, options)`.

    It serves floats, Hopper's fp8 and the further `dtypes`.
    The module is imported at the first use, because importing Pallas is slow.
    """
    module = functools.partial(importlib.import_module, module_name)

    def refusal(operands: Any, options: Any, platform: str) -> str | None:
        if platform not in ("cuda", "cpu"):
            return "it needs an NVIDIA GPU"
        if not all(is_static(operand.shape) for operand in jax.tree.leaves(operands)):
            return "a size is symbolic"
        if reason := dtype_refusal(operands, options, KERNEL_FLOATS + HOPPER_FP8S + dtypes):
            return reason
        if platform == "cuda" and (reason := _missing_instructions(operands, options, dtypes)):
            return reason
        with assume_chip(_chip_for(platform)):
            return module().refusal(operands, options)

    def drawback(operands: Any, options: Any, platform: str) -> str | None:
        return module().drawback(operands, options)

    def run(operands: Any, options: Any, platform: str) -> Sequence[jax.Array]:
        def trace(operands: Any) -> Sequence[jax.Array]:
            # Kernels count in int32 and take their constants as float32.
            with jax.enable_x64(False), assume_chip(_chip_for(platform)):
                return module().run(operands, options)

        return trace(operands) if platform == "cuda" else _interpret(trace, operands)

    return Kernel(run, refusal, drawback, interpreted_on_cpu=True)


def _chip_for(platform: str) -> Chip:
    if platform == "cuda":
        return target_chip()
    return dataclasses.replace(requested_chip() or _SMALL_HOPPER, interpreted=True)


def _missing_instructions(operands: Any, options: Any, dtypes: tuple[DType, ...]) -> str | None:
    chip = target_chip()
    if Instructions.MMA not in chip.instructions:
        return f"it needs sm_80 or later, and the target is {chip.name}"
    has_fp8 = dtype_refusal(operands, options, KERNEL_FLOATS + dtypes) is not None
    if has_fp8 and Instructions.FP8 not in chip.instructions:
        return f"its fp8 conversions need sm_89 or later, and the target is {chip.name}"
    return None


def _interpret[Operands](
    trace: Callable[[Operands], Sequence[jax.Array]], operands: Operands
) -> Sequence[jax.Array]:
    """The interpreter has ordered effects, which a lowering rule can only hide in a callback."""
    types = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), operands)
    # The callback sees one device's arrays, so the program's mesh must not come along.
    with jax.sharding.use_abstract_mesh(NO_MESH):
        jaxpr, result_types = jax.make_jaxpr(trace, return_shape=True)(types)

    @functools.cache
    def compiled() -> jax.stages.Compiled:
        traced = jax.jit(jaxpr_as_fun(jaxpr)).trace(*jax.tree.leaves(types))
        return traced.lower(lowering_platforms=("cpu",)).compile(_INTERPRETER_OPTIONS)

    def call(operands: Operands) -> Sequence[np.ndarray]:
        with _interpreter_lock, jax.set_mesh(None):
            return jax.tree.map(np.asarray, compiled()(*jax.tree.leaves(operands)))

    return jax.pure_callback(call, list(result_types), operands)
