"""Which thread holds which element of an array in registers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike

from jaxops._core.mosaic.threads import LANES, WARPS, AxisLayout
from jaxops._core.shapes import Shape, round_up

type Combine = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A Mosaic register layout. Its arrays are a whole number of `spans` along each axis."""

    mosaic: Any
    """Pallas exports no base class for its layouts."""
    spans: Shape

    @staticmethod
    @functools.cache
    def of(
        *axes: AxisLayout,
        lane_order: tuple[int | None, ...] | None = None,
        register_width: int | None = None,
    ) -> "Layout":
        """Spare warps and lanes repeat the work of the others.

        `lane_order` lists the axes from the slowest lane index to the fastest. None stands for the
        spare lanes, which otherwise come first. `register_width` is the length of one vector
        register, by default the last axis's whole `vector_width`.
        """
        spans = tuple(axis.span for axis in axes)
        per_warp = tuple(axis.lanes * axis.vector_width for axis in axes)
        per_thread = tuple(axis.vector_width for axis in axes)
        per_register = (register_width or per_thread[-1],)
        tiling = plgpu.Tiling((spans, per_warp, per_thread, per_register)).canonicalize()

        # A canonical tiling has lost some dimensions of size 1, but the others keep their order.
        tiled_shape = tiling.tile_shape(spans)
        dims = [at - len(tiled_shape) for at, size in enumerate(tiled_shape) if size > 1]
        warp_dims = [dims.pop(0) for axis in axes if axis.warps > 1]
        lane_dims = {at: dims.pop(0) for at, axis in enumerate(axes) if axis.lanes > 1}

        def spare(copies: int) -> list[plgpu.Replicated]:
            return [plgpu.Replicated(copies)] if copies > 1 else []

        order = lane_order or tuple(range(len(axes)))
        spare_lanes = spare(LANES // math.prod(axis.lanes for axis in axes))
        lanes = {None: spare_lanes} | {at: [dim] for at, dim in lane_dims.items()}
        mosaic = plgpu.Layout.TILED(
            tiling,
            warp_dims=(*spare(WARPS // math.prod(axis.warps for axis in axes)), *warp_dims),
            lane_dims=tuple(
                dim
                for at in (order if None in order else (None, *order))
                for dim in lanes.get(at, [])
            ),
            vector_dim=-1,
        )
        return Layout(mosaic, spans)

    def without(self, *axes: int) -> "Layout":
        """The layout that a reduction over `axes` leaves."""
        kept = tuple(size for axis, size in enumerate(self.spans) if axis not in axes)
        return Layout(self.mosaic.reduce(axes), kept) if axes else self

    def padded_shape(self, sizes: Sequence[int]) -> Shape:
        """The shape in registers of windows with these sizes, repeated elements included."""
        return tuple(map(round_up, sizes, self.spans))

    def broadcast(self, value: ArrayLike, shape: Shape, axes: Sequence[int] = ()) -> jax.Array:
        """Stretches `value`, which lies along `axes`, to `shape`."""
        return plgpu.layout_cast(lax.broadcast_in_dim(value, shape, tuple(axes)), self.mosaic)

    def zeros(self, shape: Shape) -> jax.Array:
        return self.broadcast(jnp.float32(0), shape)

    def fold(self, value: jax.Array, axis: int, combine: Combine = jnp.add) -> jax.Array:
        """Combines the spans along `axis` into one, as a tree and without leaving any thread."""
        span = self.spans[axis]
        while (count := value.shape[axis] // span) > 1:
            half = count // 2 * span
            low, high, *odd = cut(value, [half, 2 * half], axis)
            value = lax.concatenate([combine(low, high), *odd], axis)
        return value


def slice_axis(value: jax.Array, start: int, end: int, axis: int) -> jax.Array:
    """`lax.slice_in_dim` without the strides, which Mosaic refuses."""
    starts, ends = [0] * value.ndim, list(value.shape)
    starts[axis], ends[axis] = start, end
    return lax.slice(value, starts, ends)


def cut(value: jax.Array, positions: Sequence[int], axis: int) -> list[jax.Array]:
    """`jnp.split` at ascending positions, without the empty parts."""
    bounds = zip([0, *positions], [*positions, value.shape[axis]], strict=True)
    return [slice_axis(value, start, end, axis) for start, end in bounds if start < end]
