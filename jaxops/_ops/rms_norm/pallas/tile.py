"""A tile of rows that stays in registers: what the norm's kernels share."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxops._core.dtypes import DType
from jaxops._core.mosaic.layout import THREADS, Layout, deal_axes, slice_axis
from jaxops._core.mosaic.team import Team
from jaxops._core.mosaic.tiling import Index, Tiles, Window
from jaxops._core.shapes import Shape, ceil_div

type Rows = Sequence[Window | Index]


@dataclasses.dataclass(frozen=True)
class RowTile:
    """`height` rows, each dealt to `row_threads` threads of a block.

    A thread takes `run` neighbours at a time, along the tile's last axis. With a `group`, a row has
    two axes: the groups, and the elements of one group. With a `width`, that many rows lie side by
    side in memory, and make a third axis of `across` threads.
    """

    length: int
    run: int
    row_threads: int
    height: int
    width: int | None = None
    across: int = 1
    group: int | None = None
    team_size: int = 1
    """Blocks of a cluster that share a row, and add up their sums."""
    parts: int = 1
    """Blocks that share a row without a cluster. Their notes stand in for their sums."""
    team: Team = dataclasses.field(default_factory=Team)
    part: Index = 0

    @property
    def layout(self) -> Layout:
        threads = [min(self.height, THREADS // (self.row_threads * self.across)), self.row_threads]
        if self.width:
            threads.append(self.across)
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
        own = ceil_div(outer, self.team_size * self.parts)
        return self.layout.held_shape([self.height, own, *inner, *self._beside])

    @property
    def shares(self) -> Tiles:
        """The blocks' shares of a row's first axis."""
        return Tiles(self.row_shape[0], min(self.row_shape[0], self.shape[1]))

    @property
    def columns(self) -> Window:
        return self.shares[self.team.rank if self.team_size > 1 else self.part]

    @property
    def thread_elements(self) -> int:
        granule = math.prod(self.layout.granules)
        return math.prod(self.shape) // granule * self.run

    @property
    def swapped_shape(self) -> Shape:
        """Room for the most sums that are stacked at once."""
        return (3 * self.height, *(self.shape[2:] if self.width else ()))

    @property
    def per_row_layout(self) -> Layout:
        return self.layout.without(*range(1, 1 + len(self.row_shape)))

    def in_memory_order[T](self, rows: Sequence[T], within_row: Sequence[T]) -> tuple[T, ...]:
        return (*rows[:-1], *within_row, rows[-1]) if self.width else (*rows, *within_row)

    def placed(self, team: Team, part: Index = 0) -> "RowTile":
        return dataclasses.replace(self, team=team, part=part)

    def load(self, ref: Any, rows: Rows, dtype: DTypeLike | None = jnp.float32) -> Any:
        return None if ref is None else self.layout.load(ref, self._selection(rows), dtype)

    def store(self, ref: Any, rows: Rows, value: jax.Array) -> None:
        self.layout.store(ref, self._selection(rows), value)

    def zero_repeats(self, value: jax.Array) -> jax.Array:
        return self.layout.zero_repeats(value, self.columns, 1)

    def sums(self, *terms: jax.Array) -> list[jax.Array]:
        folded = [self.layout.fold(self.zero_repeats(term), 1) for term in terms]
        # Stacked, the sums share one exchange between warps.
        totals = lax.concatenate(folded, 0)
        for axis in range(len(self.row_shape), 0, -1):
            totals = jnp.sum(totals, axis)
        totals = self.team.reduce(totals, self.per_row_layout)
        starts = range(0, len(totals), self.height)
        return [slice_axis(totals, start, start + self.height, 0) for start in starts]

    def largest(self, sizes: jax.Array) -> jax.Array:
        """The largest of each group, or of each row without groups."""
        if self.group:
            return jnp.max(sizes, axis=2)
        return self.team.reduce(jnp.max(sizes, 1), self.per_row_layout, jnp.maximum)

    def spread(self, per_row: jax.Array) -> jax.Array:
        axes = (0, 2) if self.width else range(per_row.ndim)
        return self.layout.broadcast(per_row, self.shape, axes)

    def constant(self, value: float, dtype: DType) -> float:
        return value

    @property
    def _beside(self) -> Shape:
        return (self.width,) if self.width else ()

    def _selection(self, rows: Rows) -> Rows:
        within_row = [self.columns, *(Window(0, size) for size in self.row_shape[1:])]
        return self.in_memory_order(rows, within_row)
