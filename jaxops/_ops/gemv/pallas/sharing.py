"""How many blocks share the terms of one tile of outputs."""

import dataclasses
import math

from jaxops._core.chip import target_chip
from jaxops._core.mosaic.occupancy import SHARED_BYTES, resident_teams
from jaxops._core.mosaic.team import LARGEST_TEAM, mailbox_bytes
from jaxops._core.shapes import ceil_div
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.pallas.work import Product

# Longer float32 chains would break the error bound.
MOST_STEPS = 32
# Measured on an H100. Only their ratios matter.
BYTES_PER_MICROSECOND_EACH = 24_000
STEP_MICROSECONDS = 0.8
STEP_BYTES = 2**14
TEAM_MICROSECONDS = 0.5
LAUNCH_MICROSECONDS = 1.8


@dataclasses.dataclass(frozen=True)
class Plan:
    product: Product
    tile_outputs: int
    step_terms: int
    team_size: int = 1
    """Blocks of a cluster that share the terms of one tile."""
    splits: int = 1
    """Teams that share the terms of one tile. A second launch adds up their sums."""


def share_terms(problem: Problem, alone: Plan, tile_registers: int) -> Plan:
    """Picks the team size and the splits by a model of waves of blocks.

    A wave that is too thin to saturate the memory is bound by latency, so blocks should either
    all be resident at once, or be short.
    """
    tiles = problem.matrices * ceil_div(problem.outputs, alone.tile_outputs)
    steps = max(1, problem.terms // alone.step_terms)
    registers = tile_registers + 40
    bytes_per_microsecond = BYTES_PER_MICROSECOND_EACH * target_chip().multiprocessors
    step_bytes = alone.tile_outputs * alone.step_terms * problem.a_dtype.itemsize
    # Large steps take longer, and so do those made of two-byte loads.
    step_microseconds = (
        STEP_MICROSECONDS * max(1, step_bytes / STEP_BYTES) * (2 if problem.row_bytes % 4 else 1)
    )

    def microseconds(sharing: tuple[int, int]) -> float:
        team_size, splits = sharing
        own_steps = ceil_div(steps, team_size * splits)
        resident = resident_teams(registers, team_size)
        waves, rest = divmod(tiles * splits, resident)

        def wave(teams: int) -> float:
            streaming = teams * steps / splits * step_bytes / bytes_per_microsecond
            waiting = own_steps * step_microseconds
            # The two limits overlap, but not fully when they are close.
            return (streaming**3 + waiting**3) ** (1 / 3) + (team_size > 1) * TEAM_MICROSECONDS

        partial_bytes = 8 * splits * problem.matrices * problem.vectors * problem.outputs
        second_launch = LAUNCH_MICROSECONDS + partial_bytes / bytes_per_microsecond
        return waves * wave(resident) + (rest > 0) * wave(rest) + (splits > 1) * second_launch

    splits = {resident_teams(registers) // tiles, ceil_div(steps, MOST_STEPS), ceil_div(steps, 4)}
    # The mailboxes leave room for three blocks on a multiprocessor.
    candidates = [
        (size, 1)
        for size in range(1, LARGEST_TEAM + 1)
        if 3 * mailbox_bytes(size, (problem.vectors, alone.tile_outputs)) <= SHARED_BYTES
    ]
    candidates += [(1, min(count, steps)) for count in sorted(splits) if count > 1]
    team_size, chosen_splits = min(
        (each for each in candidates if math.prod(each) <= steps <= math.prod(each) * MOST_STEPS),
        key=microseconds,
    )
    return dataclasses.replace(alone, team_size=team_size, splits=chosen_splits)
