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
    deal_matrix,
    deal_row,
    slice_axis,
    widest_run,
)
from jaxops._core.mosaic.team import LARGEST_TEAM, Team
from jaxops._core.mosaic.tiling import INT32_LIMIT, Index, Tiles, Window
from jaxops._core.shapes import (
    Shape,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    full_shape,
    merge_axes,
    round_up,
)
from jaxops._ops.rms_norm.signature import Options

# More hides no more latency, and costs registers: 18 a thread beat 36 by 10% on rows of 576.
THREAD_ELEMENTS = 16
# A team's members take about this many elements of a row each.
MEMBER_ELEMENTS = 4096


@dataclasses.dataclass(frozen=True)
class RowTile:
    """`height` rows, each dealt to `row_threads` threads of `team_size` blocks in runs of `run`."""

    length: int
    run: int
    row_threads: int
    height: int
    team_size: int
    team: Team = dataclasses.field(default_factory=Team)

    @classmethod
    def plan(
        cls, length: int, dtype: DType, available_rows: int, *, longest_alone: int, longest_run: int
    ) -> "RowTile":
        """How a row is dealt depends on its length alone, which fixes the order of its sums."""
        if length > longest_alone:
            team_size = min(LARGEST_TEAM, ceil_div(length, MEMBER_ELEMENTS))
            return cls(length, min(widest_run(length, dtype), longest_run), THREADS, 1, team_size)
        wanted = max(LANES, floor_power_of_two(length // THREAD_ELEMENTS))
        row_threads, run = deal_row(length, dtype, wanted, longest_run)
        rows_per_thread = ceil_power_of_two(ceil_div(THREAD_ELEMENTS, ceil_div(length, row_threads)))
        height = min(THREADS // row_threads * rows_per_thread, floor_power_of_two(available_rows))
        return cls(length, run, row_threads, height, 1)

    @property
    def layout(self) -> Layout:
        rows_at_once = min(self.height, THREADS // self.row_threads)
        return Layout.of(*deal_matrix(rows_at_once, self.row_threads, self.run))

    @property
    def columns(self) -> Window:
        """This block's share of each row."""
        if self.team_size == 1:
            return Window(0, self.length)
        return Tiles(self.length, self.shape[1])[self.team.rank]

    @property
    def shape(self) -> Shape:
        share = ceil_div(self.length, self.team_size)
        return (self.height, round_up(share, self.row_threads * self.run))

    @property
    def thread_elements(self) -> int:
        return math.prod(self.shape) // min(THREADS, self.height * self.row_threads)

    @property
    def swapped_shape(self) -> Shape:
        """Room for the most sums that are stacked at once."""
        return (3 * self.height,)

    def in_team(self, team: Team) -> "RowTile":
        return dataclasses.replace(self, team=team)

    def load(
        self, ref: Any, rows: Sequence[Window | Index], dtype: DTypeLike | None = jnp.float32
    ) -> Any:
        return None if ref is None else self.layout.load(ref, [*rows, self.columns], dtype)

    def store(self, ref: Any, rows: Sequence[Window | Index], value: jax.Array) -> None:
        self.layout.store(ref, [*rows, self.columns], value)

    def sums(self, *terms: jax.Array) -> list[jax.Array]:
        layout = self.layout
        folded = [layout.fold(layout.zero_repeats(term, self.columns, 1), 1) for term in terms]
        # Stacked, the sums share one exchange between warps.
        totals = self.team.sum(jnp.sum(lax.concatenate(folded, 0), axis=1), layout.without(1))
        return [
            slice_axis(totals, start, start + self.height, 0)
            for start in range(0, len(totals), self.height)
        ]

    def spread(self, per_row: jax.Array) -> jax.Array:
        return self.layout.broadcast(per_row, self.shape, [0])

    def constant(self, value: float, dtype: DType) -> float:
        return value


def row_length(operands: Any, options: Options) -> int:
    return math.prod(operands.x.shape[options.axes[0] :])


def row_shapes(shapes: Sequence[Shape], options: Options) -> list[Shape]:
    """The shapes of the axes that count rows, as few as broadcasting allows and at least one."""
    return [shape or (1,) for shape in merge_axes([shape[: options.axes[0]] for shape in shapes])]


def row_refusal(operands: Any, options: Options, longest: int) -> str | None:
    shape = full_shape(operands)
    trailing = range(options.axes[0], 0)
    if any(shape[axis] > 1 for axis in trailing if axis not in options.axes):
        return "the normalised axes are not the last ones"
    if (length := row_length(operands, options)) > longest:
        return f"rows of {length} elements are longer than {longest}"
    return None


def tile_axis(extents: Shape, candidates: Sequence[int], length: int) -> tuple[int, int]:
    """The longest of the candidate axes, and how many of its rows one tile may take."""
    axis = max(reversed(candidates), key=lambda axis: extents[axis])
    # Offsets within a tile are 32-bit.
    stride = math.prod(extents[axis + 1 :]) * length
    return axis, max(1, min(extents[axis], (INT32_LIMIT - 1) // stride))
