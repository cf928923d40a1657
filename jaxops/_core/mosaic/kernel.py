"""Offers a function made of Mosaic GPU launches as the "pallas" implementation."""

import dataclasses
import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._core.chip import assume_chip, describe, target_chip
from jaxops._core.choice import Kernel, dtype_refusal
from jaxops._core.dtypes import HOPPER_FP8S, KERNEL_FLOATS
from jaxops._core.shapes import is_static

# JAX's GPU interpreter keeps its simulated memory in global state.
_interpreter_lock = threading.Lock()


def pallas_kernel(module_name: str) -> Kernel:
    """Wraps a module with `run`, `refusal` and `drawback`, each taking `(operands, options)`.

    The module is imported at the first use, because importing Pallas is slow.
    """
    module = functools.partial(importlib.import_module, module_name)

    def refusal(operands: Any, options: Any, platform: str) -> str | None:
        if platform not in ("cuda", "cpu"):
            return "it needs an NVIDIA GPU"
        if platform == "cuda" and (capability := target_chip().compute_capability) < (9, 0):
            return (
                f"it needs compute capability 9.0, and this GPU has {capability[0]}.{capability[1]}"
            )
        if not all(is_static(operand.shape) for operand in jax.tree.leaves(operands)):
            return "a size is symbolic"
        allowed = KERNEL_FLOATS + HOPPER_FP8S
        return dtype_refusal(operands, options, allowed) or module().refusal(operands, options)

    def drawback(operands: Any, options: Any, platform: str) -> str | None:
        return module().drawback(operands, options)

    def run(operands: Any, options: Any, platform: str) -> Sequence[jax.Array]:
        def trace(operands: Any) -> Any:
            # Kernels count in int32 and take their constants as float32.
            with jax.enable_x64(False):
                return module().run(operands, options)

        return trace(operands) if platform == "cuda" else _interpret(trace, operands)

    return Kernel(run, refusal, drawback, interpreted_on_cpu=True)


def _interpret(trace: Callable[[Any], Any], operands: Any) -> Any:
    """The interpreter has ordered effects, which a lowering rule can only hide in a callback."""
    types = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), operands)
    with assume_chip(dataclasses.replace(describe((9, 0)), multiprocessors=2, interpreted=True)):
        traced = jax.jit(trace).trace(types)

    @functools.cache
    def compiled() -> Any:
        return traced.lower(lowering_platforms=("cpu",)).compile()

    def call(operands: Any) -> Any:
        with _interpreter_lock:
            return jax.tree.map(np.asarray, compiled()(operands))

    return jax.pure_callback(call, traced.out_info, operands)
