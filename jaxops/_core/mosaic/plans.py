"""What all plans share: the launch that they describe, their checks, and a way to override them.

A planner is a pure function `plan(problem, chip)`. Its result is a frozen dataclass that checks
itself when it is made, so `dataclasses.replace` cannot give an invalid plan either.
"""

import dataclasses
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from jaxops._core.chip import Chip, target_chip
from jaxops._core.shapes import Shape, round_up

INT32_LIMIT = 2**31
# Mosaic rounds each allocation of shared memory up to this.
ALLOCATION_BYTES = 1024
_CLUSTER_BARRIER_BYTES = 16
# Mosaic's own, for sums across warps.
_REDUCTION_SCRATCH_BYTES = 2048

_override = jax.make_user_context(None)


class InvalidPlan(ValueError):
    """A plan breaks one of its invariants."""


def require(holds: object, invariant: str) -> None:
    if not holds:
        raise InvalidPlan(f"A plan is valid only if {invariant}.")


def override_plans(edit: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Kernels that are lowered inside run `edit(plan)` in place of each plan."""
    return _override(edit)


def choose_plan[Problem, Plan](planner: Callable[[Problem, Chip], Plan], problem: Problem) -> Plan:
    """The plan that a kernel runs."""
    plan = planner(problem, target_chip())
    return _override.value(plan) if _override.value else plan


@dataclasses.dataclass(frozen=True)
class LaunchConfig:
    """A cluster of blocks at each point of a grid. A block is one warpgroup."""

    grid: Shape
    cluster_size: int = 1
    reduced_shape: Shape = ()
    """That of the largest float32 array that a cluster reduces."""
    scratch_bytes: int = 0
    """The shared memory that the kernel's body allocates."""

    @property
    def shared_memory_bytes(self) -> int:
        buffers = cluster_buffer_bytes(self.cluster_size, self.reduced_shape)
        barriers = _CLUSTER_BARRIER_BYTES if buffers else 0
        allocations = (buffers, barriers, self.scratch_bytes, _REDUCTION_SCRATCH_BYTES)
        return sum(round_up(each, ALLOCATION_BYTES) for each in allocations)

    def check(self, chip: Chip) -> None:
        require(min(self.grid) > 0, f"its grid, {self.grid}, is not empty")
        require(
            1 <= self.cluster_size <= chip.largest_cluster,
            f"its clusters, of {self.cluster_size}, have 1 to {chip.largest_cluster} blocks",
        )
        require(
            self.shared_memory_bytes <= chip.shared_memory_bytes,
            f"its {self.shared_memory_bytes} bytes of shared memory fit in {chip.name}",
        )
        # Mosaic checks no grid limits.
        if (blocks := math.prod(self.grid) * self.cluster_size) >= INT32_LIMIT:
            raise InvalidPlan(f"The call would need {blocks} blocks; split the batch.")


def cluster_buffer_shape(cluster_size: int, reduced_shape: Shape) -> Shape:
    """Two buffers take turns. Each has a slot for every block, and one for what is being sent."""
    return (2, cluster_size + 1, *reduced_shape)


def cluster_buffer_bytes(cluster_size: int, reduced_shape: Shape) -> int:
    if cluster_size == 1:
        return 0
    return 4 * math.prod(cluster_buffer_shape(cluster_size, reduced_shape))
