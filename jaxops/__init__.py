"""RMSNorm, matrix-vector products and allclose for JAX, at the speed of memory."""

from jaxops import testing
from jaxops._core.explain import explain
from jaxops._ops.allclose.api import allclose
from jaxops._ops.gemv.api import gemv
from jaxops._ops.rms_norm.api import add_rms_norm, rms_norm

__all__ = ["add_rms_norm", "allclose", "explain", "gemv", "rms_norm", "testing"]
