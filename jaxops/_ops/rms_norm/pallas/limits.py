"""The rows that neither of the norm's kernels can serve."""

from jaxops._core.mosaic.plans import INT32_LIMIT
from jaxops._core.mosaic.rows.tile_plan import SEGMENT_ELEMENTS
from jaxops._ops.rms_norm import rows
from jaxops._ops.rms_norm.signature import BackwardOperands, FusedOperands, Operands, Options


def offsets_refusal(
    operands: Operands | BackwardOperands | FusedOperands, norm: Options
) -> str | None:
    """Mosaic's offsets within a tile are 32-bit, and a tile of strided rows reaches far."""
    segment = min(rows.row_length(operands, norm), SEGMENT_ELEMENTS)
    if segment * rows.row_stride(operands, norm) >= INT32_LIMIT:
        return "a tile would need 64-bit offsets"
    return None
