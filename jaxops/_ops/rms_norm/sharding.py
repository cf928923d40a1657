"""The norm on explicit mesh axes. A sharded normalised axis is gathered, and split again after."""

import jax
import jax.numpy as jnp

from jaxops._core.choice import Implementation
from jaxops._core.dtypes import arithmetic_dtype
from jaxops._core.sharding import on_shards, split_of
from jaxops._ops.rms_norm.primitive import rms_norm_p
from jaxops._ops.rms_norm.signature import Operands, Options


def sharded_norm(
    operands: Operands, options: Options, implementation: Implementation | None
) -> list[jax.Array]:
    axes = range(-operands.x.ndim, 0)
    labels = [axes] * len(operands)
    split = split_of(operands, labels, whole=options.axes)

    def on_device(shards: Operands) -> list[jax.Array]:
        rows_vary = jax.typeof(shards.x).manual_axis_type.varying

        def widen_if_shared(parameter: jax.Array) -> jax.Array:
            """The devices' gradients are then added up before they are rounded."""
            is_shared = rows_vary - jax.typeof(parameter).manual_axis_type.varying
            return parameter.astype(arithmetic_dtype(parameter.dtype)) if is_shared else parameter

        weight, bias = jax.tree.map(widen_if_shared, (shards.weight, shards.bias))
        return rms_norm_p(shards._replace(weight=weight, bias=bias), options, implementation)

    count = 1 + bool(options.recipe) + (operands.residual is not None)
    results = on_shards(on_device, operands, labels, split, [axes] * count)
    if split == (given := split_of(operands, labels)):
        return results
    sharding = jax.typeof(results[0]).sharding.update(spec=jax.P(*map(given.get, axes)))
    return [jax.reshard(r, sharding) if r.shape == jnp.shape(operands.x) else r for r in results]
