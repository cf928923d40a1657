"""Flax NNX models on jaxops's kernels. It needs the `flax` extra."""

from jaxops.nnx._convert import QuantizedWeight, convert
from jaxops.nnx._norm import RMSNorm

__all__ = ["QuantizedWeight", "RMSNorm", "convert"]
