"""The equations of jaxops' own calls."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jaxops._core.chip import is_gpu_expected
from jaxops._fuse.neighbours import is_in_default_context, is_plain


def operands_of(call: JaxprEqn) -> Any:
    """The op's operands, with a variable for each array."""
    return jax.tree.unflatten(call.params["tree"], call.invars)


def is_fusible(call: JaxprEqn) -> bool:
    """Only Pallas kernels take in neighbours, so a program for a CPU stays as it is."""
    requested = call.params["requested"]
    may_use_pallas = requested == "pallas" or (requested is None and is_gpu_expected())
    has_arrays = all(isinstance(each, Var) and is_plain(each) for each in call.invars)
    return may_use_pallas and has_arrays and is_in_default_context(call)
