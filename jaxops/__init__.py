"""RMSNorm, matrix-vector products and allclose for JAX, at the speed of memory."""

from jaxops import testing
from jaxops._core import ffi_library as _ffi_library
from jaxops._core import flax_serialization as _flax_serialization
from jaxops._core.chip import target
from jaxops._core.explain import explain
from jaxops._core.quantized import Quantized
from jaxops._core.recipes import Fp8, Int4, Int8, Mxfp4, Nvfp4
from jaxops._files.load import load_safetensors
from jaxops._files.save import save_safetensors
from jaxops._fuse.api import fuse
from jaxops._ops.allclose.api import allclose
from jaxops._ops.gemv.api import gemv
from jaxops._ops.quantize.api import quantize
from jaxops._ops.rms_norm.api import add_rms_norm, rms_norm

__all__ = [
    "Fp8",
    "Int4",
    "Int8",
    "Mxfp4",
    "Nvfp4",
    "Quantized",
    "add_rms_norm",
    "allclose",
    "explain",
    "fuse",
    "gemv",
    "load_safetensors",
    "quantize",
    "rms_norm",
    "save_safetensors",
    "target",
    "testing",
]

_ffi_library.register_handlers()
_flax_serialization.register()
