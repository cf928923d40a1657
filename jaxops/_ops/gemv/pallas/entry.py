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
    # With 16 vectors, cuBLAS took 76 us to our 92, and 59 us to our 170 when transposed.
    most = 4 if options.transpose else 8
    is_plain_float32 = operands.a.dtype == jnp.float32 and not options.indexed
    if is_plain_float32 and batches.vector_count(operands) > most:
        return f"XLA is faster for more than {most} float32 vectors"
    # These took 3.3 us to XLA's 2.1 with 68 rows, and 1.9 us to its 2.4 with 112.
    is_short = options.transpose and math.prod(operands.a.shape[:-1]) < 96
    if is_short and operands.a.dtype.itemsize > 1 and batches.vector_count(operands) > 1:
        return "XLA is faster for several vectors against so few rows"
    return None


run = functools.partial(batches.run_flat, contract)
