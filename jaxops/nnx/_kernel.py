"""A layer's kernel as a matrix for `gemv`, and the hooks through which Flax's layers use it."""

import dataclasses
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.nnx.nn import dtypes
from jax.typing import DTypeLike

import jaxops
from jaxops._core.dtypes import DType
from jaxops._core.shapes import Shape


class Axes(NamedTuple):
    """The axes of a kernel, by the part that they have in its product."""

    batch: tuple[int, ...]
    outputs: tuple[int, ...]
    terms: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return self.batch + self.outputs + self.terms

    def matrix_shape(self, shape: Shape) -> Shape:
        batch, outputs, terms = ([shape[axis] for axis in axes] for axes in self)
        return (*batch, prod(outputs), prod(terms))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kernel:
    """It stands in for a kernel of this shape and dtype. Layers may be stacked before the shape."""

    matrix: Any
    """`[..., *batch, outputs, terms]`, plain or quantised."""
    axes: Axes = dataclasses.field(metadata={"static": True})
    shape: Shape = dataclasses.field(metadata={"static": True})
    dtype: DType = dataclasses.field(metadata={"static": True})

    def __getitem__(self, index: Any) -> "Kernel":
        """Flax reads a variable as `variable[...]`."""
        if index is not ...:
            raise TypeError("A converted kernel has no elements. Its .matrix is (outputs, terms).")
        return self

    def multiply(self, x: jax.Array, out_dtype: DTypeLike | None) -> jax.Array:
        """From `[..., *batch, *terms]` to `[..., *batch, *outputs]`."""
        leading, expected = x.shape[: -len(self.axes.terms)], self._sizes(self.axes.terms)
        if x.shape[len(leading) :] != expected:
            raise TypeError(f"The layer sums over axes of sizes {expected}, and got {x.shape}.")
        vectors = x.reshape(*leading, prod(expected))
        y = jaxops.gemv(self.matrix, vectors, out_dtype=out_dtype or x.dtype)
        return y.reshape(*y.shape[:-1], *self._sizes(self.axes.outputs))

    def as_array(self) -> jax.Array:
        ordered = self.matrix.astype(self.dtype).reshape(self._sizes(self.axes.order))
        return jnp.moveaxis(ordered, range(len(self.shape)), self.axes.order)

    def _sizes(self, axes: Sequence[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)


def rounded(matrix: Any, dtype: DTypeLike) -> Any:
    """Casts a plain matrix only where that rounds it. `gemv` widens as it reads, without a copy."""
    if isinstance(matrix, jaxops.Quantized) or np.can_cast(matrix.dtype, dtype):
        return matrix
    return matrix.astype(dtype)


def promote_dtype(arrays: Sequence[Any], /, *, dtype: Any = None, inexact: bool = True) -> Any:
    """Flax's own promotion, which leaves quantised weights as they are."""
    x, kernel, bias = arrays
    stand_in = jnp.zeros((), kernel.dtype)
    x, stand_in, bias = dtypes.promote_dtype((x, stand_in, bias), dtype=dtype, inexact=inexact)
    matrix = rounded(kernel.matrix, stand_in.dtype)
    return x, dataclasses.replace(kernel, matrix=matrix, dtype=stand_in.dtype), bias


def dot_general(
    x: jax.Array,
    kernel: Kernel,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """`gemv` is always at least as precise as any `precision`."""
    (terms, _), (batch, _) = dimension_numbers
    others = x.ndim - len(batch) - len(terms)
    x = jnp.moveaxis(x, (*batch, *terms), range(others, x.ndim))
    y = kernel.multiply(x, preferred_element_type)
    return resharded(
        jnp.moveaxis(y, range(others, others + len(batch)), range(len(batch))), out_sharding
    )


def einsum(
    spelling: str,
    x: jax.Array,
    kernel: Kernel,
    *,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    **options: Any,
) -> jax.Array:
    if einsum_axes(spelling) != kernel.axes:
        # A call may bring a spelling of its own, which does not fit the matrix.
        options |= {"preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
        return jnp.einsum(spelling, x, kernel.as_array(), **options)
    of_x, of_kernel, of_y = _letters(spelling)
    batch, outputs, terms = ("".join(of_kernel[axis] for axis in axes) for axes in kernel.axes)
    others = "".join(letter for letter in of_x if letter not in of_kernel)
    y = kernel.multiply(jnp.einsum(f"{of_x}->{others}{batch}{terms}", x), preferred_element_type)
    return resharded(jnp.einsum(f"{others}{batch}{outputs}->{of_y}", y), out_sharding)


def einsum_axes(spelling: str) -> Axes | None:
    """None unless the spelling is a matrix product."""
    of_x, of_kernel, of_y = _letters(spelling)

    def axes(in_x: bool, in_y: bool) -> tuple[int, ...]:
        places = ((each in of_x, each in of_y) for each in of_kernel)
        return tuple(axis for axis, place in enumerate(places) if place == (in_x, in_y))

    found = Axes(axes(True, True), axes(False, True), axes(True, False))
    is_product = found.outputs and found.terms and len(found.order) == len(set(of_kernel))
    return found if is_product and "." not in of_kernel else None


def resharded(y: jax.Array, sharding: Any) -> jax.Array:
    return y if sharding is None else jax.sharding.reshard(y, sharding)


def _letters(spelling: str) -> list[str]:
    return spelling.replace("->", ",").split(",")
