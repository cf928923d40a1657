"""Which gemv calls the kernel serves."""

import math

import jax

from jaxops._core.chip import target_chip
from jaxops._core.mosaic.column_tile import TALLEST_USUAL_TILE
from jaxops._core.mosaic.plans import INT32_LIMIT
from jaxops._ops.gemv import batches
from jaxops._ops.gemv.pallas import experts, kernel
from jaxops._ops.gemv.pallas.decoding_wgmma_plan import MOST_WGMMA_VECTORS, most_wgmma_vectors
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.prefill import gpu_drawback
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options

# From this many matrices, of at most this many elements, a block has too little to do.
_MANY_MATRICES = 256
_SMALL_MATRIX_ELEMENTS = 2**13
# The same holds for several vectors shorter than this, by whether the matrix is transposed.
_SHORT_VECTOR = {False: 256, True: 96}


def most_vectors(operands: Operands, options: Options) -> int:
    """Those of one pass over the matrix."""
    return most_wgmma_vectors(Problem.of(operands, options, 1, 1), target_chip()) or MOST_VECTORS


def refusal(operands: Operands, options: Options) -> str | None:
    per_pass = most_vectors(operands, options)
    vectors = min(per_pass, batches.vector_count(operands))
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
    # The reference sums a float32 result in chunks, which costs far more than passes of wgmma do.
    limit = batches.vector_count(operands) if per_pass > MOST_VECTORS else MOST_VECTORS
    return batches.refusal(operands, options, limit)


def drawback(operands: Operands, options: Options) -> str | None:
    a, x = operands.a, operands.x
    if reason := gpu_drawback(operands, options, most_vectors(operands, options)):
        return reason
    vectors, terms, matrices = batches.vector_count(operands), x.shape[-1], math.prod(a.shape[:-2])
    if options.is_narrow(a) or (options.indexed and vectors <= MOST_WGMMA_VECTORS):
        return None
    is_many_small = matrices >= _MANY_MATRICES and a.size <= _SMALL_MATRIX_ELEMENTS * matrices
    if vectors == 1 and is_many_small:
        return "XLA is faster for many small matrices"
    if vectors > 1 and terms < _SHORT_VECTOR[options.transpose] and a.dtype == x.dtype:
        return f"XLA is faster for several vectors of {terms} elements"
    result_dtype = options.rounded_to or options.out_dtype
    if vectors > MOST_VECTORS and result_dtype.itemsize == 2:
        return f"XLA is faster for more than {MOST_VECTORS} vectors with a 16-bit result"
    return None


def run(operands: Operands, options: Options) -> list[jax.Array]:
    per_pass = most_vectors(operands, options)

    def run_flat(flat: Operands, options: Options) -> jax.Array:
        if experts.saves_time(flat, options):
            return experts.run_grouped(flat, options, per_pass)
        return kernel.run(flat, options)

    return batches.run_flat(run_flat, operands, options, per_pass)
