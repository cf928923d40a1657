"""The allclose primitive."""

from typing import Any

from jaxops._core.choice import Implementation
from jaxops._core.mosaic.kernel import pallas_kernel
from jaxops._core.primitive import Op
from jaxops._ops.allclose import ffi, reference
from jaxops._ops.allclose.signature import Operands, Options

allclose_p = Op(
    "allclose",
    reference.allclose,
    {"pallas": pallas_kernel("jaxops._ops.allclose.pallas"), "ffi": ffi.kernel},
)


@allclose_p.define_jvp
def _jvp(
    operands: Operands, _: Operands, options: Options, implementation: Implementation | None
) -> Any:
    return allclose_p(operands, options, implementation), [None]
