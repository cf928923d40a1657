"""Reports which implementation each call gets."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from jaxops._core.arguments import Arguments
from jaxops._core.chip import requested_chip
from jaxops._core.choice import Implementation, by_name
from jaxops._core.equation import Choices, Expansion, record_choices
from jaxops._core.primitive import Op


@dataclasses.dataclass(frozen=True)
class Call:
    """One jaxops call in a program."""

    op: str
    operands: str
    implementation: Implementation
    reason: str
    fused: tuple[str, ...] = ()
    """Under `jaxops.fuse`, the operations that this one call computes."""

    def __str__(self) -> str:
        taken_in = f", computing {', '.join(self.fused)}" if self.fused else ""
        return f"{self.op}({self.operands}): {self.implementation} ({self.reason}){taken_in}"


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
      A tuple of calls, each with `.op`, `.operands`, `.implementation`, `.reason` and `.fused`.

    Example:
      >>> jaxops.explain(jaxops.rms_norm, jnp.ones((8, 512)), implementation="xla")
      rms_norm(x=float32[8,512]): xla (requested)
    """
    others, arrays = Arguments.split((args, kwargs))

    def call(traced: list[Any]) -> Any:
        args, kwargs = others.join(traced)
        return fn(*args, **kwargs)

    traced = jax.jit(call).trace(arrays)
    with record_choices() as choices:
        traced.lower(lowering_platforms=("cuda",) if requested_chip() else None)
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
    return Explanation(_calls(Expansion(live), choices))


def _calls(code: Expansion, choices: Choices) -> Iterator[Call]:
    for equation in code.jaxpr.eqns:
        op = equation.primitive
        if isinstance(op, Op) and op.definition.kernels:
            avals = [variable.aval for variable in equation.invars]
            # A branch for another platform is not lowered.
            if lowered := choices.get(op.equation(avals, equation.params)):
                operands, (implementation, reason) = lowered
                reason += f"; not fused: {code.refusal}" if code.refusal else ""
                yield Call(op.name, _describe(operands), implementation, reason, code.fused)
        for inner in core.jaxprs_in_params(equation.params):
            expansion = choices.get(inner, Expansion(inner))
            yield from _calls(
                expansion._replace(refusal=expansion.refusal or code.refusal), choices
            )


def _describe(operands: Any) -> str:
    return ", ".join(
        f"{name}={each.dtype}[{','.join(map(str, each.shape))}]"
        for name, each in by_name(operands).items()
    )
