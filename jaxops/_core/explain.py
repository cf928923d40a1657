"""Reports which implementation each call gets."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import backend, core
from jax.interpreters import partial_eval

from jaxops._core.choice import Implementation
from jaxops._core.primitive import Op


@dataclasses.dataclass(frozen=True)
class Call:
    """One jaxops call in a program."""

    op: str
    operands: str
    implementation: Implementation
    reason: str

    def __str__(self) -> str:
        return f"{self.op}({self.operands}): {self.implementation} ({self.reason})"


class Explanation(tuple[Call, ...]):
    """The calls of a program, in order. It prints as one line a call."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no jaxops calls"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which implementation each jaxops call in `fn(*args, **kwargs)` gets, and why.

    Nothing is run. Arguments that are arrays or `jax.ShapeDtypeStruct`s are traced, and all
    others stay as they are. A call in a loop counts once.

    Returns:
      A tuple of calls, each with `.op`, `.operands`, `.implementation` and `.reason`.

    Example:
      >>> jaxops.explain(jaxops.rms_norm, jnp.ones((8, 512)), implementation="xla")
      rms_norm(x=float32[8,512]): xla (requested)
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {
        position: leaf
        for position, leaf in enumerate(leaves)
        if hasattr(leaf, "shape") and not isinstance(leaf, type) and not _is_host_scalar(leaf)
    }

    def call(traced: dict[int, Any]) -> Any:
        args, kwargs = tree.unflatten(traced.get(at, leaf) for at, leaf in enumerate(leaves))
        return fn(*args, **kwargs)

    traced = jax.jit(call).trace(arrays)
    module = traced.lower().compiler_ir("stablehlo")
    devices = int(module.operation.attributes["mhlo.num_partitions"])
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
    return Explanation(_calls(live, _platform(list(arrays.values())), devices))


def _is_host_scalar(leaf: Any) -> bool:
    return jax.numpy.isscalar(leaf) and not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _platform(arrays: list[Any]) -> str:
    """The platform that `jit` picks: that of a committed argument, else the default device's."""
    committed = [array for array in arrays if isinstance(array, jax.Array) and array.committed]
    device = next(iter(committed[0].devices())) if committed else backend.get_default_device()
    return next(name for name, client in backend.backends().items() if client is device.client)


def _calls(jaxpr: core.Jaxpr, platform: str, devices: int) -> Iterator[Call]:
    for equation in jaxpr.eqns:
        op = equation.primitive
        if isinstance(op, Op):
            avals = [variable.aval for variable in equation.invars]
            named = equation.params["tree"].unflatten(avals)._asdict()
            operands = ", ".join(
                f"{name}={aval.str_short()}" for name, aval in named.items() if aval is not None
            )
            yield Call(op.name, operands, *op.choose(avals, platform, devices, **equation.params))
        for inner in core.jaxprs_in_params(equation.params):
            yield from _calls(inner, platform, devices)
