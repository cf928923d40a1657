"""When so many vectors meet a narrow matrix that it is best widened once, to their dtype."""

from math import prod

import jax.numpy as jnp

from jaxops._core.shapes import is_at_most
from jaxops._ops.gemv.batches import batch_shape, vector_count
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options

PREFILL_VECTORS = 512
# The reference takes sums of up to this many terms in a single product.
_SHORT_VECTOR = 256


def rounds_weights(operands: Operands, options: Options) -> bool:
    """Whether the reference rounds the weights to the vectors' dtype, and multiplies those.

    The operands are one device's, and `vmap` has added its axes to them. With an index, the
    vectors are counted as if they chose all matrices equally often.
    """
    result_dtype = options.rounded_to or options.out_dtype
    is_half = operands.x.dtype.itemsize == result_dtype.itemsize == 2
    if not (options.is_narrow(operands.a) and is_half):
        return False
    stack = jnp.broadcast_shapes(*(each.shape[:-2] for each in operands.matrices.values()))
    return is_at_most(PREFILL_VECTORS, vector_count(operands)) or is_at_most(
        PREFILL_VECTORS * prod(stack), prod(batch_shape(operands, options))
    )


def gpu_drawback(operands: Operands, options: Options, most_vectors: int) -> str | None:
    """Why a GPU kernel that takes `most_vectors` in a pass loses to XLA's matrix product."""
    if rounds_weights(operands, options):
        return "XLA is faster for so many vectors, with the weights rounded"
    has_short_passes = most_vectors <= MOST_VECTORS and not options.indexed
    is_many = not is_at_most(vector_count(operands), most_vectors)
    if has_short_passes and is_many and is_at_most(operands.x.shape[-1], _SHORT_VECTOR):
        return "XLA is faster for many short vectors"
    return None
