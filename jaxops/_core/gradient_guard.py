"""Refuses a derivative that would pass through quantisation, unless something cuts it off.

When quantisation is differentiated, a later `stop_gradient` is not yet known. So its tangent comes
from a primitive that raises only if it is transposed or compiled.
"""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._core.sharding import explicit


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "Quantisation, and the values and scales of a Quantized, have no gradient. "
        "Put jax.lax.stop_gradient on what is quantised, or keep it out of the differentiated "
        "arguments."
    )


_forbidden_p = Primitive("forbidden_tangent")
_forbidden_p.def_abstract_eval(lambda aval: aval)
_forbidden_p.def_impl(_refuse)
mlir.register_lowering(_forbidden_p, _refuse)
batching.defvectorized(_forbidden_p)
ad.deflinear2(_forbidden_p, _refuse)


def forbidden_tangent(result: jax.Array, tangents: Any) -> jax.Array:
    """A tangent for `result` that follows from `tangents`, and must not be used."""
    total = sum(jnp.sum(each.real.astype(jnp.float32)) for each in jax.tree.leaves(tangents))
    spread = total + jnp.zeros_like(result, jnp.float32)
    return _forbidden_p.bind(
        explicit.reshard(spread.astype(result.dtype), jax.typeof(result).sharding)
    )


@jax.custom_jvp
def derived_from(value: jax.Array, source: Any) -> jax.Array:
    """`value`, through which any derivative with respect to `source` is refused."""
    return value


@functools.partial(derived_from.defjvp, symbolic_zeros=True)
def _jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    value = derived_from(*primals)
    if not _moving(tangents[1]):
        return value, tangents[0]
    return value, forbidden_tangent(value, _moving(tangents))


def _moving(tangents: Any) -> list[jax.Array]:
    return [
        each
        for each in jax.tree.leaves(tangents)
        if not isinstance(each, SymbolicZero) and each.dtype != jax.dtypes.float0
    ]
