"""The operands and options of the gemv primitive."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxops._core.blocks import Block
from jaxops._core.dtypes import E8M0, DType
from jaxops._core.formats import FORMATS
from jaxops._core.shapes import Shape

MOST_VECTORS = 16


class Operands(NamedTuple):
    """After the batch axes `a` and `scale` have two axes and the others one, of size 1 if scalar.

    An absent `alpha` or `beta` is 1. With a `code_type`, `a` holds words, and the scales and the
    zero points have two axes as it does.
    """

    a: Any
    x: Any
    y: Any = None
    alpha: Any = None
    beta: Any = None
    scale: Any = None
    index: Any = None
    zero_point: Any = None
    tensor_scale: Any = None

    @property
    def matrices(self) -> dict[str, Any]:
        """The operands that make up the matrices, by name, where they are present."""
        named = {name: getattr(self, name) for name in ("a", "scale", "zero_point", "tensor_scale")}
        return {name: each for name, each in named.items() if each is not None}

    def map_matrices(self, fn: Callable[[Any], Any]) -> "Operands":
        return self._replace(**{name: fn(each) for name, each in self.matrices.items()})


@dataclasses.dataclass(frozen=True)
class Options:
    transpose: bool
    conjugate: bool
    out_dtype: DType
    code_type: DType | None = None
    block: Block = "tensor"
    scale_type: DType = E8M0
    """What scales are, if they are bytes."""
    stack_axis: int | None = None
    """The axis of `a`, negative, along which `index` picks. In vectors it has size 1."""
    rounded_to: DType | None = None
    """If a sum of such results is still to come, the dtype that it will have."""

    def unrounded(self, wide: DType) -> "Options":
        return dataclasses.replace(
            self, out_dtype=wide, rounded_to=self.rounded_to or self.out_dtype
        )

    @property
    def per_word(self) -> int:
        return 1 if self.code_type is None else FORMATS[self.code_type].per_word

    def matrix_shape(self, a: Any) -> Shape:
        """The shape of `a` in elements."""
        return (*a.shape[:-1], a.shape[-1] * self.per_word)

    def is_narrow(self, a: Any) -> bool:
        """Whether the weights take a byte or less, with scales or without."""
        return self.code_type is not None or a.dtype.itemsize == 1

    @property
    def indexed(self) -> bool:
        return self.stack_axis is not None

    @property
    def core_rank(self) -> int:
        return -(self.stack_axis or -2)

    @property
    def dtypes(self) -> dict[str, DType]:
        return {"the result": self.out_dtype} | ({"a": self.code_type} if self.code_type else {})
