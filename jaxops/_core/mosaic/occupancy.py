"""How many blocks a chip runs at once."""

from jaxops._core.chip import Chip
from jaxops._core.mosaic.threads import THREADS
from jaxops._core.shapes import round_up

# These are the same on every chip since Ampere.
MOST_REGISTERS = 255
_REGISTER_FILE = 65536
_REGISTER_ALLOCATION_UNIT = 8
_RESERVED_BYTES_PER_BLOCK = 1024


def resident_clusters(chip: Chip, cluster_size: int, blocks_per_multiprocessor: int = 1) -> int:
    """The clusters that run at once. A lone block counts as a cluster of one."""
    usable = chip.multiprocessors
    if cluster_size > 2:
        # A cluster lies within one GPC, so large ones leave gaps: 12 of an H100's 132.
        usable = usable * 10 // 11
    return max(1, usable * blocks_per_multiprocessor // cluster_size)


def blocks_per_multiprocessor(chip: Chip, registers: int, shared_memory_bytes: int = 0) -> int:
    """The blocks that fit when each thread uses this many registers."""
    allocated = round_up(min(registers, MOST_REGISTERS), _REGISTER_ALLOCATION_UNIT)
    threads = min(chip.threads_per_multiprocessor, _REGISTER_FILE // allocated)
    capacity = chip.shared_memory_bytes + _RESERVED_BYTES_PER_BLOCK
    return min(threads // THREADS, capacity // (shared_memory_bytes + _RESERVED_BYTES_PER_BLOCK))
