"""Whether jaxlib accepts a library's version of XLA's FFI.

This must be known before a handler is registered. JAX queues registrations until its backend
starts, and a handler that is refused then keeps the backend from starting.
"""

import os
import pathlib
import re
import subprocess
import sys

import jax
import jaxlib

type Version = tuple[int, int]

# A jaxlib accepts every version from some minimum up to its own. Its headers do not state the
# minimum, but it is 0.1 for jaxlib 0.11.2 (version 0.4) and for 0.12.2 (version 0.6).
KNOWN_MINIMUM: Version = (0, 1)
KNOWN_UP_TO: Version = (0, 6)

_TRIAL = """
import ctypes, sys, jax
jax.devices()
jax.ffi.register_ffi_target("trial", jax.ffi.pycapsule(ctypes.CDLL(sys.argv[1]).jaxops_gemv))
"""


def of_jaxlib() -> Version:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
    return major, minor


def conflict(path: str, built: Version) -> str | None:
    """What to tell the user if jaxlib would refuse the library at `path`."""
    offered = of_jaxlib()
    if built > offered:
        fix = "Upgrade jaxlib"
    elif built < offered and _is_too_old(path, built, offered):
        fix = "That is too old for it. Upgrade jaxops"
    else:
        return None
    return (
        f"jaxops was built for version {built[0]}.{built[1]} of XLA's FFI, and jaxlib "
        f"{jaxlib.__version__} has {offered[0]}.{offered[1]}. {fix}, or rebuild jaxops against "
        "this jaxlib with `pip install --no-build-isolation .`"
    )


def _is_too_old(path: str, built: Version, offered: Version) -> bool:
    if offered <= KNOWN_UP_TO:
        return built < KNOWN_MINIMUM
    # Only a newer jaxlib itself knows its minimum. It is asked in another process, because asking
    # starts a backend, after which the user could no longer configure JAX.
    trial = subprocess.run(
        [sys.executable, "-c", _TRIAL, path],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
    )
    return b"API version" in trial.stderr
