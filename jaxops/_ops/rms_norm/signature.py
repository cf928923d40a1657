"""The operands and options of the norm's primitives. Every operand spans the normalised axes."""

import dataclasses
from typing import Any, NamedTuple

from jaxops._core.dtypes import DType


class Operands(NamedTuple):
    x: Any
    residual: Any
    weight: Any
    bias: Any


@dataclasses.dataclass(frozen=True)
class Options:
    axes: tuple[int, ...]
    """Negative and ascending."""
    eps: float
    weight_offset: float
    out_dtype: DType

    @property
    def core_rank(self) -> int:
        return -self.axes[0]


class TangentOperands(NamedTuple):
    """`x` is what was normalised: the sum, where there was a residual."""

    x: Any
    weight: Any
    dx: Any
    dresidual: Any
    dweight: Any
    dbias: Any


class BackwardOperands(NamedTuple):
    x: Any
    weight: Any
    dy: Any
    dsum: Any


@dataclasses.dataclass(frozen=True)
class BackwardOptions:
    """The results are the input gradient in each of `input_dtypes`, then dweight, then dbias."""

    norm: Options
    input_dtypes: tuple[DType, ...]
    weight_dtype: DType | None
    bias_dtype: DType | None
    summed_axes: tuple[int, ...]
    """The axes, negative, over which the weight and bias gradients are added up."""

    @property
    def core_rank(self) -> int:
        return -min(self.norm.axes + self.summed_axes)

    @property
    def parameter_dtypes(self) -> list[DType]:
        return [dtype for dtype in (self.weight_dtype, self.bias_dtype) if dtype is not None]
