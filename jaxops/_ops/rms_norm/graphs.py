"""What the norm does beside its sums, as elementwise graphs: the residual, the weight, the bias.

A kernel gives the graph `UNIT`, which is `x / rms`. The backward one also gives `PULLED_BACK`: the
Jacobian of that, applied to the graph's `direction`.
"""

import dataclasses
from typing import Any

import jax

from jaxops._core.dtypes import DType
from jaxops._core.elementwise import GraphBuilder, Value
from jaxops._ops.rms_norm import math
from jaxops._ops.rms_norm.signature import (
    BackwardOperands,
    BackwardOptions,
    FusedOperands,
    FusedOptions,
    Operands,
    Options,
)

UNIT = "unit"
PULLED_BACK = "pulled back"


@dataclasses.dataclass(frozen=True)
class Nodes:
    """Those of one call. Its results are the `results` and then the sums of the `terms`."""

    x: Value
    results: list[Value]
    direction: Value | None = None
    terms: list[tuple[Value, DType]] = dataclasses.field(default_factory=list)

    def options(self, norm: Options, summed_axes: tuple[int, ...] = ()) -> FusedOptions:
        return FusedOptions(
            norm,
            self.x.builder.graph,
            self.x.number,
            tuple(each.number for each in self.results),
            self.direction.number if self.direction else None,
            tuple(each.number for each, _ in self.terms),
            tuple(dtype for _, dtype in self.terms),
            summed_axes,
        )


def forward(operands: Operands, options: Options) -> Nodes:
    """The operands are values of one graph."""
    x, residual, weight, bias = operands
    sums = [] if residual is None else [(x + residual).astype(operands.sum_dtype)]
    y: Any = math.affine(x.builder.given(UNIT), weight, bias, options.weight_offset)
    return Nodes(sums[0] if sums else x, [y.astype(options.out_dtype), *sums])


def backward(operands: BackwardOperands, options: BackwardOptions) -> Nodes:
    x, weight, dy, dsum = operands
    direction: Any = math.apply_gain(dy, weight, options.norm.weight_offset)
    dx = x.builder.given(PULLED_BACK)
    dx = dx if dsum is None else dx + dsum
    terms = ((dy * x.builder.given(UNIT), options.weight_dtype), (dy, options.bias_dtype))
    wanted = [(term, dtype) for term, dtype in terms if dtype is not None]
    return Nodes(x, [dx.astype(dtype) for dtype in options.input_dtypes], direction, wanted)


def without_neighbours[T](operands: T) -> tuple[FusedOperands, T]:
    """The arrays of a plain call, and its operands as the values of a new graph."""
    arrays, tree = jax.tree.flatten(operands)
    builder = GraphBuilder()
    values = (builder.array(position, array.dtype) for position, array in enumerate(arrays))
    return FusedOperands(tuple(arrays)), tree.unflatten(values)
