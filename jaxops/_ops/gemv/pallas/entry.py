"""Which gemv calls the kernel serves."""

import functools
import math

import jax.numpy as jnp

from jaxops._core.mosaic.column_tile import TALLEST_USUAL_TILE
from jaxops._core.mosaic.plans import INT32_LIMIT
from jaxops._ops.gemv import batches
from jaxops._ops.gemv.pallas import kernel
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options

# From this many matrices, of at most this many elements, a block has too little to do.
_MANY_MATRICES = 256
_SMALL_MATRIX_ELEMENTS = 2**13
# The same holds for several vectors shorter than this, by whether the matrix is transposed.
_SHORT_VECTOR = {False: 256, True: 96}
# With 16 float32 vectors, cuBLAS took 76 us to our 92, and 59 us to our 170 when transposed.
_MOST_FLOAT32_VECTORS = {False: 8, True: 4}


def refusal(operands: Operands, options: Options) -> str | None:
    vectors = min(MOST_VECTORS, batches.vector_count(operands))
    rows, columns = options.matrix_shape(operands.a)[-2:]
    tile_reach = min(rows, TALLEST_USUAL_TILE) * columns
    if max(tile_reach, vectors * columns, vectors * rows) >= INT32_LIMIT:
        return f"a tile of a {rows} by {columns} matrix would need 64-bit offsets"
    if (
        options.transpose
        and operands.tensor_scale is not None
        and operands.tensor_scale.shape[-2] > 1
    ):
        return "the tensor scale varies along the terms"
    return batches.refusal(operands, options)


def drawback(operands: Operands, options: Options) -> str | None:
    """In these cases XLA's sums are short enough for the bound."""
    a, x = operands.a, operands.x
    if options.is_narrow(a) or options.indexed:
        return None
    vectors, terms, matrices = batches.vector_count(operands), x.shape[-1], math.prod(a.shape[:-2])
    is_many_small = matrices >= _MANY_MATRICES and a.size <= _SMALL_MATRIX_ELEMENTS * matrices
    if vectors == 1 and is_many_small:
        return "XLA is faster for many small matrices"
    if vectors > 1 and terms < _SHORT_VECTOR[options.transpose] and a.dtype == x.dtype:
        return f"XLA is faster for several vectors of {terms} elements"
    most = _MOST_FLOAT32_VECTORS[options.transpose]
    if a.dtype == jnp.float32 and vectors > most:
        return f"XLA is faster for more than {most} float32 vectors"
    return None


run = functools.partial(batches.run_flat, kernel.run)
