"""`fuse`: the handling of its arguments."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxops._core.arguments import Arguments
from jaxops._fuse import state, transformations
from jaxops._fuse.rewrite import call_fused

transformations.register()


def fuse[**P, Result](fn: Callable[P, Result]) -> Callable[P, Result]:
    """Gives `fn`, with each jaxops call's elementwise neighbours inside that call's kernel.

    A norm takes in the work before and after it, in both passes. `gemv` takes in a norm before it
    and the work after it, and the products of one vector share a kernel. The rest runs as written,
    and so does everything on a CPU. `jaxops.explain` lists what each kernel took in.

    As under `jax.jit`, `fn` is traced once for each set of shapes, and must be pure, except that
    it may set the variables of Flax NNX arguments. Arguments that are not arrays stay as they are.

    Example:
      >>> @jaxops.fuse
      ... def gated_norm(x, weight, gate):
      ...     return jaxops.rms_norm(x, weight) * jax.nn.silu(gate)
      >>> x = jnp.ones((8, 512))
      >>> with jaxops.target("sm_90"):
      ...     jaxops.explain(gated_norm, x, x[0], x)[0].fused
      ('rms_norm', 'logistic', 'mul', 'mul')
    """
    if not callable(fn):
        raise TypeError(f"fuse takes a function, and got {type(fn).__name__}.")

    def call(others: Arguments, arrays: list[Any]) -> Any:
        return call_fused(lambda own: state.call_and_find_changes(fn, others.join(own)), arrays)

    call.__name__ = getattr(fn, "__name__", type(fn).__name__)
    compiled = jax.jit(call, static_argnums=0)

    @functools.wraps(fn, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> Result:
        return state.call_on_copy(lambda copy: compiled(*Arguments.split(copy)), args, kwargs)

    return fused
