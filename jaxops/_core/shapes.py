"""Arithmetic on shapes. A primitive's operands share one rank, and broadcast through size 1."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.dtypes import arithmetic_dtype, narrow

type Shape = tuple[int, ...]


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def floor_power_of_two(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def ceil_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def is_static(shape: Shape) -> bool:
    """Whether all sizes are known. `jax.export` can leave some symbolic."""
    return not any(map(jax.export.is_symbolic_dim, shape))


def is_at_most(size: int, limit: int) -> bool:
    """A symbolic size may be any number, so it is not."""
    return is_static((size, limit)) and size <= limit


def with_rank(array: jax.Array, rank: int) -> jax.Array:
    return jnp.expand_dims(array, range(rank - array.ndim))


def full_shape(operands: object) -> Shape:
    """The shape that all arrays in a pytree broadcast to."""
    return jnp.broadcast_shapes(*(leaf.shape for leaf in jax.tree.leaves(operands)))


def broadcast_axes(shape: Shape, full: Shape) -> Shape:
    """The axes along which `shape` is stretched to reach `full`."""
    return tuple(axis for axis, size in enumerate(shape) if size != full[axis])


def merge_axes(shapes: Sequence[Shape]) -> list[Shape]:
    """Shortens shapes of one rank by joining the neighbouring axes that broadcast alike."""
    columns = (sizes for sizes in zip(*shapes, strict=True) if set(sizes) != {1})
    runs = itertools.groupby(columns, key=lambda sizes: [size == 1 for size in sizes])
    merged = [[math.prod(sizes) for sizes in zip(*run, strict=True)] for _, run in runs]
    return [tuple(sizes[which] for sizes in merged) for which in range(len(shapes))]


def sum_to(cotangent: jax.Array, aval: Any) -> jax.Array:
    """The transpose of broadcasting and widening an operand of type `aval`."""
    if axes := broadcast_axes(aval.shape, cotangent.shape):
        cotangent = jnp.sum(cotangent, axes, arithmetic_dtype(cotangent.dtype), keepdims=True)
    if not jnp.issubdtype(aval.dtype, jnp.complexfloating):
        cotangent = cotangent.real
    return narrow(cotangent, aval.dtype)
