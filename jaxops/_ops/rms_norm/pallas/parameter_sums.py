"""The sums over rows that a worker of the backward kernel keeps for a parameter gradient."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxops._core.mosaic import memory
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.rows.tile import RowTile
from jaxops._core.mosaic.rows.view import TileView
from jaxops._core.mosaic.tiling import Selection, Window

# A thread that holds more of a tile of strided rows has no registers for a sum beside each element.
_MOST_ELEMENTS_WITH_OWN_SUMS = 40


@dataclasses.dataclass(frozen=True)
class ParameterSums:
    """Each thread adds up its own rows, and the threads meet only at the end."""

    tile: RowTile

    @property
    def meets_every_step(self) -> bool:
        """Where registers are short, the threads across a tile's width do not wait for the end."""
        return bool(self.tile.width) and self.tile.thread_elements > _MOST_ELEMENTS_WITH_OWN_SUMS

    def zeros(self) -> jax.Array:
        height, _, *width = self._layout.spans
        return self._layout.zeros((height, self.tile.shape[1], *width))

    def add(self, sums: jax.Array, terms: jax.Array, rows: Selection) -> jax.Array:
        layout = self.tile.layout
        windows = (at for at in rows if isinstance(at, Window))
        for axis, window in zip((0, 2), windows, strict=False):
            terms = layout.fold(memory.zero_repeats(layout, terms, window, axis), axis)
        return sums + (jnp.sum(terms, 2) if self.meets_every_step else terms)

    def store(self, ref: jax.Ref, place: Selection, view: TileView, sums: jax.Array) -> None:
        layout = self._layout
        if sums.ndim == 3:
            sums, layout = jnp.sum(sums, 2), layout.without(2)
        memory.store(layout.without(0), ref, [*place, view.columns], jnp.sum(sums, 0))

    @property
    def _layout(self) -> Layout:
        return self.tile.layout.without(2) if self.meets_every_step else self.tile.layout
