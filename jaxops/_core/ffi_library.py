"""Loads the native libraries, and calls their handlers."""

import ctypes
import functools
import importlib.resources
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

# From the narrowest to the widest. The portable library says which ones the processor has.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")
_HANDLERS = {
    "cpu": ("gemv", "rms_norm", "rms_norm_backward", "encode", "allclose"),
    "cuda": ("gemv", "rms_norm", "encode"),
}


def library_path(name: str) -> Any:
    return importlib.resources.files("jaxops") / "_lib" / f"libjaxops_{name}.so"


def supported_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: _load("portable").jaxops_widest_instruction_set() + 1]


def instruction_set() -> str:
    supported = supported_instruction_sets()
    chosen = os.environ.get("JAXOPS_CPU_INSTRUCTIONS", supported[-1])
    if chosen not in supported:
        raise ValueError(f"JAXOPS_CPU_INSTRUCTIONS={chosen!r}; this processor has {supported}.")
    return chosen


def has_cuda() -> bool:
    return bool(library_path("cuda").is_file())


@functools.cache
def version_conflict() -> str | None:
    """Registering a handler from newer headers would keep JAX's backend from starting."""
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    offered = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    needed = divmod(_load("portable").jaxops_ffi_version(), 1000)
    if needed <= offered:
        return None
    return (
        f"jaxops was built for version {needed[0]}.{needed[1]} of XLA's FFI, and jaxlib "
        f"{jaxlib.__version__} has {offered[0]}.{offered[1]}. Upgrade jaxlib, or rebuild jaxops "
        'against this one. Until then, implementation="xla" works.'
    )


def register_handlers() -> None:
    """Runs at import, so that an exported program finds its handlers. It starts no backend."""
    if version_conflict():
        return
    libraries = {"cpu": instruction_set()} | ({"cuda": "cuda"} if has_cuda() else {})
    for platform, name in libraries.items():
        for handler in _HANDLERS[platform]:
            function = jax.ffi.pycapsule(getattr(_load(name), f"jaxops_{handler}"))
            xla_platform = {"cpu": "cpu", "cuda": "CUDA"}[platform]
            jax.ffi.register_ffi_target(f"jaxops_{handler}", function, platform=xla_platform)


def call_handler(
    name: str, operands: Sequence[Any], result_types: Sequence[Any], **attributes: Any
) -> list[Any]:
    """An absent operand or result is `None` here, and an empty array to the handler."""
    if conflict := version_conflict():
        raise RuntimeError(conflict)
    absent = np.zeros(0, np.float32)
    types = [jax.ShapeDtypeStruct(*((0,), jnp.float32) if t is None else t) for t in result_types]
    operands = [absent if operand is None else operand for operand in operands]
    results = jax.ffi.ffi_call(f"jaxops_{name}", types)(*operands, **attributes)
    return [None if t is None else result for t, result in zip(result_types, results, strict=True)]


@functools.cache
def _load(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path(name)))
