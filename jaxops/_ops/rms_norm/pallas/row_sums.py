"""The sums over rows that a worker of the backward kernel keeps for a parameter gradient."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.tiling import Window
from jaxops._ops.rms_norm.pallas.tile import Rows, RowTile


@dataclasses.dataclass(frozen=True)
class RowSums:
    """Each thread adds up its own rows, and the threads meet only at the end."""

    tile: RowTile

    @property
    def is_narrowed(self) -> bool:
        """Where registers are short, the threads across a tile meet at every step."""
        return bool(self.tile.width) and self.tile.thread_elements > 40

    def zeros(self) -> jax.Array:
        height, _, *width = self._layout.granules
        return self._layout.zeros((height, self.tile.shape[1], *width))

    def add(self, sums: jax.Array, terms: jax.Array, rows: Rows) -> jax.Array:
        layout = self.tile.layout
        windows = (at for at in rows if isinstance(at, Window))
        for axis, window in zip((0, 2), windows, strict=False):
            terms = layout.fold(layout.zero_repeats(terms, window, axis), axis)
        return sums + (jnp.sum(terms, 2) if self.is_narrowed else terms)

    def store(self, ref: Any, place: Rows, sums: jax.Array) -> None:
        layout = self._layout
        if sums.ndim == 3:
            sums, layout = jnp.sum(sums, 2), layout.without(2)
        layout.without(0).store(ref, [*place, self.tile.columns], jnp.sum(sums, 0))

    @property
    def _layout(self) -> Layout:
        return self.tile.layout.without(2) if self.is_narrowed else self.tile.layout
