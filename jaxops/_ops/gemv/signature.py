"""The operands and options of the gemv primitive."""

import dataclasses
from typing import Any, NamedTuple

from jaxops._core.dtypes import DType

MOST_VECTORS = 16


class Operands(NamedTuple):
    """After the batch axes `a` has two axes, the vectors one, and the scalars one of size 1.

    An absent `alpha` or `beta` is 1.
    """

    a: Any
    x: Any
    y: Any
    alpha: Any
    beta: Any


@dataclasses.dataclass(frozen=True)
class Options:
    transpose: bool
    conjugate: bool
    out_dtype: DType

    @property
    def core_rank(self) -> int:
        return 2
