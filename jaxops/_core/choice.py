"""Which implementation serves a call."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax

from jaxops._core.dtypes import DType

type Implementation = Literal["pallas", "ffi", "xla"]
IMPLEMENTATIONS: tuple[Implementation, ...] = get_args(Implementation.__value__)

# (operands, options, platform) -> a reason, or None. Operands are abstract: shapes and dtypes.
type Objection = Callable[[Any, Any, str], str | None]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One fast implementation of a primitive."""

    run: Callable[[Any, Any, str], Sequence[jax.Array]]
    refusal: Objection
    """Why the kernel cannot serve a call."""
    drawback: Objection
    """Why the kernel, though able, is not the default for a call."""
    interpreted_on_cpu: bool = False


class Choice(NamedTuple):
    implementation: Implementation
    reason: str


def no_objection(operands: Any, options: Any, platform: str) -> None:
    return None


def by_name(operands: Any) -> dict[str, Any]:
    """The operands that are present. A nested one has a name such as "products.0.scale"."""
    leaves = jax.tree.leaves_with_path(operands)
    return {jax.tree_util.keystr(path, simple=True, separator="."): each for path, each in leaves}


def dtype_refusal(operands: Any, options: Any, allowed: tuple[DType, ...]) -> str | None:
    """Names the first dtype of a call that is not allowed."""
    named = {name: each.dtype for name, each in by_name(operands).items()}
    for name, dtype in (named | options.dtypes).items():
        # Scales and indices have dtypes of their own, which the API has checked.
        if dtype not in allowed and name.split(".")[-1] not in ("scale", "index", "zero_point"):
            return f"{name} is {dtype}"
    return None


def check_implementation(implementation: object) -> None:
    if implementation is not None and implementation not in IMPLEMENTATIONS:
        choices = ", ".join(map(repr, IMPLEMENTATIONS))
        raise ValueError(f"implementation={implementation!r} is unknown; use {choices} or None.")


def choose(
    name: str,
    kernels: Mapping[Implementation, Kernel],
    operands: Any,
    options: Any,
    requested: Implementation | None,
    platform: str,
    obstacle: str | None,
) -> Choice:
    """Picks the first kernel with no objection, else the reference.

    `obstacle` is a reason why the program around the call can hold no kernel.
    """
    if not kernels:
        return Choice("xla", "there is no kernel for it")
    if requested == "xla":
        return Choice("xla", "requested")
    if any(operand.size == 0 for operand in jax.tree.leaves(operands)):
        return Choice("xla", "an operand is empty")

    def refusal(kernel: Kernel) -> str | None:
        return kernel.refusal(operands, options, platform) or obstacle

    if requested is not None:
        if reason := refusal(kernels[requested]):
            raise ValueError(
                f"implementation={requested!r} cannot serve this {name}: {reason}. "
                "Pass implementation=None to let jaxops choose."
            )
        return Choice(requested, "requested")

    objections: list[str] = []
    for implementation, kernel in kernels.items():
        # Asking such a kernel for its objections would import Pallas.
        if platform == "cpu" and kernel.interpreted_on_cpu:
            continue
        objection = refusal(kernel) or kernel.drawback(operands, options, platform)
        if objection is None:
            return Choice(implementation, "; ".join(objections) or f"the default on {platform}")
        objections.append(f"not {implementation}: {objection}")
    return Choice("xla", "; ".join(objections))
