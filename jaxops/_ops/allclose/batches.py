"""Flattens allclose's operands to `[*batch, length]`, or `[*batch, 1]` for a scalar."""

from math import prod

import jax

from jaxops._core.shapes import Shape, full_shape, merge_axes
from jaxops._ops.allclose.signature import Operands, Options


def _merged_shapes(operands: Operands, options: Options) -> tuple[list[Shape], list[Shape]]:
    shapes = [array.shape for array in jax.tree.leaves(operands)]
    batch_rank = len(shapes[0]) - options.core_rank
    return (
        merge_axes([shape[:batch_rank] for shape in shapes]),
        merge_axes([shape[batch_rank:] for shape in shapes]),
    )


def refusal(operands: Operands, options: Options) -> str | None:
    _, compared = _merged_shapes(operands, options)
    if len(compared[0]) > 1:
        return "an operand is neither a scalar nor the size of the others"
    return None


def flatten(operands: Operands, options: Options) -> Operands:
    arrays, tree = jax.tree.flatten(operands)
    shapes = zip(arrays, *_merged_shapes(operands, options), strict=True)
    return tree.unflatten(array.reshape(*batch, prod(rest)) for array, batch, rest in shapes)


def verdict_shape(operands: Operands, options: Options) -> Shape:
    shape = full_shape(operands)
    return shape[: len(shape) - options.core_rank]
