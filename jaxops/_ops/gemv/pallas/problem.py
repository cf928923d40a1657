"""What a plan for the contraction kernel depends on."""

import dataclasses

import numpy as np

from jaxops._core.dtypes import DType


@dataclasses.dataclass(frozen=True)
class Problem:
    matrices: int
    vectors: int
    outputs: int
    terms: int
    transposed: bool
    a_dtype: DType
    x_dtype: DType | None
    scale_dtype: DType | None
    block: tuple[int, int]

    @property
    def size_in_bytes(self) -> int:
        return self.matrices * self.outputs * self.terms * self.a_dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return (self.outputs if self.transposed else self.terms) * self.a_dtype.itemsize

    @property
    def has_wider_vectors(self) -> bool:
        """Then the loads of the vectors, from the L1 cache, can outweigh those of the matrix."""
        return self.x_dtype == np.float32 and self.a_dtype != np.float32

    @property
    def block_terms(self) -> int:
        return self.block[not self.transposed]

    @property
    def scales_vary_with_terms(self) -> bool:
        return self.block_terms < self.terms
