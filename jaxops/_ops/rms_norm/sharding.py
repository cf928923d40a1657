"""The norm over a mesh. Where a normalised axis is split, the devices add up each row's sums."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
from jax import lax

from jaxops._core.dtypes import DType, arithmetic_dtype, narrow
from jaxops._core.equation import Run
from jaxops._core.sharding.axes import Axes, Axis, Shard
from jaxops._ops.quantize import reference as quantize_reference
from jaxops._ops.quantize import sharding as quantize_sharding
from jaxops._ops.quantize import signature as quantize_signature
from jaxops._ops.rms_norm.signature import (
    BackwardOperands,
    BackwardOptions,
    FusedOperands,
    FusedOptions,
    MaximaOptions,
    Operands,
    Options,
    TangentOperands,
)


def _labels(rank: int, options: Options) -> tuple[list[Hashable], list[Hashable]]:
    """Those of `x`, and those of a weight, whose own sharding never splits the rows of `x`."""
    axes = range(-rank, 0)
    return list(axes), [Axis(axis, leads=axis not in options.axes) for axis in axes]


def forward_axes(operands: Operands, options: Options) -> Axes:
    rows, parameter = _labels(operands.x.ndim, options)
    scales = [[*rows[:-1], Axis(-1, options.group(operands.x.shape))]] if options.recipe else []
    results = [rows, *scales, *[rows] * (operands.residual is not None)]
    located = [-1] if options.recipe else []
    return Axes(Operands(rows, rows, parameter, parameter), results, options.axes, located)


def maxima_axes(operands: Operands, options: MaximaOptions) -> Axes:
    return forward_axes(operands, options.norm)


def tangent_axes(operands: TangentOperands, options: Options) -> Axes:
    rows, parameter = _labels(operands.x.ndim, options)
    labels = TangentOperands(rows, parameter, rows, rows, parameter, parameter)
    return Axes(labels, [rows, rows], options.axes)


def backward_axes(operands: BackwardOperands, options: BackwardOptions) -> Axes:
    rows, parameter = _labels(operands.x.ndim, options.norm)
    results = [rows] * len(options.input_dtypes) + [parameter] * len(options.parameter_dtypes)
    return Axes(BackwardOperands(rows, parameter, rows, rows), results, options.norm.axes)


def fused_axes(operands: FusedOperands, options: FusedOptions) -> Axes:
    shape = operands.x.shape
    rows, parameter = _labels(len(shape), options.norm)
    labels = tuple(rows if array.shape == shape else parameter for array in operands.arrays)
    results = [rows] * len(options.results) + [parameter] * len(options.terms)
    return Axes(FusedOperands(labels), results, options.norm.axes)


def _for_shard(options: Options, shard: Shard) -> Options:
    return dataclasses.replace(options, mesh_axes=shard.mesh_axes(options.axes))


def forward_on_shard(
    run: Run[Operands, Options], operands: Operands, options: Options, shard: Shard
) -> Sequence[jax.Array]:
    options = _for_shard(options, shard)
    if not (options.recipe and options.mesh_axes):
        return run(operands, options)
    y, *total = run(operands, dataclasses.replace(options, recipe=None))
    codes, scale = quantize_sharding.on_shard(
        quantize_reference.quantize,
        quantize_signature.Operands(y[None], None),
        quantize_signature.Options(options.recipe, 2),
        shard,
    )
    return [codes[0], scale[0], *total]


def maxima_on_shard(
    run: Run[Operands, MaximaOptions], operands: Operands, options: MaximaOptions, shard: Shard
) -> Sequence[jax.Array]:
    own = run(operands, MaximaOptions(_for_shard(options.norm, shard)))
    return list(lax.pmax(own, shard.mesh_axes([-2])))


def tangent_on_shard(
    run: Run[TangentOperands, Options], operands: TangentOperands, options: Options, shard: Shard
) -> Sequence[jax.Array]:
    return run(operands, _for_shard(options, shard))


def backward_on_shard(
    run: Run[BackwardOperands, BackwardOptions],
    operands: BackwardOperands,
    options: BackwardOptions,
    shard: Shard,
) -> Sequence[jax.Array]:
    options = dataclasses.replace(options, norm=_for_shard(options.norm, shard))
    if not shard.mesh_axes(options.summed_axes):
        return run(operands, options)

    def widened(dtype: DType | None) -> DType | None:
        return None if dtype is None else arithmetic_dtype(dtype)

    # The devices' gradients are added up before they are rounded.
    wide = dataclasses.replace(
        options, weight_dtype=widened(options.weight_dtype), bias_dtype=widened(options.bias_dtype)
    )
    return _add_up_parameters(run(operands, wide), options, shard)


def fused_on_shard(
    run: Run[FusedOperands, FusedOptions],
    operands: FusedOperands,
    options: FusedOptions,
    shard: Shard,
) -> Sequence[jax.Array]:
    options = dataclasses.replace(options, norm=_for_shard(options.norm, shard))
    if not shard.mesh_axes(options.summed_axes):
        return run(operands, options)
    dtypes = tuple(map(arithmetic_dtype, options.parameter_dtypes))
    wide = dataclasses.replace(options, parameter_dtypes=dtypes)
    return _add_up_parameters(run(operands, wide), options, shard)


def _add_up_parameters(
    results: Sequence[jax.Array], options: BackwardOptions | FusedOptions, shard: Shard
) -> list[jax.Array]:
    count = len(results) - len(options.parameter_dtypes)
    sums = (shard.sum(each, options.summed_axes) for each in results[count:])
    return [*results[:count], *map(narrow, sums, options.parameter_dtypes)]
