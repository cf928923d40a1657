"""What a `Quantized` stores: its leaves, and the static facts that say how to read them."""

import dataclasses
import json
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core import blocks
from jaxops._core.blocks import Block
from jaxops._core.dtypes import E8M0, DType, as_numpy
from jaxops._core.formats import FORMATS, Format, stored_scale_dtype
from jaxops._core.shapes import Shape


class Leaves(NamedTuple):
    """All have one rank. Fp8 is held as bytes, or a CPU would convert a whole stack to scan it."""

    words: Any
    scale: Any
    zero_point: Any = None
    tensor_scale: Any = None
    """For each matrix or for each row."""
    column_order: Any = None
    """For each matrix, the true column of each stored one."""
    gradient_guard: Any = None
    """Zeros, where no other leaf is a float. A derivative needs one to reach its refusal."""


@dataclasses.dataclass(frozen=True)
class Storage:
    """The block and the padding are those of the matrix as it is stored."""

    dtype: DType
    scale_dtype: DType
    given_block: Block
    leaf_names: tuple[str, ...]
    padding: int = 0
    """The columns that fill up the last word of a row."""
    transposed: bool = False
    given_rank: int | None = None
    """For a vector or a scalar. When `vmap` stacks these, each keeps its own scales."""

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    def block(self, rank: int) -> Block:
        if self.given_rank is None or rank <= self.given_rank:
            return self.given_block
        return blocks.within_a_row(self.given_block) if self.given_rank else (1, 1)

    def shape(self, words: Any) -> Shape:
        if self.format.per_word == 1:
            return tuple(words.shape)
        return (*words.shape[:-1], words.shape[-1] * self.format.per_word - self.padding)

    @property
    def keys(self) -> list[str]:
        """The leaves' names in a checkpoint. They spell the format, so no other one can read it."""
        block = self.given_block
        block_name = block if isinstance(block, str) else "{}x{}".format(*block)
        words = f"values_{self.dtype}" + f"_padded_by_{self.padding}" * bool(self.padding)
        named = {
            "words": words + "_transposed" * self.transposed,
            "scale": f"scale_{self.scale_dtype}_by_{block_name}",
        }
        return [named.get(name, name) for name in self.leaf_names]

    def to_json(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), default=str).encode()

    @classmethod
    def from_json(cls, text: bytes) -> "Storage":
        fields = json.loads(text)
        fields["given_block"] = blocks.check_block(fields["given_block"])
        fields["leaf_names"] = tuple(fields["leaf_names"])
        return cls(**fields | {name: jnp.dtype(fields[name]) for name in ("dtype", "scale_dtype")})


def check_leaves(leaves: Leaves, storage: Storage) -> Leaves:
    """A transformation, or a function mapped over the leaves, may have cut or cast them."""
    leaves = jax.tree.map(jnp.asarray, leaves)
    expected = Leaves(
        storage.format.storage_dtype,
        stored_scale_dtype(storage.scale_dtype),
        storage.format.zero_point_dtype,
        jnp.dtype(jnp.float32),
        jnp.dtype(jnp.int32),
    )
    for name, leaf, dtype in zip(("values", *Leaves._fields[1:]), leaves, expected, strict=True):
        if leaf is None or dtype is None or leaf.dtype == dtype:
            continue
        if not (jnp.issubdtype(dtype, jnp.floating) and leaf.dtype in (jnp.float32, jnp.float64)):
            raise TypeError(
                f"A Quantized holds its {name} as {dtype}, but that leaf was cast to {leaf.dtype}. "
                "Leave it out of a tree-wide cast, with is_leaf."
            )
        # A cast to a wider float loses nothing.
        leaves = leaves._replace(**{name: leaf.astype(dtype)})
    rank = leaves.words.ndim
    if rank < (2 if storage.transposed else storage.format.per_word > 1):
        raise ValueError(
            "A transposed Quantized cannot be mapped over its last two axes, nor a four-bit one "
            "over its last. Map over its dequantize()."
        )
    for grid in jax.tree.leaves((leaves.scale, leaves.zero_point)):
        _check_grid("scale", grid, storage.block(rank), storage.shape(leaves.words))
    return leaves


def fit_scale(scale: Any, block: Block, shape: Shape, weights: Format) -> tuple[jax.Array, DType]:
    """Gives scales, as a checkpoint stores them, the form of a leaf. Also gives their dtype."""
    scale = _as_array("scale", scale)
    dtype = E8M0 if scale.dtype == jnp.uint8 else scale.dtype
    if dtype not in weights.scale_dtypes:
        if not jnp.isdtype(dtype, ("real floating", "signed integer")):
            raise TypeError(f"scale is {dtype}; use a float dtype, or uint8 for e8m0.")
        scale, dtype = scale.astype(jnp.float32), jnp.dtype(jnp.float32)
    if dtype.itemsize == 1:
        is_numpy = isinstance(scale, np.ndarray)
        scale = scale.view(np.uint8) if is_numpy else lax.bitcast_convert_type(scale, jnp.uint8)
    return _fit_grid("scale", scale, block, shape), dtype


def fit_zero_point(
    zero_point: Any, scale: jax.Array, block: Block, shape: Shape, weights: Format
) -> jax.Array:
    zero_point, dtype = _as_array("zero_point", zero_point), weights.zero_point_dtype
    if dtype is None:
        raise TypeError(f"zero_point needs integer values, and these are {weights.dtype}.")
    if not jnp.issubdtype(zero_point.dtype, jnp.integer):
        raise TypeError(f"zero_point is {zero_point.dtype}; use integers.")
    if isinstance(zero_point, jax.core.Tracer):
        least, most = (int(getattr(jnp.iinfo(zero_point.dtype), end)) for end in ("min", "max"))
    else:
        numbers = np.asarray(zero_point)
        numbers = numbers if numbers.dtype.kind in "iu" else numbers.astype(np.int8)
        least, most = int(numbers.min(initial=0)), int(numbers.max(initial=0))
    if least < jnp.iinfo(dtype).min or most > jnp.iinfo(dtype).max:
        raise ValueError(
            f"zero_point, of {zero_point.dtype}, reaches from {least} to {most}; for "
            f"{weights.dtype} values it must fit {dtype}."
        )
    zero_point = zero_point.astype(dtype)
    if zero_point.size == 1:
        return jnp.zeros_like(scale, dtype) + zero_point.reshape(())
    return _fit_grid("zero_point", zero_point, block, shape)


def fit_tensor_scale(tensor_scale: Any, shape: Shape) -> jax.Array:
    tensor_scale = _as_array("tensor_scale", tensor_scale)
    if not jnp.isdtype(tensor_scale.dtype, ("real floating", "signed integer")):
        raise TypeError(f"tensor_scale is {tensor_scale.dtype}; use a float dtype.")
    by_row = tensor_scale.ndim == len(shape) > 1 and tensor_scale.shape[-2] != 1
    block: Block = "row" if by_row else "tensor"
    return _fit_grid("tensor_scale", tensor_scale.astype(jnp.float32), block, shape)


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple) and any(
        isinstance(v, jax.Array) for v in jax.tree.leaves(value)
    ):
        return jnp.asarray(value)
    return value if isinstance(value, jax.Array) else as_numpy(name, value)


def _fit_grid(name: str, grid: Any, block: Block, shape: Shape) -> jax.Array:
    expected = blocks.scale_shape(block, shape)
    whole_axes = {"tensor": (-2, -1), "row": (-1,), "column": (-2,)}.get(block, ())  # type: ignore[arg-type]
    without_whole = tuple(
        expected[axis] for axis in range(-len(shape), 0) if axis not in whole_axes
    )
    # ModelOpt leaves an axis of size 1 where each axis of a block was.
    with_block_axes = (*expected[:-1], 1, *expected[-1:], 1)
    if grid.size == 1 and (block == "tensor" or math.prod(expected) == 1):
        grid = grid.reshape((1,) * len(shape))
    elif grid.shape in (without_whole, with_block_axes):
        grid = grid.reshape(expected)
    return _check_grid(name, jnp.asarray(grid), block, shape)


def _check_grid(name: str, grid: jax.Array, block: Block, shape: Shape) -> jax.Array:
    expected = blocks.scale_shape(block, shape)
    fits = len(expected) == grid.ndim and grid.shape[-2:] == expected[-2:]
    if not fits or any(
        size not in (1, full) for size, full in zip(grid.shape, expected, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {grid.shape}, but values of shape {shape} with block={block!r} "
            f"need the shape {expected}. Check the block, and that no index splits one."
        )
    return grid
