"""The operands and options of the quantize primitive, whose results are bytes and scales."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxops._core.dtypes import DType
from jaxops._core.fp8 import Fp8


class Operands(NamedTuple):
    """`x` has at least two axes. With a `scale`, the bytes are the only result."""

    x: Any
    scale: Any


@dataclasses.dataclass(frozen=True)
class Options:
    recipe: Fp8
    core_rank: int
    """For "tensor", all of these axes share the scale."""

    @property
    def dtypes(self) -> dict[str, DType]:
        return {"the result": jnp.dtype(self.recipe.dtype)}
