"""The quantize primitive. The API refuses derivatives before they reach it."""

from jaxops._core.mosaic.kernel import pallas_kernel
from jaxops._core.primitive import Op
from jaxops._ops.quantize import ffi, reference

quantize_p = Op(
    "quantize",
    reference.quantize,
    {"pallas": pallas_kernel("jaxops._ops.quantize.pallas"), "ffi": ffi.kernel},
)
