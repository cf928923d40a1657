"""Which gemv calls the contraction kernel serves."""

import functools
import math

import jax.numpy as jnp

from jaxops._core.mosaic.layout import THREADS
from jaxops._core.mosaic.tiling import INT32_LIMIT
from jaxops._ops.gemv import batches
from jaxops._ops.gemv.pallas.contraction import contract
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options


def refusal(operands: Operands, options: Options) -> str | None:
    vectors = min(MOST_VECTORS, batches.vector_count(operands))
    rows, columns = operands.a.shape[-2:]
    if (
        max(min(rows, 2 * THREADS), vectors) * columns >= INT32_LIMIT
        or vectors * rows >= INT32_LIMIT
    ):
        return f"a tile of a {rows} by {columns} matrix would need 64-bit offsets"
    return batches.refusal(operands, options)


def drawback(operands: Operands, options: Options) -> str | None:
    if operands.a.dtype.itemsize == 1 or options.indexed:
        return None
    vectors, terms = batches.vector_count(operands), operands.x.shape[-1]
    # In these two cases a block has little to do, and XLA's sums are short enough for the bound.
    matrices = math.prod(operands.a.shape[:-2])
    if vectors == 1 and matrices >= 256 and operands.a.size <= 2**13 * matrices:
        return "XLA is faster for many small matrices"
    is_short = terms < (96 if options.transpose else 256)
    if vectors > 1 and is_short and operands.a.dtype == operands.x.dtype:
        return f"XLA is faster for several vectors of {terms} elements"
    # With 16 vectors, cuBLAS took 76 us to our 92, and 59 us to our 170 when transposed.
    most = 4 if options.transpose else 8
    if operands.a.dtype == jnp.float32 and vectors > most:
        return f"XLA is faster for more than {most} float32 vectors"
    return None


run = functools.partial(batches.run_flat, contract)
