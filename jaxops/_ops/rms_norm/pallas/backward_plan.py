"""Tile, occupancy and prefetching for the backward kernel."""

import dataclasses

from jaxops._core.mosaic.layout import LONGEST_SUMMED_RUN, VECTOR_BYTES
from jaxops._core.mosaic.occupancy import MOST_REGISTERS, resident_teams
from jaxops._core.shapes import ceil_div
from jaxops._ops.rms_norm.pallas.row_sums import RowSums
from jaxops._ops.rms_norm.pallas.tile import RowTile
from jaxops._ops.rms_norm.pallas.tile_plan import Capacity
from jaxops._ops.rms_norm.signature import BackwardOperands, BackwardOptions

CAPACITY = Capacity(
    alone=5120,
    in_team=8192,
    in_team_side_by_side=4608,
    longest_run=LONGEST_SUMMED_RUN,
    wanted_blocks=64,
)
# Longer float32 chains would break the bound on the weight gradient.
LONGEST_CHAIN = 64


@dataclasses.dataclass(frozen=True)
class Plan:
    tile: RowTile
    registers: int
    """An estimate, for each thread."""
    loads_ahead: bool
    """Whether a worker loads its next tile before it works on the current one."""
    l2_lookahead: tuple[int, ...]
    """How many steps ahead x, and then dy, are fetched into L2, if they are."""

    def worker_count(self, groups: int, steps: int) -> int:
        """Whole waves of resident workers, as few as the limit on chains allows."""
        # A second step costs less than the launch that would add up two workers' sums.
        if steps <= 2:
            return 1
        resident = resident_teams(max(self.registers, 128), self.tile.team_size)
        wave = max(1, resident // (groups * self.tile.parts))
        return min(steps, wave * ceil_div(steps, wave * LONGEST_CHAIN))


def plan(operands: BackwardOperands, options: BackwardOptions, tile: RowTile) -> Plan:
    streams = [each for each in (operands.x, operands.dy, operands.dsum) if each is not None]
    stream_registers = (
        tile.thread_elements * sum(max(s.dtype.itemsize, 4 // tile.run) for s in streams) // 4
    )
    sums = len(options.parameter_dtypes) / (tile.run if RowSums(tile).is_narrowed else 1)
    live_arrays = 3.5 + (operands.dsum is not None) / 2 + sums
    registers = 20 + int(tile.thread_elements * live_arrays)

    # In a pair, a third resident block hides the exchanges better than loading ahead does.
    loads_ahead = registers + stream_registers <= MOST_REGISTERS and tile.team_size != 2
    aligned = not tile.width and all(
        tile.length * each.dtype.itemsize % VECTOR_BYTES == 0 for each in streams
    )
    l2_lookahead: tuple[int, ...] = ()
    if aligned and tile.height == 1 and not loads_ahead:
        # Fetching dy as well was 6% slower.
        l2_lookahead = (1,)
    elif aligned and tile.team_size > 1:
        l2_lookahead = (2, 2)
    return Plan(tile, registers + loads_ahead * stream_registers, loads_ahead, l2_lookahead)
