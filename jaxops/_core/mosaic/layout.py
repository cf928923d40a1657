"""How a block's 128 threads hold an array, and loads and stores of ragged windows."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import FP8S, narrow
from jaxops._core.mosaic import versions
from jaxops._core.mosaic.tiling import Index, Window
from jaxops._core.shapes import Shape, ceil_div, floor_power_of_two, round_up

WARPS = 4
LANES = 32
THREADS = WARPS * LANES
VECTOR_BYTES = 16
# Mosaic sums across warps at most four float32 at a time.
LONGEST_SUMMED_RUN = 4

# One entry for each axis of a ref: a window keeps the axis, and an index drops it.
type Selection = Sequence[Window | Index]


class Deal(NamedTuple):
    """An axis is dealt to `warps` warps of `lanes` lanes, `run` neighbours to a thread."""

    warps: int = 1
    lanes: int = 1
    run: int = 1

    @property
    def threads(self) -> int:
        return self.warps * self.lanes

    @property
    def granule(self) -> int:
        return self.threads * self.run


def widest_run(length: int, dtype: DTypeLike) -> int:
    """The most elements that one aligned load takes from rows of this length."""
    return math.gcd(length, VECTOR_BYTES // jnp.dtype(dtype).itemsize)


def deal_row(length: int, dtype: DTypeLike, threads: int, longest_run: int = 16) -> tuple[int, int]:
    """At most `threads` threads for a row, and the longest run that leaves few of them idle."""
    widest = min(widest_run(length, dtype), longest_run)
    threads = min(threads, THREADS, floor_power_of_two(length // widest))
    # Loads of fewer than four bytes cost more than the idle threads do.
    narrowest = min(widest, ceil_div(4, jnp.dtype(dtype).itemsize))
    least_held = round_up(length, threads * narrowest)
    run = widest
    while round_up(length, threads * run) > least_held * 17 / 16:
        run //= 2
    return threads, run


def deal_axes(*threads: int, run: int) -> tuple[Deal, ...]:
    """Deals row-major axes, with this many threads each, keeping adjacent lanes adjacent."""
    deals: list[Deal] = []
    free_lanes = LANES
    for count in reversed(threads):
        lanes = min(count, free_lanes)
        free_lanes //= lanes
        deals.insert(0, Deal(count // lanes, lanes, 1 if deals else run))
    return tuple(deals)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A Mosaic register layout. Arrays in it are a whole number of granules along each axis."""

    mosaic: Any
    granules: Shape

    @classmethod
    def of(
        cls, *deals: Deal, lane_order: Sequence[int] | None = None, vector: int | None = None
    ) -> "Layout":
        """Deals each axis. Spare warps and lanes repeat the work of the others.

        `lane_order` lists the axes from the slowest lane index to the fastest, and `vector` is
        the length of one register, by default the last axis's whole run.
        """
        axes = range(len(deals))
        vector = vector or deals[-1].run
        granules = tuple(deal.granule for deal in deals)
        levels = (granules, tuple(d.lanes * d.run for d in deals), tuple(d.run for d in deals))
        tiling = plgpu.Tiling((*levels, (vector,))).canonicalize()

        # A canonical tiling has lost some dimensions of size 1, but the others keep their order.
        tiled_shape = tiling.tile_shape(granules)
        positions = [at - len(tiled_shape) for at, size in enumerate(tiled_shape) if size > 1]
        warp_dims = {axis: positions.pop(0) for axis in axes if deals[axis].warps > 1}
        lane_dims = {axis: positions.pop(0) for axis in axes if deals[axis].lanes > 1}

        def repeated(copies: int) -> tuple[Any, ...]:
            return (plgpu.Replicated(copies),) if copies > 1 else ()

        mosaic = plgpu.Layout.TILED(
            tiling,
            warp_dims=(*repeated(WARPS // math.prod(d.warps for d in deals)), *warp_dims.values()),
            lane_dims=(
                *repeated(LANES // math.prod(d.lanes for d in deals)),
                *(lane_dims[axis] for axis in lane_order or axes if axis in lane_dims),
            ),
            vector_dim=-1,
        )
        return cls(mosaic, granules)

    def without(self, *axes: int) -> "Layout":
        """The layout that a reduction over `axes` leaves."""
        kept = tuple(size for axis, size in enumerate(self.granules) if axis not in axes)
        return Layout(self.mosaic.reduce(axes), kept) if axes else self

    def held_shape(self, sizes: Sequence[int]) -> Shape:
        """The shape in registers of windows with these sizes, repeated elements included."""
        return tuple(map(round_up, sizes, self.granules))

    def broadcast(self, value: Any, shape: Shape, axes: Sequence[int] = ()) -> jax.Array:
        """Stretches `value`, which lies along `axes`, to `shape`."""
        return plgpu.layout_cast(lax.broadcast_in_dim(value, shape, tuple(axes)), self.mosaic)

    def adopt(self, value: jax.Array, twin: "Layout") -> jax.Array:
        """Takes over from a layout that differs only in how it counts the threads that repeat."""
        if target_chip().interpreted:
            return value
        return plgpu.inline_mgpu(
            arg_types=(twin.mosaic,),
            return_type=plgpu.ShapeDtypeStruct(value.shape, value.dtype, self.mosaic),
        )(
            lambda _, array: with_registers(
                list(array.registers.flat), value.shape, self.mosaic.to_mgpu()
            )
        )(value)

    def zeros(self, shape: Shape) -> jax.Array:
        return self.broadcast(jnp.float32(0), shape)

    def load(
        self,
        ref: Any,
        selection: Selection,
        dtype: DTypeLike | None = None,
        code_type: DTypeLike | None = None,
    ) -> jax.Array:
        """Loads a selection, broadcasting wherever `ref` has size 1.

        A window that is no whole number of granules ends with one that steps back. With a
        `code_type`, `ref` holds the bytes of that fp8 dtype.
        """
        windows = [
            (at, size)
            for at, size in zip(selection, ref.shape, strict=True)
            if isinstance(at, Window)
        ]
        stretched = [axis for axis, (_, size) in enumerate(windows) if size == 1]
        kept = [axis for axis in range(len(windows)) if axis not in stretched]
        selection = [0 if size == 1 else at for at, size in zip(selection, ref.shape, strict=True)]
        shape = self.held_shape([at.size for at, _ in windows])
        if kept:
            value = self.without(*stretched)._gather(ref, selection)
        else:
            value, stretched = self.broadcast(ref[tuple(selection)], shape), []
        if code_type is not None:
            value = lax.bitcast_convert_type(value, code_type)
        value = convert(value, dtype or value.dtype)
        return self.broadcast(value, shape, kept) if stretched else value

    def store(self, ref: Any, selection: Selection, value: jax.Array) -> None:
        """Stores what `load` would give. Overlapping tiles write the same bits twice."""
        for axis, (position, window) in enumerate(_windows(selection)):
            if len(parts := pieces(window, self.granules[axis])) > 1:
                for piece, part in zip(parts, _split(value, parts, axis), strict=True):
                    self.store(ref, _replace(selection, position, piece), part)
                return
        if target_chip().interpreted:
            _store_once(ref, selection, value)
        else:
            versions.store(ref.at[_indices(selection)], value)

    def zero_repeats(self, value: jax.Array, window: Window, axis: int) -> jax.Array:
        """Zeroes the elements of a loaded window that it, or the tile before it, holds twice."""

        def zero_first(part: jax.Array, count: Any) -> jax.Array:
            position = plgpu.broadcasted_iota(jnp.int32, part.shape, axis, layout=self.mosaic)
            return lax.select(position >= count, part, jnp.zeros_like(part))

        if window.overlap:
            # Only the granule in which the overlap ends needs positions.
            rest = window.overlap % self.granules[axis]
            past = round_up(window.overlap, self.granules[axis])
            cuts = sorted({0, window.overlap - rest, past, window.size})
            parts = []
            for start, end in itertools.pairwise(cuts):
                part = slice_axis(value, start, end, axis)
                if end <= window.overlap:
                    part = jnp.where(window.steps_back, jnp.zeros_like(part), part)
                elif start < window.overlap:
                    part = zero_first(part, jnp.where(window.steps_back, rest, 0))
                parts.append(part)
            return lax.concatenate(parts, axis)
        if repeats := value.shape[axis] - window.size:
            *whole, last = _split(value, pieces(window, self.granules[axis]), axis)
            return lax.concatenate([*whole, zero_first(last, repeats)], axis)
        return value

    def fold(self, value: jax.Array, axis: int, combine: Any = jnp.add) -> jax.Array:
        """Combines the granules along `axis` into one, as a tree and without leaving any thread."""
        granule = self.granules[axis]
        while (count := value.shape[axis] // granule) > 1:
            half = count // 2 * granule
            low, high, *odd = _split(value, [Window(0, half)] * 2, axis)
            value = lax.concatenate([combine(low, high), *odd], axis)
        return value

    def sum_runs(self, value: jax.Array, summed: "Layout") -> jax.Array:
        """Adds up each run of the last axis in a chain. `summed` is this layout with runs of 1."""
        run = self.granules[-1] // summed.granules[-1]
        shape = (*value.shape[:-1], value.shape[-1] // run)
        if target_chip().interpreted:
            return value.reshape(*shape, run).sum(-1)

        fusing_add = functools.partial(arith.addf, fastmath=arith.FastMathFlags.contract)

        def chain(register: Any) -> Any:
            terms = (vector.extract(register, [], [at]) for at in range(run))
            total = functools.reduce(fusing_add, terms)
            return vector.broadcast(ir.VectorType.get((1,), total.type), total)

        return plgpu.inline_mgpu(
            arg_types=(self.mosaic,),
            return_type=plgpu.ShapeDtypeStruct(shape, value.dtype, summed.mosaic),
        )(
            lambda _, array: with_registers(
                list(map(chain, array.registers.flat)), shape, summed.mosaic.to_mgpu()
            )
        )(value)

    def _gather(self, ref: Any, selection: Selection, axis: int = 0) -> jax.Array:
        windows = _windows(selection)
        if axis == len(windows):
            return plgpu.load(ref.at[_indices(selection)], layout=self.mosaic, optimized=False)
        position, window = windows[axis]
        parts = [
            self._gather(ref, _replace(selection, position, piece), axis + 1)
            for piece in pieces(window, self.granules[axis])
        ]
        return lax.concatenate(parts, axis)


def convert(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Hopper widens fp8 only to float16, and joins the 16-bit dtypes only through float32."""
    if value.dtype in FP8S and value.dtype != dtype:
        value = value.astype(jnp.float16)
    return value if value.dtype == dtype else value.astype(jnp.float32).astype(dtype)


def with_registers(
    registers: Sequence[Any], shape: Shape, mosaic_layout: Any, is_signed: bool | None = None
) -> Any:
    """Inside `inline_mgpu`, the array that a thread's registers are part of."""
    zero = mgpu.c(0, registers[0].type.element_type)
    blank = mgpu.FragmentedArray.splat(zero, shape, mosaic_layout, is_signed=is_signed)
    return jax.tree.unflatten(jax.tree.structure(blank), registers)


def _windows(selection: Selection) -> list[tuple[int, Window]]:
    return [(position, at) for position, at in enumerate(selection) if isinstance(at, Window)]


def _replace(selection: Selection, position: int, entry: Window) -> Selection:
    return [*selection[:position], entry, *selection[position + 1 :]]


def _indices(selection: Selection) -> tuple[Any, ...]:
    return tuple(pl.ds(at.start, at.size) if isinstance(at, Window) else at for at in selection)


def pieces(window: Window, granule: int) -> list[Window]:
    """Windows of whole granules that cover a window."""
    whole = window.size // granule * granule
    if whole == window.size:
        return [window]
    last = Window(window.start + window.size - granule, granule)
    return [Window(window.start, whole), last] if whole else [last]


def _split(value: jax.Array, parts: Sequence[Window], axis: int) -> list[jax.Array]:
    """Cuts a part for each piece off `value`, and one more for anything left."""
    sizes = [piece.size for piece in parts]
    starts = [sum(sizes[:number]) for number in range(len(sizes) + 1)]
    ends = [*starts[1:], value.shape[axis]]
    return [slice_axis(value, s, e, axis) for s, e in zip(starts, ends, strict=True) if s < e]


def slice_axis(value: jax.Array, start: int, end: int, axis: int) -> jax.Array:
    """`lax.slice_in_dim` without the strides, which Mosaic refuses."""
    starts, ends = [0] * value.ndim, list(value.shape)
    starts[axis], ends[axis] = start, end
    return lax.slice(value, starts, ends)


def _store_once(ref: Any, selection: Selection, value: jax.Array) -> None:
    """Leaves the overlap between tiles to the earlier one, so any race reported is a real one."""
    overlapping = [each for each in enumerate(_windows(selection)) if each[1][1].overlap]
    if not overlapping:
        ref[_indices(selection)] = narrow(value, ref.dtype)
        return
    axis, (position, window) = overlapping[0]

    def store_from(skipped: int) -> None:
        rest = _replace(selection, position, Window(window.start + skipped, window.size - skipped))
        _store_once(ref, rest, slice_axis(value, skipped, window.size, axis))

    lax.cond(window.steps_back, lambda: store_from(window.overlap), lambda: store_from(0))
