"""gemv on explicit mesh axes: split by batch or by outputs, or by terms with one all-reduce."""

import dataclasses

import jax
from jax import lax

from jaxops._core import fp8
from jaxops._core.choice import Implementation
from jaxops._core.dtypes import arithmetic_dtype
from jaxops._core.sharding import on_shards, shard_count, split_of
from jaxops._ops.gemv import math
from jaxops._ops.gemv.primitive import gemv_p
from jaxops._ops.gemv.signature import Operands, Options


def sharded_gemv(
    operands: Operands, options: Options, implementation: Implementation | None
) -> jax.Array:
    batch = tuple(range(operands.x.ndim - 1))
    core = ("terms", "outputs") if options.transpose else ("outputs", "terms")
    matrix, scalar = (*batch, *["stack"] * options.indexed, *core), (*batch, None)
    labels = Operands(
        matrix, (*batch, "terms"), (*batch, "outputs"), scalar, scalar, matrix, scalar
    )
    split = split_of(operands, labels)
    if "stack" in split:
        raise ValueError(
            f"index picks along an axis of a that is sharded over {split['stack']}. Shard the rows "
            "or the columns instead, or route the tokens inside shard_map."
        )
    if operands.scale is not None:
        sizes = zip(
            core,
            operands.a.shape[-2:],
            fp8.block_sizes(options.block, operands.a.shape),
            strict=True,
        )
        for label, extent, block in sizes:
            shards = shard_count(operands, split.get(label, ()))
            if shards > 1 and block < extent and extent % (block * shards):
                raise ValueError(
                    f"{shards} shards of an axis of size {extent} would split blocks of {block}. "
                    f"Give each shard a multiple of {block}, or shard the other axis."
                )

    def on_device(shards: Operands) -> list[jax.Array]:
        if "terms" not in split:
            return gemv_p(shards, options, implementation)
        wide = arithmetic_dtype(
            options.out_dtype, *(each.dtype for each in jax.tree.leaves(shards))
        )
        unfinished = (
            shards._replace(y=None, beta=None),
            dataclasses.replace(options, out_dtype=wide),
        )
        product = lax.psum(gemv_p(*unfinished, implementation)[0], split["terms"])
        y = None if shards.y is None else shards.y.astype(wide)
        return [math.combine(product, y, None, shards.beta).astype(options.out_dtype)]

    return on_shards(on_device, operands, labels, split, [labels.y])[0]
