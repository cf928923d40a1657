"""The quantize primitive. The API refuses derivatives before they reach it."""

from jaxops._core.equation import Definition
from jaxops._core.mosaic.kernel import pallas_kernel
from jaxops._core.primitive import Op
from jaxops._ops.quantize import ffi, reference, sharding

quantize_p = Op(
    Definition(
        "quantize",
        reference.quantize,
        sharding.axes,
        sharding.on_shard,
        {"pallas": pallas_kernel("jaxops._ops.quantize.pallas"), "ffi": ffi.kernel},
    )
)
