"""Flattens the norm's operands for the kernels, to `[*rows, length * stride]`.

`stride` counts the elements after the normalised axes: the rows that lie side by side. The weight
and the bias are `[*rows, length]`. Any operand may broadcast along the leading axes.
"""

import math
from typing import Any

import jax

from jaxops._core.shapes import Shape, full_shape, is_static, merge_axes
from jaxops._ops.rms_norm.signature import (
    BackwardOperands,
    BackwardOptions,
    FusedOperands,
    FusedOptions,
    Operands,
    Options,
)


def row_length(operands: Any, options: Options) -> int:
    return math.prod(operands.x.shape[axis] for axis in options.axes)


def row_stride(operands: Any, options: Options) -> int:
    return _trailing_size(operands.x.shape, options)


def _trailing_size(shape: Shape, options: Options) -> int:
    return math.prod(shape[axis] for axis in range(options.axes[-1] + 1, 0))


def forward_refusal(operands: Operands, options: Options) -> str | None:
    parameters = jax.tree.leaves((operands.weight, operands.bias))
    return _refusal(operands, options, [each.shape for each in parameters])


def backward_refusal(operands: BackwardOperands, options: BackwardOptions) -> str | None:
    shapes = [each.shape for each in jax.tree.leaves(operands.weight)]
    return _refusal(operands, options.norm, [*shapes, parameter_shape(operands, options)])


def fused_refusal(operands: FusedOperands, options: FusedOptions) -> str | None:
    norm = options.norm
    whole, after = operands.x.shape[norm.axes[0] :], -1 - norm.axes[-1]
    like_weight = whole[: len(whole) - after] + (1,) * after
    for array in operands.arrays:
        if array.shape[norm.axes[0] :] not in (whole, like_weight, (1,) * len(whole)):
            return "a neighbour broadcasts along only some of a row's axes"
    return _refusal(operands, norm, [parameter_shape(operands, options)])


def _refusal(operands: Any, options: Options, parameter_shapes: list[Shape]) -> str | None:
    if options.mesh_axes:
        return "a normalised axis is sharded"
    if not is_static(operands.x.shape[options.axes[0] :]):
        return "the size of a row is symbolic"
    shape, spanned = full_shape(operands), range(options.axes[0], options.axes[-1])
    if any(shape[axis] > 1 for axis in spanned if axis not in options.axes):
        return "the normalised axes are not neighbours"
    if any(_trailing_size(each, options) > 1 for each in parameter_shapes):
        return "the weight or the bias varies along an axis after the normalised ones"
    return None


def flatten[T](operands: T, options: Options, *others: Shape) -> tuple[T, list[Shape]]:
    """Also gives the axes that count rows: of the whole, and of each of the other shapes."""
    arrays, tree = jax.tree.flatten(operands)
    shapes = [full_shape(operands), *others, *(array.shape for array in arrays)]
    rows = [shape or (1,) for shape in merge_axes([shape[: options.axes[0]] for shape in shapes])]
    own_rows = zip(arrays, rows[1 + len(others) :], strict=True)
    flat = tree.unflatten(
        array.reshape(*shape, math.prod(array.shape[options.axes[0] :]))
        for array, shape in own_rows
    )
    return flat, rows[: 1 + len(others)]


def parameter_shape(operands: Any, options: BackwardOptions | FusedOptions) -> Shape:
    """The shape of the weight and bias gradients, or all ones without them."""
    shape = full_shape(operands)
    if not options.parameter_dtypes:
        return (1,) * len(shape)
    return tuple(
        1 if axis in options.summed_axes else shape[axis] for axis in range(-len(shape), 0)
    )
