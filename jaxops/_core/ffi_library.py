"""Loads the native libraries, and calls their handlers.

A library that cannot be used does not stop the import. The call that needs it gives the reason.
"""

import ctypes
import functools
import importlib.resources
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import ffi_version

# From the narrowest to the widest. The portable library says which ones the processor has.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")
# By XLA's names for the platforms.
_HANDLERS = {
    "cpu": ("gemv", "rms_norm", "rms_norm_backward", "encode", "allclose"),
    "CUDA": ("gemv", "rms_norm", "encode"),
}
_REINSTALL = "Reinstall jaxops with `pip install .`, or run `make install` in a checkout"

# Why a platform's handlers are not registered.
_failures: dict[str, str] = {}


class LibraryError(RuntimeError):
    """A native library is missing, does not load, or does not suit jaxlib."""


def library_path(name: str) -> Any:
    return importlib.resources.files("jaxops") / "_lib" / f"libjaxops_{name}.so"


def supported_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: _symbol("portable", "widest_instruction_set")() + 1]


def instruction_set() -> str:
    supported = supported_instruction_sets()
    chosen = os.environ.get("JAXOPS_CPU_INSTRUCTIONS", supported[-1])
    if chosen not in supported:
        raise ValueError(f"JAXOPS_CPU_INSTRUCTIONS={chosen!r}; this processor has {supported}.")
    return chosen


def has_cuda() -> bool:
    return bool(library_path("cuda").is_file()) and "CUDA" not in _failures


def why_no_cuda() -> str:
    """The reason, if `has_cuda` is false."""
    return _failures.get("CUDA", "jaxops was built without nvcc, so it has no CUDA kernels")


def constant(name: str, library: str = "portable") -> int:
    """One of the numbers in ffi/common/exports.cc, which every library has."""
    return int(ctypes.cast(_symbol(library, name), ctypes.POINTER(ctypes.c_int64))[0])


def register_handlers() -> None:
    """Runs at import, so that an exported program finds its handlers. It starts no backend."""
    for platform in ("cpu", "CUDA") if has_cuda() else ("cpu",):
        try:
            _register(instruction_set() if platform == "cpu" else "cuda", platform)
        except LibraryError as error:
            _failures[platform] = str(error)


def call_handler(
    name: str, operands: Sequence[Any], result_types: Sequence[Any], **attributes: Any
) -> list[Any]:
    """An absent operand or result is `None` here, and an empty array to the handler."""
    if failure := _failures.get("cpu"):
        raise LibraryError(f'{failure}. Until then, implementation="xla" works.')
    absent = np.zeros(0, np.float32)
    types = [jax.ShapeDtypeStruct(*((0,), jnp.float32) if t is None else t) for t in result_types]
    operands = [absent if operand is None else operand for operand in operands]
    results = jax.ffi.ffi_call(f"jaxops_{name}", types)(*operands, **attributes)
    return [None if t is None else result for t, result in zip(result_types, results, strict=True)]


def _register(library: str, platform: str) -> None:
    functions = {f"jaxops_{name}": _symbol(library, name) for name in _HANDLERS[platform]}
    version = constant("ffi_major", library), constant("ffi_minor", library)
    if conflict := ffi_version.conflict(str(library_path(library)), version):
        raise LibraryError(conflict)
    for target, function in functions.items():
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(function), platform=platform)


def _symbol(library: str, name: str) -> Any:
    try:
        return getattr(_load(library), f"jaxops_{name}")
    except AttributeError:
        raise LibraryError(
            f"{library_path(library)} was built from another version of jaxops. {_REINSTALL}"
        ) from None


@functools.cache
def _load(library: str) -> ctypes.CDLL:
    path = library_path(library)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        fault = f"does not load ({error})" if path.is_file() else "is missing"
        raise LibraryError(f"{path} {fault}. {_REINSTALL}") from None
