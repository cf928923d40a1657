"""One block's tile of rows inside a kernel: its loads, stores and reductions."""

import dataclasses
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxops._core import fp8
from jaxops._core.dtypes import DType
from jaxops._core.elementwise import Evaluation, Graph
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.layout import slice_axis
from jaxops._core.mosaic.ptx import prefetch_to_l2
from jaxops._core.mosaic.rows.tile import RowTile
from jaxops._core.mosaic.threads import VECTOR_BYTES
from jaxops._core.mosaic.tiling import Index, Selection, Window
from jaxops._core.recipes import Fp8


@dataclasses.dataclass(frozen=True)
class TileView:
    """The segment of `rows` that belongs to this block of a cluster, or to this chunk."""

    tile: RowTile
    rows: Selection
    cluster: Cluster = dataclasses.field(default_factory=Cluster)
    chunk: Index = 0

    @property
    def length(self) -> int:
        return self.tile.length

    @property
    def columns(self) -> Window:
        return self.tile.segments[self.cluster.rank if self.tile.cluster_size > 1 else self.chunk]

    def load(self, ref: jax.Ref, dtype: DTypeLike | None = jnp.float32) -> jax.Array:
        """With `dtype=None`, the values stay as they are stored."""
        return memory.load(self.tile.layout, ref, self._selection, dtype)

    def load_all[T](self, refs: T, dtype: DTypeLike | None = jnp.float32) -> T:
        """Loads a pytree of refs, in which None stays None."""
        return jax.tree.map(lambda ref: self.load(ref, dtype), refs)

    def store(self, ref: jax.Ref, value: jax.Array) -> None:
        memory.store(self.tile.layout, ref, self._selection, value)

    def evaluation(self, graph: Graph, load: Callable[[int], jax.Array]) -> Evaluation:
        return memory.evaluation(self.tile.layout, self.tile.shape, graph, load)

    def store_known(
        self, values: Evaluation, results: Iterable[tuple[jax.Ref, int]]
    ) -> list[tuple[jax.Ref, int]]:
        """Stores the nodes that can be computed by now, to free registers, and gives the others."""
        waiting = []
        for ref, number in results:
            if values.can_compute(number):
                self.store(ref, values.unrounded(number))
            else:
                waiting.append((ref, number))
        return waiting

    def prefetch(self, ref: jax.Ref) -> None:
        """Starts to fetch a tile of one contiguous row into the L2 cache."""
        starts = (at.start if isinstance(at, Window) else at for at in self.rows)
        row = [0 if size == 1 else at for at, size in zip(starts, ref.shape, strict=False)]
        columns = self.columns
        aligned = self.length * ref.dtype.itemsize % VECTOR_BYTES == 0
        prefetch_to_l2(ref.at[*row, pl.ds(columns.start, columns.size)], aligned=aligned)

    def zero_repeats(self, value: jax.Array) -> jax.Array:
        return memory.zero_repeats(self.tile.layout, value, self.columns, 1)

    def sums(self, *terms: jax.Array) -> list[jax.Array]:
        """The sum of each row of each array, over the whole cluster."""
        tile = self.tile
        # Stacked, the sums share one exchange between warps.
        totals = lax.concatenate([tile.layout.fold(self.zero_repeats(t), 1) for t in terms], 0)
        for axis in range(len(tile.row_shape), 0, -1):
            totals = jnp.sum(totals, axis)
        totals = self.cluster.all_reduce(totals, tile.per_row_layout)
        starts = range(0, len(totals), tile.height)
        return [slice_axis(totals, start, start + tile.height, 0) for start in starts]

    def largest(self, magnitudes: jax.Array) -> jax.Array:
        """The largest of each group, or of each row without groups."""
        if self.tile.group:
            return jnp.max(magnitudes, axis=2)
        own = jnp.max(magnitudes, 1)
        return self.cluster.all_reduce(own, self.tile.per_row_layout, jnp.maximum)

    def spread(self, per_row: jax.Array) -> jax.Array:
        """Broadcasts one number for each row, or for each group, over the tile."""
        axes = (0, 2) if self.tile.width else range(per_row.ndim)
        return self.tile.layout.broadcast(per_row, self.tile.shape, axes)

    def constant(self, value: float, dtype: DType) -> float:
        return value

    def find_scales(self, values: jax.Array, recipe: Fp8, ref: jax.Ref) -> jax.Array:
        """Stores the fp8 scale of each row or group in `ref`, and gives them as float32."""
        scales = fp8.scale_for(self.largest(fp8.finite_size(values)), recipe)
        layout, packed = self.tile.layout.without(scales.ndim), fp8.pack_scale(scales, recipe)
        if self.tile.group:
            memory.store(layout, ref, [*self.rows, self.columns], packed)
        else:
            self.cluster.in_first(lambda: memory.store(layout, ref, self.rows, packed))
        return scales

    @property
    def _selection(self) -> Selection:
        within_row = [self.columns, *(Window(0, size) for size in self.tile.row_shape[1:])]
        return self.tile.in_memory_order(self.rows, within_row)
