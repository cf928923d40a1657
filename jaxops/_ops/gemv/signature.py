"""The operands and options of the gemv primitive."""

import dataclasses
from typing import Any, NamedTuple

from jaxops._core.blocks import Block
from jaxops._core.dtypes import DType

MOST_VECTORS = 16


class Operands(NamedTuple):
    """After the batch axes `a` and `scale` have two axes and the others one, of size 1 if scalar.

    An absent `alpha` or `beta` is 1. With a `scale`, `a` holds bytes.
    """

    a: Any
    x: Any
    y: Any = None
    alpha: Any = None
    beta: Any = None
    scale: Any = None
    index: Any = None


@dataclasses.dataclass(frozen=True)
class Options:
    transpose: bool
    conjugate: bool
    out_dtype: DType
    code_type: DType | None = None
    block: Block = "tensor"
    stack_axis: int | None = None
    """The axis of `a`, negative, along which `index` picks. In vectors it has size 1."""

    @property
    def indexed(self) -> bool:
        return self.stack_axis is not None

    @property
    def core_rank(self) -> int:
        return -(self.stack_axis or -2)

    @property
    def dtypes(self) -> dict[str, DType]:
        return {"the result": self.out_dtype} | ({"a": self.code_type} if self.code_type else {})
