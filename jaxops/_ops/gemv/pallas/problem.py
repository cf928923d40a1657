"""What a plan for the gemv kernel depends on."""

import dataclasses
import math

import jax.numpy as jnp

from jaxops._core.blocks import block_sizes
from jaxops._core.chip import Chip
from jaxops._core.dtypes import E8M0, DType
from jaxops._core.formats import E4M3, FORMATS
from jaxops._core.mosaic.plans import ALLOCATION_BYTES
from jaxops._core.mosaic.split_k import Reduction
from jaxops._core.shapes import Shape, round_up
from jaxops._ops.gemv.signature import Operands, Options

_LARGE_BYTES_PER_MULTIPROCESSOR = 2**16
# Resident vectors are padded to a multiple of this, which is the longest step of a pipeline.
RESIDENT_CHUNK = 1024


@dataclasses.dataclass(frozen=True)
class Problem(Reduction):
    x_dtype: DType
    scale_dtype: DType | None
    block: tuple[int, int]
    """The rows and columns of the matrix that share a scale."""
    has_tensor_scale: bool = False
    zero_point_dtype: DType | None = None
    has_resident_vectors: bool = False
    """Whether a block holds the whole vectors in shared memory, where a norm has put them."""

    @staticmethod
    def of(operands: Operands, options: Options, matrices: int, vectors: int) -> "Problem":
        shape = options.matrix_shape(operands.a)
        scale_dtype = None if operands.scale is None else operands.scale.dtype
        return Problem(
            matrices=matrices,
            vectors=vectors,
            outputs=shape[-1 if options.transpose else -2],
            terms=operands.x.shape[-1],
            transposed=options.transpose,
            a_dtype=options.code_type or operands.a.dtype,
            x_dtype=operands.x.dtype,
            scale_dtype=options.scale_type if scale_dtype == jnp.uint8 else scale_dtype,
            block=block_sizes(options.block, shape),
            has_tensor_scale=operands.tensor_scale is not None,
            zero_point_dtype=None if operands.zero_point is None else operands.zero_point.dtype,
        )

    def is_large(self, chip: Chip) -> bool:
        """Whether every multiprocessor gets enough of it to fill a pipeline."""
        return self.size_in_bytes >= _LARGE_BYTES_PER_MULTIPROCESSOR * chip.multiprocessors

    @property
    def resident_shape(self) -> Shape:
        """Eight more elements keep the vectors in different banks."""
        return self.vectors, round_up(self.terms, RESIDENT_CHUNK) + 8

    @property
    def resident_bytes(self) -> int:
        size = math.prod(self.resident_shape) * self.x_dtype.itemsize
        return round_up(size, ALLOCATION_BYTES) if self.has_resident_vectors else 0

    @property
    def is_narrow(self) -> bool:
        return self.a_dtype in FORMATS

    @property
    def per_word(self) -> int:
        return FORMATS[self.a_dtype].per_word if self.is_narrow else 1

    @property
    def word_dtype(self) -> DType:
        return FORMATS[self.a_dtype].storage_dtype if self.is_narrow else self.a_dtype

    @property
    def has_exact_products(self) -> bool:
        """Whether the vectors have 16 bits, and their dtype holds the matrix's values."""
        if self.a_dtype == jnp.float4_e2m1fn:
            # It is decoded to bfloat16 only.
            return self.x_dtype == jnp.bfloat16
        is_16_bit = self.x_dtype in (jnp.bfloat16, jnp.float16)
        return is_16_bit and (self.is_narrow or self.a_dtype == self.x_dtype)

    @property
    def has_short_scaled_values(self) -> bool:
        """Eight bits hold any narrow value times a power of two, and an e2m1 times an e4m3."""
        return self.scale_dtype in (E8M0, E4M3)

    @property
    def has_exact_scaled_values(self) -> bool:
        return self.has_short_scaled_values and self.x_dtype == jnp.bfloat16

    @property
    def all_outputs(self) -> int:
        """Those of one vector, over all matrices."""
        return self.matrices * self.outputs

    @property
    def has_wider_vectors(self) -> bool:
        """Then the loads of the vectors, from the L1 cache, can outweigh those of the matrix."""
        return self.x_dtype == jnp.float32 and self.a_dtype != jnp.float32

    @property
    def unscaled_sums_can_overflow(self) -> bool:
        """Whether a sum of codes times the vectors can leave float32's range before its scale."""
        return self.scale_dtype is not None and self.x_dtype in (jnp.float32, jnp.bfloat16)

    @property
    def block_terms(self) -> int:
        return self.block[not self.transposed]

    @property
    def block_outputs(self) -> int:
        return self.block[self.transposed]

    @property
    def scales_vary_with_terms(self) -> bool:
        return self.block_terms < self.terms
