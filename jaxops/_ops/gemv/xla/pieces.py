"""A float32 product on the tensor cores, from the bfloat16 pieces that add up to each operand.

Each piece is at most 2^-8 of the one before it. So six of the nine products matter, and only that
of the two leading pieces needs short chains.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.chip import Chip
from jaxops._core.dtypes import DType, widen
from jaxops._core.shapes import ceil_div, is_static, round_up
from jaxops._ops.gemv.batches import vector_count
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.xla import dots, sums

_PIECES = {"bfloat16": 1, "float16": 2}
_MOST_PIECES = 3
# Magnified this much, even a subnormal has pieces that are normal numbers.
_MAGNIFICATION = 2.0**24
# The small products share a chain. At this length its error is about a tenth of the bound.
_STEP_TERMS = 4096

# Six products and their sums need tensor cores that are this much faster than multiply-adds.
_LEAST_SPEEDUP = 12
# An operand's pieces are written to memory, which pays if each element is used this often.
_LEAST_USES = 256
# So are the small products, which pays if their sums are this long.
_LEAST_TERMS = 2048
# The host must wait to learn whether the result is finite, which cost about 65 us on an H200. This
# many multiply-adds take it 350 us.
_LEAST_WORK = 2**33


def are_faster(operands: Operands, options: Options, dtype: DType, chip: Chip) -> bool:
    """Whether `product` beats float32 multiply-adds in chunks."""
    a, x = operands.a, operands.x
    is_16_bit = a.dtype == x.dtype != jnp.float32
    if dtype != jnp.float32 or is_16_bit or not is_static((*a.shape, *x.shape)):
        return False
    outputs = options.matrix_shape(a)[dots.matrix_axes(options)[0]]
    uses = [n for each, n in ((a, vector_count(operands)), (x, outputs)) if _count(each) > 1]
    work = sums.result_size(operands, options) * x.shape[-1]
    is_large = min(uses) >= _LEAST_USES and x.shape[-1] >= _LEAST_TERMS and work >= _LEAST_WORK
    return is_large and chip.mma_speedup >= _LEAST_SPEEDUP


def product(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    """Results from infinities, or from numbers too large to magnify, are NaN or infinite."""
    magnified = sums.in_steps(_multiply, operands, options, dtype, _step_terms(operands, options))
    return magnified * _MAGNIFICATION ** -sum(_count(each) > 1 for each in (operands.a, operands.x))


def _step_terms(operands: Operands, options: Options) -> int:
    """The pieces of a quarter of a quantised matrix are smaller than its 16-bit form."""
    if not options.is_narrow(operands.a):
        return _STEP_TERMS
    return min(_STEP_TERMS, round_up(ceil_div(operands.x.shape[-1], 4), sums.CHUNK_TERMS))


def _multiply(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    # Without the barrier, XLA splits an operand again for each of its products.
    of_a, of_x = lax.optimization_barrier((_split(a), _split(x)))
    plain = Options(options.transpose, conjugate=False, out_dtype=dtype)
    leading = sums.in_chunks(Operands(of_a[0], of_x[0]), plain, dtype)
    # Each piece of the matrix, with the pieces of the vectors that it has yet to meet.
    small = list(zip(of_a, (of_x[1:], of_x[:2], of_x[:1]), strict=False))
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
    rest = widen(array, jnp.float32) * _MAGNIFICATION
    pieces = []
    for _ in range(_count(array)):
        # XLA would drop a cast to bfloat16 and back.
        piece = lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
        pieces.append(piece.astype(jnp.bfloat16))
        rest -= piece
    return pieces
