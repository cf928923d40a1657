"""Which calls with neighbours the norm's kernels serve."""

import jax

from jaxops._ops.rms_norm import rows
from jaxops._ops.rms_norm.pallas import backward, forward
from jaxops._ops.rms_norm.pallas.limits import offsets_refusal
from jaxops._ops.rms_norm.signature import FusedOperands, FusedOptions

# A block holds a tile of each in registers. With four of float32, rows of 8,192 start to spill.
_MOST_WHOLE_ARRAYS = 5


def refusal(operands: FusedOperands, options: FusedOptions) -> str | None:
    if reason := offsets_refusal(operands, options.norm) or rows.fused_refusal(operands, options):
        return reason
    row_count = operands.x.size // rows.row_length(operands, options.norm)
    whole = sum(each.shape == operands.x.shape for each in operands.arrays)
    if whole > _MOST_WHOLE_ARRAYS and row_count > 1:
        return f"it reads at most {_MOST_WHOLE_ARRAYS} arrays of the norm's size"
    return None if options.direction is None else backward.neighbours_refusal(operands, options)


def drawback(operands: FusedOperands, options: FusedOptions) -> str | None:
    if options.rearranged_by:
        return f"XLA fuses the reference with the {options.rearranged_by} after it"
    return None


def run(operands: FusedOperands, options: FusedOptions) -> list[jax.Array]:
    return (forward if options.direction is None else backward).run_fused(operands, options)
