"""The norm's primitives. The JVP binds a linear one, whose transpose is the fused backward pass."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.interpreters import ad

from jaxops._core.choice import Implementation, Kernel
from jaxops._core.dtypes import FP8S, DType, arithmetic_dtype
from jaxops._core.equation import Definition
from jaxops._core.gradient_guard import forbidden_tangent
from jaxops._core.mosaic.kernel import pallas_kernel
from jaxops._core.primitive import Op
from jaxops._core.shapes import broadcast_axes, sum_to
from jaxops._ops.rms_norm import ffi, reference, sharding
from jaxops._ops.rms_norm.signature import (
    BackwardOperands,
    BackwardOptions,
    Operands,
    Options,
    TangentOperands,
)

rms_norm_p = Op(
    Definition(
        "rms_norm",
        reference.forward,
        sharding.forward_axes,
        sharding.forward_on_shard,
        {"pallas": pallas_kernel("jaxops._ops.rms_norm.pallas.forward"), "ffi": ffi.forward_kernel},
    )
)
# The handlers store the whole norm first.
_maxima_by_handler = Kernel(
    lambda operands, options, platform: [
        reference.column_maxima(*ffi.forward_kernel.run(operands, options.norm, platform))
    ],
    lambda operands, options, platform: ffi.forward_kernel.refusal(
        operands, options.norm, platform
    ),
    lambda operands, options, platform: ffi.forward_kernel.drawback(
        operands, options.norm, platform
    ),
)
maxima_p = Op(
    Definition(
        "rms_norm_maxima",
        reference.maxima,
        sharding.maxima_axes,
        sharding.maxima_on_shard,
        {"pallas": pallas_kernel("jaxops._ops.rms_norm.pallas.maxima"), "ffi": _maxima_by_handler},
    )
)
tangent_p = Op(
    Definition(
        "rms_norm_tangent", reference.tangent, sharding.tangent_axes, sharding.tangent_on_shard
    )
)
backward_p = Op(
    Definition(
        "rms_norm_backward",
        reference.backward,
        sharding.backward_axes,
        sharding.backward_on_shard,
        {
            "pallas": pallas_kernel("jaxops._ops.rms_norm.pallas.backward"),
            "ffi": ffi.backward_kernel,
        },
    )
)
# `jaxops.fuse` binds these when it lowers a call, so they are never differentiated.
fused_forward_p, fused_backward_p = (
    Op(
        Definition(
            name,
            reference.fused,
            sharding.fused_axes,
            sharding.fused_on_shard,
            {"pallas": pallas_kernel("jaxops._ops.rms_norm.pallas.fused")},
        )
    )
    for name in ("fused_rms_norm", "fused_rms_norm_backward")
)


@rms_norm_p.define_jvp
def _jvp(
    operands: Operands, tangents: Operands, options: Options, implementation: Implementation | None
) -> Any:
    results = rms_norm_p(operands, options, implementation)
    normalised = operands.x if operands.residual is None else results[-1]
    linear = TangentOperands(normalised, operands.weight, *tangents)
    dy, dsum = (
        jnp.broadcast_to(tangent, results[0].shape)
        for tangent in tangent_p(linear, dataclasses.replace(options, recipe=None), implementation)
    )
    own: list[Any] = [dy]
    if options.recipe:
        # The API refuses derivatives of the Quantized that it makes from these two.
        own = [None, None]
    elif options.out_dtype in FP8S:
        own = [forbidden_tangent(results[0], tangents)]
    sum_moves = tangents.x is not None or tangents.residual is not None
    return results, [*own, dsum if sum_moves else None][: len(results)]


@tangent_p.define_transpose
def _transpose(
    cotangents: Any,
    operands: TangentOperands,
    options: Options,
    implementation: Implementation | None,
) -> TangentOperands:
    dy, dsum = cotangents
    wanted = {
        name: operand.aval
        for name, operand in operands._asdict().items()
        if ad.is_undefined_primal(operand)
    }
    inputs = [name for name in ("dx", "dresidual") if name in wanted]
    if dy is None:
        gradients = dict.fromkeys(inputs, dsum)
    else:
        parameters = [name for name in ("dweight", "dbias") if name in wanted]
        stretched = {
            name: set(broadcast_axes(aval.shape, dy.shape)) for name, aval in wanted.items()
        }
        summed = (
            set.intersection(*(stretched[name] for name in parameters)) if parameters else set()
        )

        def dtype_of(name: str) -> DType:
            """A gradient that has sums ahead of it stays wide, to be rounded once."""
            finished = stretched[name] == (summed if name in parameters else set())
            return wanted[name].dtype if finished else arithmetic_dtype(wanted[name].dtype)

        dtypes = {name: dtype_of(name) for name in wanted}
        input_dtypes = tuple(dict.fromkeys(dtypes[name] for name in inputs))
        results = backward_p(
            BackwardOperands(operands.x, operands.weight, dy, dsum),
            BackwardOptions(
                options,
                input_dtypes,
                dtypes.get("dweight"),
                dtypes.get("dbias"),
                tuple(sorted(axis - dy.ndim for axis in summed)),
            ),
            implementation,
        )
        gradients = {name: results[input_dtypes.index(dtypes[name])] for name in inputs}
        gradients |= zip(parameters, results[len(input_dtypes) :], strict=True)
    finished = {name: sum_to(gradient, wanted[name]) for name, gradient in gradients.items()}
    return TangentOperands._make(map(finished.get, TangentOperands._fields))
