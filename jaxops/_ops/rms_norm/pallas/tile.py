"""A tile of whole rows that stays in registers: what the forward and backward kernels share."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxops._core.dtypes import DType
from jaxops._core.mosaic.layout import (
    LANES,
    THREADS,
    Layout,
    deal_axes,
    deal_row,
    slice_axis,
    widest_run,
)
from jaxops._core.mosaic.team import LARGEST_TEAM, Team
from jaxops._core.mosaic.tiling import INT32_LIMIT, Index, Tiles, Window
from jaxops._core.shapes import Shape, ceil_div, ceil_power_of_two, floor_power_of_two
from jaxops._ops.rms_norm import rows
from jaxops._ops.rms_norm.signature import Options

# More hides no more latency, and costs registers: 18 a thread beat 36 by 10% on rows of 576.
THREAD_ELEMENTS = 16
# A team's members take about this many elements of a row each.
MEMBER_ELEMENTS = 4096

type Rows = Sequence[Window | Index]


@dataclasses.dataclass(frozen=True)
class RowTile:
    """`height` rows, each dealt to `row_threads` threads of `team_size` blocks in runs of `run`.

    With a `group`, a row has two axes: the groups, and the elements of one group.
    """

    length: int
    run: int
    row_threads: int
    height: int
    team_size: int
    group: int | None = None
    team: Team = dataclasses.field(default_factory=Team)

    @classmethod
    def plan(
        cls,
        length: int,
        dtype: DType,
        available_rows: int,
        *,
        longest_alone: int,
        longest_run: int,
        group: int | None = None,
    ) -> "RowTile":
        """How a row is dealt depends on its length alone, which fixes the order of its sums."""
        run = min(widest_run(length, dtype), longest_run)
        if length > longest_alone:
            team_size = min(LARGEST_TEAM, ceil_div(length, MEMBER_ELEMENTS))
            return cls(length, run, THREADS, 1, team_size, group)
        wanted = max(LANES, floor_power_of_two(length // THREAD_ELEMENTS))
        row_threads, shorter_run = deal_row(length, dtype, wanted, longest_run)
        if group is None or group // shorter_run <= min(LANES, row_threads):
            run = shorter_run
        rows_per_thread = ceil_power_of_two(
            ceil_div(THREAD_ELEMENTS, ceil_div(length, row_threads))
        )
        height = min(THREADS // row_threads * rows_per_thread, floor_power_of_two(available_rows))
        return cls(length, run, row_threads, height, 1, group)

    @property
    def layout(self) -> Layout:
        threads = [min(self.height, THREADS // self.row_threads), self.row_threads]
        if self.group:
            in_group = self.group // self.run
            threads[1:] = self.row_threads // in_group, in_group
        return Layout.of(*deal_axes(*threads, run=self.run))

    @property
    def row_shape(self) -> Shape:
        return (self.length // self.group, self.group) if self.group else (self.length,)

    @property
    def shape(self) -> Shape:
        outer, *inner = self.row_shape
        return self.layout.held_shape([self.height, ceil_div(outer, self.team_size), *inner])

    @property
    def columns(self) -> Window:
        """This block's share of a row's first axis."""
        if self.team_size == 1:
            return Window(0, self.row_shape[0])
        return Tiles(self.row_shape[0], self.shape[1])[self.team.rank]

    @property
    def thread_elements(self) -> int:
        return math.prod(self.shape) // min(THREADS, self.height * self.row_threads)

    @property
    def swapped_shape(self) -> Shape:
        """Room for the most sums that are stacked at once."""
        return (3 * self.height,)

    @property
    def per_row_layout(self) -> Layout:
        return self.layout.without(*range(1, len(self.shape)))

    def in_team(self, team: Team) -> "RowTile":
        return dataclasses.replace(self, team=team)

    def load(self, ref: Any, rows: Rows, dtype: DTypeLike | None = jnp.float32) -> Any:
        return None if ref is None else self.layout.load(ref, self._selection(rows), dtype)

    def store(self, ref: Any, rows: Rows, value: jax.Array) -> None:
        self.layout.store(ref, self._selection(rows), value)

    def sums(self, *terms: jax.Array) -> list[jax.Array]:
        layout = self.layout
        folded = [layout.fold(layout.zero_repeats(term, self.columns, 1), 1) for term in terms]
        # Stacked, the sums share one exchange between warps.
        totals = lax.concatenate(folded, 0)
        while totals.ndim > 1:
            totals = jnp.sum(totals, axis=-1)
        totals = self.team.reduce(totals, self.per_row_layout)
        starts = range(0, len(totals), self.height)
        return [slice_axis(totals, start, start + self.height, 0) for start in starts]

    def largest(self, sizes: jax.Array) -> jax.Array:
        """The largest of each group, or of each row without groups."""
        if self.group:
            return jnp.max(sizes, axis=2)
        return self.team.reduce(jnp.max(sizes, axis=1), self.per_row_layout, jnp.maximum)

    def spread(self, per_row: jax.Array) -> jax.Array:
        return self.layout.broadcast(per_row, self.shape, range(per_row.ndim))

    def constant(self, value: float, dtype: DType) -> float:
        return value

    def _selection(self, rows: Rows) -> Rows:
        return [*rows, self.columns, *(Window(0, size) for size in self.row_shape[1:])]


def tile_refusal(operands: Any, options: Options, longest: int) -> str | None:
    if reason := rows.refusal(operands, options):
        return reason
    if (length := rows.row_length(operands, options)) > longest:
        return f"rows of {length} elements are longer than {longest}"
    return None


def tile_axis(extents: Shape, candidates: Sequence[int], length: int) -> tuple[int, int]:
    """The longest of the candidate axes, and how many of its rows one tile may take."""
    axis = max(reversed(candidates), key=lambda axis: extents[axis])
    # Offsets within a tile are 32-bit.
    stride = math.prod(extents[axis + 1 :]) * length
    return axis, max(1, min(extents[axis], (INT32_LIMIT - 1) // stride))
