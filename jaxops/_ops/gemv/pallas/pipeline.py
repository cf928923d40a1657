"""Streams the steps of a tile through a ring of stages in shared memory.

A block that loads straight into registers asks for nothing while it decodes, and narrow weights
take long to decode. Here the next step is always on its way.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.dtypes import DType
from jaxops._core.formats import stored_scale_dtype
from jaxops._core.mosaic import async_copy
from jaxops._core.mosaic.async_copy import NARROWEST_COPY_BYTES, SWIZZLE_BYTES, SWIZZLE_ROWS
from jaxops._core.mosaic.plans import ALLOCATION_BYTES, require
from jaxops._core.mosaic.ptx import sync_block
from jaxops._core.mosaic.split_k import Steps
from jaxops._core.mosaic.threads import VECTOR_BYTES
from jaxops._core.mosaic.tiling import Index, Window, pieces
from jaxops._core.shapes import Shape, ceil_div, round_up
from jaxops._ops.gemv.pallas.mainloop import Tile, in_matrix_order
from jaxops._ops.gemv.pallas.problem import RESIDENT_CHUNK, Problem
from jaxops._ops.gemv.pallas.weights import Grid

type Stage = dict[str, jax.Ref]


class Buffer(NamedTuple):
    """One operand's part of a stage."""

    shape: Shape
    dtype: DType
    block: tuple[int, int]
    """The rows and columns, of the matrix or the vectors, that one entry stands for."""
    columns: int
    """Without the padding."""
    chunk_bytes: int

    def first_column(self, columns: Window) -> Index:
        """The first entry of the copy that holds these columns."""
        first = lax.div(jnp.int32(columns.start), self.block[1])
        return first & -self.columns if self.has_neighbours(columns) else first

    def has_neighbours(self, columns: Window) -> bool:
        return self.columns > ceil_div(columns.size, self.block[1])


@dataclasses.dataclass(frozen=True)
class Pipeline:
    problem: Problem
    stages: int
    tile_outputs: int
    step_terms: int
    word_padding_bytes: int
    """After each row, so that the rows which a warp reads at once lie in different banks."""
    feeds_wgmma: bool = False
    """Then the vectors lie in swizzled panels, as `[panel, vector, term]`."""
    spare_bytes: int = 0
    """Unused shared memory, with which a plan limits the resident blocks."""
    unroll: int = 1
    caches_vectors: bool = True
    """In the L1 cache, for the other resident blocks."""

    @staticmethod
    def can_stream(problem: Problem) -> bool:
        pitches = problem.row_bytes, problem.terms * problem.x_dtype.itemsize
        return math.gcd(*pitches) % NARROWEST_COPY_BYTES == 0

    def check(self) -> None:
        require(self.stages >= 2, "its pipeline has a stage to read and one to fill")
        copied = {"words", "x"} if self._copies_vectors else {"words"}
        require(copied <= self._buffers.keys(), "its copies are aligned")
        is_padded = self._copies_vectors or RESIDENT_CHUNK % self.step_terms == 0
        require(is_padded, "resident vectors are padded to whole steps")

    @property
    def shared_memory_bytes(self) -> int:
        sizes = (math.prod(each.shape) * each.dtype.itemsize for each in self._buffers.values())
        rings = sum(round_up(self.stages * size, ALLOCATION_BYTES) for size in sizes)
        return rings + self.spare_bytes

    def add_up(
        self, tile: Tile, steps: Steps, step: Callable[[Tile, Window], jax.Array], zeros: jax.Array
    ) -> jax.Array:
        """The sum of `step(tile, terms)` over tiles in shared memory. Zeros fill a short step."""

        def stream(rings: Stage) -> jax.Array:
            def stage_of(own_step: Index) -> Stage:
                stage = lax.rem(jnp.uint32(own_step), jnp.uint32(self.stages)).astype(jnp.int32)
                return {name: ring.at[stage] for name, ring in rings.items()}

            def fetch(own_step: Index, _: None = None) -> None:
                exists = own_step < steps.total_count
                self._start_copies(tile, steps.whole(own_step), stage_of(own_step), exists)
                async_copy.commit_copies()

            def add_step(own_step: Index, sums: jax.Array) -> jax.Array:
                async_copy.wait_for_copies(self.stages - 2, for_wgmma=self.feeds_wgmma)
                # All threads are now done with the stage that this fills.
                fetch(own_step + self.stages - 1)
                staged = self._staged(tile, steps.whole(own_step), stage_of(own_step))
                return sums + step(staged, Window(0, steps.size))

            lax.fori_loop(0, self.stages - 1, fetch, None)
            sums = lax.fori_loop(0, steps.total_count, add_step, zeros, unroll=self.unroll)
            # The ring's memory may be used again.
            sync_block()
            return sums

        rings = {
            name: plgpu.SMEM((self.stages, *each.shape), each.dtype)
            for name, each in self._buffers.items()
        }
        if self.spare_bytes:
            rings["spare"] = plgpu.SMEM((self.stages, self.spare_bytes // self.stages), jnp.uint8)
        return pl.run_scoped(stream, rings)

    @functools.cached_property
    def _buffers(self) -> dict[str, Buffer]:
        """By the operands' names. Scales and zero points without one stay in global memory."""
        problem = self.problem
        matrix = (
            in_matrix_order(problem.transposed, problem.outputs, problem.terms),
            in_matrix_order(problem.transposed, self.tile_outputs, self.step_terms),
        )
        word = problem.word_dtype, (1, problem.per_word)
        buffers = {"words": _buffer(*word, *matrix, self.word_padding_bytes), "x": self._x_buffer}
        if problem.scale_dtype is not None and problem.scales_vary_with_terms:
            scale_dtype = stored_scale_dtype(problem.scale_dtype)
            buffers["scale"] = _buffer(scale_dtype, problem.block, *matrix)
            if problem.zero_point_dtype is not None:
                buffers["zero_point"] = _buffer(problem.zero_point_dtype, problem.block, *matrix)
        return {name: buffer for name, buffer in buffers.items() if buffer}

    @property
    def _copies_vectors(self) -> bool:
        return self.feeds_wgmma or not self.problem.has_resident_vectors

    @property
    def _x_buffer(self) -> Buffer | None:
        vectors, dtype = self.problem.vectors, self.problem.x_dtype
        if not self._copies_vectors:
            return None
        if not self.feeds_wgmma:
            extents, sizes = (vectors, self.problem.terms), (vectors, self.step_terms)
            # Rows must start at a multiple of the eight elements that a register has at most.
            return _buffer(dtype, (1, 1), extents, sizes, 8 * dtype.itemsize)
        width = SWIZZLE_BYTES // dtype.itemsize
        shape = self.step_terms // width, round_up(vectors, SWIZZLE_ROWS), width
        return Buffer(shape, dtype, (1, 1), width, VECTOR_BYTES)

    def _start_copies(
        self, tile: Tile, terms: Window, stage: Stage, is_wanted: bool | jax.Array
    ) -> None:
        transposed = self.problem.transposed
        rows, columns = in_matrix_order(transposed, tile.outputs, terms)

        def copy(
            name: str, source: jax.Ref, windows: list[Window], target: jax.Ref, term_axis: int = 1
        ) -> None:
            async_copy.start_copy(
                source,
                windows,
                target,
                self._buffers[name].chunk_bytes,
                is_wanted=is_wanted,
                uses_l1=name == "x" and self.caches_vectors,
                ragged_axis=term_axis if self._is_ragged else None,
                swizzles=name == "x" and self.feeds_wgmma,
            )

        for name, source in tile.weights.refs.items():
            if buffer := self._buffers.get(name):
                first_row = lax.div(jnp.int32(rows.start), buffer.block[0])
                entries = [
                    Window(first_row, buffer.shape[0]),
                    Window(buffer.first_column(columns), buffer.columns),
                ]
                copy(name, source, entries, stage[name], term_axis=int(not transposed))
        if not self._copies_vectors:
            return
        if not self.feeds_wgmma:
            copy("x", tile.x, [tile.vectors, terms], stage["x"])
            return
        panels, _, width = stage["x"].shape
        for panel in range(panels):
            row, own = 0, Window(terms.start + panel * width, width)
            for vectors in pieces(tile.vectors, SWIZZLE_ROWS):
                target = stage["x"].at[panel, pl.ds(row, vectors.size)]
                copy("x", tile.x, [vectors, own], target)
                row += vectors.size

    @property
    def _is_ragged(self) -> bool:
        return self.problem.terms % self.step_terms != 0

    def _staged(self, tile: Tile, terms: Window, stage: Stage) -> Tile:
        """In it, the step's first output and first term have the number 0."""
        rows, columns = in_matrix_order(self.problem.transposed, tile.outputs, terms)

        def shifted(name: str, grid: Grid) -> Grid:
            if name not in stage:
                return Grid(grid.ref, (rows.start, columns.start), self._is_ragged)
            buffer = self._buffers[name]
            if not buffer.has_neighbours(columns):
                return Grid(stage[name])
            before = columns.start - buffer.first_column(columns) * buffer.block[1]
            return Grid(stage[name], (0, before))

        weights = tile.weights
        weights = dataclasses.replace(
            weights,
            words=stage["words"],
            scale=weights.scale and shifted("scale", weights.scale),
            zero_point=weights.zero_point and shifted("zero_point", weights.zero_point),
            is_staged=True,
        )
        x = stage["x"] if self._copies_vectors else tile.x.at[:, pl.ds(terms.start, terms.size)]
        return tile._replace(weights=weights, x=x, outputs=Window(0, tile.outputs.size))


def _buffer(
    dtype: DType,
    block: tuple[int, int],
    extents: tuple[int, int],
    sizes: tuple[int, int],
    padding_bytes: int | None = None,
) -> Buffer | None:
    """For windows of `sizes` in an array of `extents`, if they can be copied."""
    for side, extent, size in zip(block, extents, sizes, strict=True):
        # Every window, even one that steps back, must be whole blocks or lie within one.
        if side < extent and (max(side, size) % min(side, size) or extent % min(side, size)):
            return None
    rows, columns = map(ceil_div, sizes, block)
    # Entries too few for a copy come with their neighbours.
    columns = max(columns, NARROWEST_COPY_BYTES // dtype.itemsize)
    row_bytes, pitch = columns * dtype.itemsize, ceil_div(extents[1], block[1]) * dtype.itemsize
    chunk_bytes = math.gcd(VECTOR_BYTES, row_bytes, pitch)
    if chunk_bytes < NARROWEST_COPY_BYTES:
        return None
    if padding_bytes is None:
        padding_bytes = VECTOR_BYTES if row_bytes > VECTOR_BYTES else 0
    shape = rows, columns + padding_bytes // dtype.itemsize
    return Buffer(shape, dtype, block, columns, chunk_bytes)
