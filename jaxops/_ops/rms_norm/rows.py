"""Flattens the norm's operands to `[*rows, length]` for the kernels. Any may broadcast."""

import math
from typing import Any

import jax

from jaxops._core.shapes import Shape, full_shape, merge_axes
from jaxops._ops.rms_norm.signature import BackwardOperands, BackwardOptions, Options


def row_length(operands: Any, options: Options) -> int:
    return math.prod(operands.x.shape[options.axes[0] :])


def refusal(operands: Any, options: Options) -> str | None:
    shape, trailing = full_shape(operands), range(options.axes[0], 0)
    if any(shape[axis] > 1 for axis in trailing if axis not in options.axes):
        return "the normalised axes are not the last ones"
    return None


def flatten[T](operands: T, options: Options, *others: Shape) -> tuple[T, list[Shape]]:
    """Also gives the axes that count rows: of the whole, and of each of the other shapes."""
    arrays, tree = jax.tree.flatten(operands)
    shapes = [full_shape(operands), *others, *(array.shape for array in arrays)]
    rows = [shape or (1,) for shape in merge_axes([shape[: options.axes[0]] for shape in shapes])]
    own_rows = zip(arrays, rows[1 + len(others) :], strict=True)
    flat = tree.unflatten(array.reshape(*shape, -1) for array, shape in own_rows)
    return flat, rows[: 1 + len(others)]


def parameter_shape(operands: BackwardOperands, options: BackwardOptions) -> Shape:
    """The shape of the weight and bias gradients, or all ones without them."""
    shape = full_shape(operands)
    if not options.parameter_dtypes:
        return (1,) * len(shape)
    return tuple(
        1 if axis in options.summed_axes else shape[axis] for axis in range(-len(shape), 0)
    )
