"""Host memory that becomes a JAX array without a copy, where the device is the CPU."""

import math

import numpy as np

from jaxops._core.dtypes import DType
from jaxops._core.shapes import Shape

# `jax.device_put` copies any other array, and keeps the original alive for a while after that.
_ALIGNMENT = 64


def aligned_empty(shape: Shape, dtype: DType) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    octets = np.empty(size + _ALIGNMENT, np.uint8)
    start = -octets.ctypes.data % _ALIGNMENT
    return octets[start : start + size].view(dtype).reshape(shape)
