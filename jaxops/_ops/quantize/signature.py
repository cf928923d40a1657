"""The operands and options of the quantize primitive, whose results are codes and scales."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxops._core.dtypes import DType
from jaxops._core.recipes import Recipe


class Operands(NamedTuple):
    """`x` has at least two axes. With a `scale`, the codes are the only result.

    Otherwise the scales follow, and then the zero points or the tensor scale if the recipe has any.
    """

    x: Any
    scale: Any


@dataclasses.dataclass(frozen=True)
class Options:
    recipe: Recipe
    core_rank: int
    """For "tensor", all of these axes share the scale."""

    @property
    def dtypes(self) -> dict[str, DType]:
        return {"the result": jnp.dtype(self.recipe.dtype)}
