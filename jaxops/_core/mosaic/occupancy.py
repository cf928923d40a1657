"""How many blocks the chip runs at once."""

from jaxops._core.chip import target_chip
from jaxops._core.mosaic.layout import THREADS
from jaxops._core.shapes import round_up

MOST_REGISTERS = 255
# The shared memory of a multiprocessor that blocks may use.
SHARED_BYTES = 227 * 2**10
_REGISTER_FILE = 65536
_MOST_BLOCKS = 16


def fitting_teams(team_size: int, blocks_each: int = 1) -> int:
    """The teams that fit when every multiprocessor holds `blocks_each` blocks."""
    multiprocessors = target_chip().multiprocessors
    # A cluster lies within one group of multiprocessors, and large ones leave gaps.
    usable = multiprocessors if team_size <= 2 else multiprocessors * 10 // 11
    return max(1, usable * blocks_each // team_size)


def resident_teams(registers: int, team_size: int = 1) -> int:
    """The teams that fit when each thread uses `registers`."""
    allocated = round_up(min(registers, MOST_REGISTERS), 8) * THREADS
    return fitting_teams(team_size, min(_MOST_BLOCKS, _REGISTER_FILE // allocated))
