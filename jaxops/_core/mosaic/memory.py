"""Loads and stores windows of any size, though a layout holds only whole spans."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import FP8S, narrow
from jaxops._core.elementwise import Evaluation, Graph
from jaxops._core.mosaic import versions
from jaxops._core.mosaic.layout import Layout, cut, slice_axis
from jaxops._core.mosaic.tiling import Index, Selection, Window, pieces, repeats
from jaxops._core.shapes import Shape, round_up


def load(
    layout: Layout,
    ref: jax.Ref,
    selection: Selection,
    dtype: DTypeLike | None = None,
    code_type: DTypeLike | None = None,
) -> jax.Array:
    """Loads the `pieces` of each window, broadcasting wherever `ref` has size 1.

    With a `code_type`, `ref` holds the bytes of that fp8 dtype.
    """
    windows = _windows(selection)
    stretched = [axis for axis, (at, _) in enumerate(windows) if ref.shape[at] == 1]
    kept = [axis for axis in range(len(windows)) if axis not in stretched]
    selection = [0 if size == 1 else at for at, size in zip(selection, ref.shape, strict=True)]
    shape = layout.padded_shape([window.size for _, window in windows])
    if kept:
        value = _load_pieces(layout.without(*stretched), ref, selection)
    else:
        value, stretched = layout.broadcast(ref[tuple(selection)], shape), []
    if code_type is not None:
        value = lax.bitcast_convert_type(value, code_type)
    value = convert(value, dtype or value.dtype)
    return layout.broadcast(value, shape, kept) if stretched else value


def store(layout: Layout, ref: jax.Ref, selection: Selection, value: jax.Array) -> None:
    """Stores what `load` would give. Overlapping tiles write the same bits twice."""
    for axis, (at, window) in enumerate(_windows(selection)):
        if len(both := pieces(window, layout.spans[axis])) > 1:
            for piece, part in zip(both, cut(value, [both[0].size], axis), strict=True):
                store(layout, ref, _replace(selection, at, piece), part)
            return
    if target_chip().interpreted:
        _store_once(ref, selection, value)
    else:
        versions.store(ref.at[_indices(selection)], value)


def zero_repeats(layout: Layout, value: jax.Array, window: Window, axis: int) -> jax.Array:
    """Zeroes the `repeats` of a loaded window, so that a sum counts each element once."""
    span = layout.spans[axis]
    repeated, applies = repeats(window, span)
    if not repeated:
        return value
    # Only the span in which the repeats end needs a comparison for each element.
    rest = repeated.stop % span
    ends = {repeated.start, repeated.stop - rest, round_up(repeated.stop, span)}
    parts = []
    for start, end in itertools.pairwise(sorted({0, *ends, value.shape[axis]})):
        part = slice_axis(value, start, end, axis)
        if start in repeated and end <= repeated.stop:
            part = jnp.where(applies, jnp.zeros_like(part), part)
        elif start in repeated:
            position = plgpu.broadcasted_iota(jnp.int32, part.shape, axis, layout=layout.mosaic)
            count = rest if applies is True else jnp.where(applies, rest, 0)
            part = lax.select(position >= count, part, jnp.zeros_like(part))
        parts.append(part)
    return lax.concatenate(parts, axis)


def convert(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The hardware widens fp8 only to float16, and joins the 16-bit dtypes only through float32."""
    if value.dtype in FP8S and value.dtype != dtype:
        value = value.astype(jnp.float16)
    return value if value.dtype == dtype else value.astype(jnp.float32).astype(dtype)


def evaluation(
    layout: Layout, shape: Shape, graph: Graph, load: Callable[[int], jax.Array]
) -> Evaluation:
    """That of a graph on a tile in registers."""
    return Evaluation(graph, load, lambda scalar: layout.broadcast(scalar, shape), convert)


def _load_pieces(layout: Layout, ref: jax.Ref, selection: Selection, axis: int = 0) -> jax.Array:
    windows = _windows(selection)
    if axis == len(windows):
        return plgpu.load(ref.at[_indices(selection)], layout=layout.mosaic, optimized=False)
    at, window = windows[axis]
    parts = [
        _load_pieces(layout, ref, _replace(selection, at, piece), axis + 1)
        for piece in pieces(window, layout.spans[axis])
    ]
    return lax.concatenate(parts, axis)


def _store_once(ref: jax.Ref, selection: Selection, value: jax.Array) -> None:
    """Leaves the overlap between tiles to the earlier one, so any race reported is a real one."""
    windows = _windows(selection)
    axis = next((axis for axis, (_, window) in enumerate(windows) if window.overlap), None)
    if axis is None:
        ref[_indices(selection)] = narrow(value, ref.dtype)
        return
    at, window = windows[axis]

    def store_from(skipped: int) -> None:
        rest = _replace(selection, at, Window(window.start + skipped, window.size - skipped))
        _store_once(ref, rest, slice_axis(value, skipped, window.size, axis))

    lax.cond(window.steps_back, lambda: store_from(window.overlap), lambda: store_from(0))


def _windows(selection: Selection) -> list[tuple[int, Window]]:
    """Each window, with its axis in the ref."""
    return [(at, entry) for at, entry in enumerate(selection) if isinstance(entry, Window)]


def _replace(selection: Selection, at: int, entry: Window) -> Selection:
    return [*selection[:at], entry, *selection[at + 1 :]]


def _indices(selection: Selection) -> tuple[pl.Slice | slice | Index, ...]:
    return tuple(pl.ds(at.start, at.size) if isinstance(at, Window) else at for at in selection)
