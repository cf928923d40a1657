"""Reports which implementation each call gets."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from jaxops._core.chip import requested_chip
from jaxops._core.choice import Implementation
from jaxops._core.equation import Choices, record_choices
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
    others stay as they are. A call in a loop counts once. On explicit mesh axes the operands are
    one device's. On automatic ones they are whole, as XLA splits them only when it compiles.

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
    with record_choices() as choices:
        traced.lower(lowering_platforms=("cuda",) if requested_chip() else None)
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
    return Explanation(_calls(live, choices))


def _is_host_scalar(leaf: Any) -> bool:
    return jax.numpy.isscalar(leaf) and not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _calls(jaxpr: core.Jaxpr, choices: Choices) -> Iterator[Call]:
    for equation in jaxpr.eqns:
        op = equation.primitive
        if isinstance(op, Op) and op.definition.kernels:
            avals = [variable.aval for variable in equation.invars]
            # A branch for another platform is not lowered.
            if lowered := choices.get(op.equation(avals, equation.params)):
                operands, choice = lowered
                yield Call(op.name, _describe(operands), *choice)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _calls(inner, choices)


def _describe(operands: Any) -> str:
    return ", ".join(
        f"{name}={each.dtype}[{','.join(map(str, each.shape))}]"
        for name, each in operands._asdict().items()
        if each is not None
    )
