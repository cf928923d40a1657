"""Statistics of chunks, for rows that are too long for a cluster.

As in LAPACK's `lassq`, the sums are kept relative to a scale near the largest magnitude, so no row
leaves float32's range. The statistics of several chunks merge into statistics of the same form.
"""

import dataclasses
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.dtypes import DType
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.plans import LaunchConfig
from jaxops._core.mosaic.registers import relabel
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.rows.tile import RowTile
from jaxops._core.mosaic.rows.view import TileView
from jaxops._core.mosaic.tiling import Index
from jaxops._ops.rms_norm import math

# One step of a float32's biased exponent, in its bits.
_EXPONENT = 1 << 23
# Up to this many tiles of rows take each chunk together, so the weight's is read only once.
_FEW_TILES = 32


class Statistics(NamedTuple):
    """`squares` is the sum of `(x / scale)**2`, and `products` that of `direction * x / scale`.

    The fields are arrays or refs, with one entry a chunk. A single element fits the form too: its
    scale is `x` itself, so its `products` is `direction`, and its `squares`, 1, is left as None.
    """

    scale: Any
    squares: Any = None
    products: Any = None


def merge(view: TileView, parts: Statistics) -> Statistics:
    """Each row's statistics, from those of its parts. The new scale is a power of two."""
    scales = view.zero_repeats(parts.scale)
    bits = lax.bitcast_convert_type(view.largest(jnp.abs(scales)), jnp.int32) & (255 * _EXPONENT)
    # Within these limits, the power and its inverse are both normal numbers.
    bits = jnp.minimum(jnp.maximum(bits, _EXPONENT), 253 * _EXPONENT)
    ratios = scales * view.spread(lax.bitcast_convert_type(254 * _EXPONENT - bits, jnp.float32))
    terms = [ratios * (ratios if parts.squares is None else ratios * parts.squares)]
    if parts.products is not None:
        terms.append(ratios * parts.products)
    return Statistics(lax.bitcast_convert_type(bits, jnp.float32), *view.sums(*terms))


def reduce_rows[Refs](
    grid: RowGrid,
    passes: Sequence[RowTile],
    inputs: Refs,
    read: Callable[[TileView, Refs], Statistics],
    *,
    with_products: bool,
) -> Statistics:
    """One entry a row. `read(view, input refs)` gives the statistics of a tile's elements."""
    statistics = _run_pass(grid, passes[0], inputs, read, with_products)
    for tile in passes[1:]:
        statistics = _run_pass(grid, tile, statistics, TileView.load_all, with_products)
    return statistics


def _run_pass[Refs](
    grid: RowGrid,
    tile: RowTile,
    inputs: Refs,
    read: Callable[[TileView, Refs], Statistics],
    with_products: bool,
) -> Statistics:
    counts = grid.tile_counts(tile)
    # Blocks go in the order of memory, except where the weight is better shared.
    chunk_axis = len(counts) - 1 if tile.width else len(counts)
    if with_products and not tile.width and prod(counts) <= _FEW_TILES:
        chunk_axis = 0
    blocks = (*counts[:chunk_axis], tile.chunks, *counts[chunk_axis:])

    def body(at: list[Index], cluster: Cluster, refs: Refs, outputs: Statistics) -> None:
        # Going backwards leaves in the L2 cache what the next launch reads first.
        at = [count - 1 - each for count, each in zip(blocks, at, strict=True)]
        chunk = at.pop(chunk_axis)
        view = TileView(tile, grid.rows(tile, at), cluster, chunk)
        place = tile.in_memory_order(view.rows, [chunk])
        merged = merge(view, read(view, refs))
        for ref, value in zip(*map(jax.tree.leaves, (outputs, merged)), strict=True):
            memory.store(tile.per_row_layout, ref, place, value)

    each = grid.array_type(tile, (tile.chunks,), jnp.float32)
    types = Statistics(each, each, each if with_products else None)
    return launch("rms_norm_statistics", body, inputs, types, LaunchConfig(blocks))


@dataclasses.dataclass(frozen=True)
class WholeRows:
    """Stands for the whole rows of a chunk in the norm's formulas, by their statistics."""

    chunk: TileView
    statistics: Statistics
    holder: TileView | None = None
    """The tile that holds the statistics, if a row has several."""

    @classmethod
    def load(cls, chunk: TileView, refs: Statistics) -> "WholeRows":
        layout, place = chunk.tile.per_row_layout, chunk.tile.in_memory_order(chunk.rows, [0])
        return cls(chunk, jax.tree.map(lambda ref: memory.load(layout, ref, place), refs))

    @property
    def length(self) -> int:
        return self.chunk.length

    def sums(self, *terms: jax.Array) -> list[jax.Array]:
        """Turns multiples of `scale**2` into the sums of the same multiples of `x**2`."""
        weighted = [term * self.statistics.squares for term in terms]
        if self.holder is None:
            return weighted
        layouts = self.holder.tile.per_row_layout, self.chunk.tile.per_row_layout
        return [relabel(total, *layouts) for total in self.holder.sums(*weighted)]

    def spread(self, per_row: jax.Array) -> jax.Array:
        return self.chunk.spread(per_row)

    def constant(self, value: float, dtype: DType) -> float:
        return value

    def inverse_rms(self, stored: DType, eps: float) -> math.InverseRms:
        return math.inverse_rms(self, self.statistics.scale, stored, eps)

    def component_along(self, inverse: math.InverseRms) -> jax.Array:
        """`math.component_along`, for one set of statistics a row."""
        scale, _, products = self.statistics
        return self.spread(products * inverse.times(scale) * (1 / self.length))
