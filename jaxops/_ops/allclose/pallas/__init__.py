"""Which allclose calls the kernel serves."""

from jaxops._ops.allclose.batches import refusal
from jaxops._ops.allclose.pallas.kernel import run
from jaxops._ops.allclose.signature import Operands, Options

__all__ = ["drawback", "refusal", "run"]


def drawback(operands: Operands, options: Options) -> str | None:
    return None
