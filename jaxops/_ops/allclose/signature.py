"""The operands and options of the allclose primitive."""

import dataclasses
from typing import Any, NamedTuple

from jaxops._core.dtypes import DType

DEFAULT_RTOL = 1e-5
DEFAULT_ATOL = 1e-8


class Operands(NamedTuple):
    """An absent tolerance has its default value."""

    a: Any
    b: Any
    rtol: Any
    atol: Any


@dataclasses.dataclass(frozen=True)
class Options:
    core_rank: int
    """The trailing axes that one verdict covers. Those before them come from `vmap`."""
    equal_nan: bool

    @property
    def dtypes(self) -> dict[str, DType]:
        return {}
