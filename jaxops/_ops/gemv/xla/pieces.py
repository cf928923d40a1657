"""A float32 product on the tensor cores, from the bfloat16 pieces that add up to each operand.

Each piece is at most 2^-8 of the one before it. So six of the nine products matter, and only that
of the two leading pieces needs short chains.
"""

from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.chip import Chip, target_chip
from jaxops._core.dtypes import DType, widen
from jaxops._core.shapes import ceil_div, is_static, round_up
from jaxops._ops.gemv.batches import batch_shape, vector_count
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.xla import dots, sums

_PIECES = {"bfloat16": 1, "float16": 2}
_MOST_PIECES = 3
# Below this, the last piece would lose bits among bfloat16's subnormals.
_SMALLEST_SPLIT = 2.0**-110
# The small products share a chain. At this length its error is about a tenth of the bound.
_MOST_STEP_TERMS = 4096
# A step's pieces and sums take at most this multiple of the operands' and the result's memory.
_MEMORY_FACTOR = 3

# Six products and their sums need tensor cores that are this much faster than multiply-adds.
_LEAST_SPEEDUP = 12
# An operand's pieces are written to memory, which pays if each element is used this often.
_LEAST_USES = 192
# On an H100, this many multiply-adds take about 90 us, which pays for the extra launches.
_LEAST_WORK = 2**31


def tensor_core_chunk_terms(dtype: DType) -> int:
    """Tensor cores add 16 terms at a time, but cut each off below the sum's last bits.

    On an H100, 512 equal float16 terms were off by 1.41 times the bound, and 256 by 0.66. The
    shorter products of bfloat16 lose nothing. Older chips, which were not measured, get half.
    """
    terms = 512 if dtype == jnp.bfloat16 else 256
    return terms if target_chip().compute_capability >= (9, 0) else terms // 2


def are_faster(operands: Operands, options: Options, dtype: DType, chip: Chip) -> bool:
    """Whether `product` beats float32 multiply-adds in chunks."""
    a, x = operands.a, operands.x
    is_16_bit = a.dtype == x.dtype != jnp.float32
    if dtype != jnp.float32 or is_16_bit or not is_static((*a.shape, *x.shape)):
        return False
    outputs = options.matrix_shape(a)[dots.matrix_axes(options)[0]]
    uses = [n for each, n in ((a, vector_count(operands)), (x, outputs)) if _count(each) > 1]
    work = prod(batch_shape(operands, options)) * outputs * x.shape[-1]
    return chip.mma_speedup >= _LEAST_SPEEDUP and min(uses) >= _LEAST_USES and work >= _LEAST_WORK


def product(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    """Where an operand has an element that cannot be split, the results are not finite."""
    return sums.in_steps(_multiply, operands, options, dtype, _step_terms(operands, options))


def _step_terms(operands: Operands, options: Options) -> int:
    shape, x = options.matrix_shape(operands.a), operands.x
    terms, chunk = x.shape[-1], tensor_core_chunk_terms(jnp.dtype(jnp.bfloat16))
    result_bytes = 4 * prod(batch_shape(operands, options)) * shape[dots.matrix_axes(options)[0]]
    piece_bytes = 2 * _MOST_PIECES * (prod(shape) * (_count(operands.a) > 1) + x.size)
    stored_bytes = piece_bytes + ceil_div(terms, chunk) * result_bytes
    steps = max(
        ceil_div(stored_bytes, _MEMORY_FACTOR * (operands.a.nbytes + x.nbytes + result_bytes)),
        ceil_div(terms, _MOST_STEP_TERMS),
    )
    return round_up(ceil_div(terms, steps), chunk)


def _multiply(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    chunk = tensor_core_chunk_terms(jnp.dtype(jnp.bfloat16))
    # Without the barrier, XLA splits an operand again for each of its products.
    of_a, of_x = lax.optimization_barrier((_split(a), _split(x)))
    leading = sums.in_chunks(dots.dot, of_a[0], of_x[0], options, dtype, chunk)
    # Each piece of the matrix, with the pieces of the vectors that it has yet to meet.
    small = [(piece, of_x[order == 0 : _MOST_PIECES - order]) for order, piece in enumerate(of_a)]
    if a.size + x.size < leading.size:
        # Copying the pieces into one longer product moves fewer bytes than storing each result.
        a_pieces = [piece for piece, partners in small for _ in partners]
        x_pieces = [partner for _, partners in small for partner in partners]
        joined = jnp.concatenate(a_pieces, dots.matrix_axes(options)[1])
        small = [(joined, [jnp.concatenate(x_pieces, -1)])]
    return leading + sum(
        dots.dot(piece[None], jnp.stack(partners), options, dtype).sum(0)
        for piece, partners in small
        if partners
    )


def _count(array: jax.Array) -> int:
    return _PIECES.get(array.dtype.name, _MOST_PIECES)


def _split(array: jax.Array) -> list[jax.Array]:
    if _count(array) == 1:
        return [array]
    rest = widen(array, jnp.float32)
    rest = jnp.where((jnp.abs(rest) < _SMALLEST_SPLIT) & (rest != 0), jnp.nan, rest)
    pieces = []
    for _ in range(_count(array)):
        # XLA would drop a cast to bfloat16 and back.
        piece = lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
        pieces.append(piece.astype(jnp.bfloat16))
        rest -= piece
    return pieces
