"""Which quantize calls the kernels serve, and which kernel each gets."""

import jax

from jaxops._core.chip import target_chip
from jaxops._core.mosaic.plans import INT32_LIMIT
from jaxops._core.mosaic.rows.tile_plan import ONE_ARRAY, longest_whole_row
from jaxops._ops.quantize.pallas import by_rows, encode
from jaxops._ops.quantize.routes import quantize_by
from jaxops._ops.quantize.signature import Operands, Options


def refusal(operands: Operands, options: Options) -> str | None:
    if max(operands.x.shape[-2:]) >= INT32_LIMIT:
        return "an axis has 2^31 elements or more"
    return None


def drawback(operands: Operands, options: Options) -> str | None:
    return None


def run(operands: Operands, options: Options) -> list[jax.Array]:
    longest = longest_whole_row(ONE_ARRAY, target_chip())
    return quantize_by(
        operands, options, by_rows=by_rows.run, longest_row=longest, encode=encode.run
    )
