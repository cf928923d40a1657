"""What a plan for the gemv kernel depends on."""

import dataclasses

import jax.numpy as jnp

from jaxops._core.dtypes import DType
from jaxops._core.formats import FORMATS
from jaxops._core.mosaic.split_k import Reduction


@dataclasses.dataclass(frozen=True)
class Problem(Reduction):
    x_dtype: DType
    scale_dtype: DType | None
    block: tuple[int, int]
    """The rows and columns of the matrix that share a scale."""
    has_tensor_scale: bool = False

    @property
    def is_narrow(self) -> bool:
        return self.a_dtype in FORMATS

    @property
    def per_word(self) -> int:
        return FORMATS[self.a_dtype].per_word if self.is_narrow else 1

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
    def scales_vary_with_terms(self) -> bool:
        return self.block_terms < self.terms
