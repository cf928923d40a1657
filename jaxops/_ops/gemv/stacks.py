"""Gives gemv's operands the one batch rank that the primitive needs."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxops._core.choice import Implementation
from jaxops._core.shapes import with_rank
from jaxops._ops.gemv.primitive import gemv_p
from jaxops._ops.gemv.signature import Operands, Options


def call_primitive(
    operands: Operands, options: Options, implementation: Implementation | None
) -> jax.Array:
    """The operands have the caller's shapes, but for a last axis on alpha and beta."""
    vectors = {name: getattr(operands, name) for name in ("x", "y", "alpha", "beta")}
    matrix_rank, index = operands.a.ndim, operands.index
    ranks = [each.ndim - 1 for each in jax.tree.leaves(vectors)]
    rank = max(*ranks, matrix_rank - 2 if index is None else matrix_rank - 3 + index.ndim)
    vectors = jax.tree.map(lambda each: with_rank(each, rank + 1), vectors)
    if index is None:
        aligned = operands.map_matrices(lambda each: with_rank(each, rank + 2))._replace(**vectors)
        return gemv_p(aligned, options, implementation)[0]

    # The stack axis joins the batch axes, where the axes of the index end.
    axis = 1 - matrix_rank
    vectors = jax.tree.map(lambda each: jnp.expand_dims(each, axis), vectors)
    vectors["index"] = with_rank(jnp.expand_dims(index, range(axis, 0)), rank + 2)
    aligned = operands.map_matrices(lambda each: with_rank(each, rank + 3))._replace(**vectors)
    indexed = dataclasses.replace(options, stack_axis=-matrix_rank)
    return gemv_p(aligned, indexed, implementation)[0].squeeze(axis)
