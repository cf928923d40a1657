"""The operands and options of the norm's primitives. Every operand spans the normalised axes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._core.dtypes import DType, promote
from jaxops._core.elementwise import Graph
from jaxops._core.fp8 import row_group
from jaxops._core.recipes import Fp8
from jaxops._core.shapes import Shape, full_shape
from jaxops._core.sharding.axes import MeshAxes


class Operands(NamedTuple):
    x: Any
    residual: Any
    weight: Any
    bias: Any

    @property
    def sum_dtype(self) -> DType:
        """The dtype of what is normalised."""
        return self.x.dtype if self.residual is None else promote(self.x, self.residual)


@dataclasses.dataclass(frozen=True)
class Options:
    """The results are y, or its bytes and scales, and then the sum if there is a residual."""

    axes: tuple[int, ...]
    """Negative and ascending."""
    eps: float | None
    """With None, rows are only quantised."""
    weight_offset: float
    out_dtype: DType
    recipe: Fp8 | None = None
    """Only one whose blocks have a `row_group`."""
    mesh_axes: MeshAxes = ()
    """The mesh axes over which each row is split."""

    @property
    def core_rank(self) -> int:
        return -self.axes[0]

    @property
    def dtypes(self) -> dict[str, DType]:
        return {"the result": jnp.dtype(self.recipe.dtype) if self.recipe else self.out_dtype}

    def group(self, shape: Shape) -> int:
        """The elements that share a scale."""
        return (self.recipe and row_group(self.recipe.block, shape)) or shape[-1]


@dataclasses.dataclass(frozen=True)
class MaximaOptions:
    """The result is the largest finite absolute value in each column of each normalised matrix."""

    norm: Options
    """Over the last axis, to float32."""
    core_rank = 2

    @property
    def dtypes(self) -> dict[str, DType]:
        return self.norm.dtypes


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
    def dtypes(self) -> dict[str, DType]:
        dtypes = (*self.input_dtypes, *self.parameter_dtypes)
        return {f"gradient {number}": dtype for number, dtype in enumerate(dtypes)}

    @property
    def parameter_dtypes(self) -> list[DType]:
        return [dtype for dtype in (self.weight_dtype, self.bias_dtype) if dtype is not None]


class FusedOperands(NamedTuple):
    """All that a norm and its neighbours read. These need not span the normalised axes."""

    arrays: tuple[Any, ...]

    @property
    def x(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(full_shape(self.arrays), jnp.float32)


@dataclasses.dataclass(frozen=True)
class FusedOptions:
    """A norm inside an elementwise graph. The results are `results`, and then sums of `terms`."""

    norm: Options
    """Its weight offset and result dtype are already in the graph."""
    graph: Graph
    x: int
    results: tuple[int, ...]
    direction: int | None = None
    """In a backward pass, the gradient of `x / rms`."""
    terms: tuple[int, ...] = ()
    parameter_dtypes: tuple[DType, ...] = ()
    """Those of the sums."""
    summed_axes: tuple[int, ...] = ()
    rearranged_by: str | None = None
    """An operation after the norm that XLA can fuse, and a kernel cannot."""

    @property
    def core_rank(self) -> int:
        return -min(self.norm.axes + self.summed_axes)

    @property
    def dtypes(self) -> dict[str, DType]:
        dtypes = (*map(self.graph.dtype, self.results), *self.parameter_dtypes)
        return {f"result {number}": dtype for number, dtype in enumerate(dtypes)}
