"""How to quantise. A recipe is hashable, so it can be a static argument."""

import dataclasses
from typing import ClassVar, Self

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._core.blocks import Block, check_block
from jaxops._core.dtypes import E8M0, FP8S, KERNEL_FLOATS, check_dtype
from jaxops._core.formats import E4M3, FORMATS, Format


class Recipe:
    """The values' dtype, which elements share a scale, and the scales' dtype."""

    dtype: DTypeLike
    block: Block
    scale_dtype: DTypeLike
    symmetric: bool = True
    """If not, each block also has a zero point."""
    has_tensor_scale: ClassVar[bool] = False

    @property
    def format(self) -> Format:
        return FORMATS[jnp.dtype(self.dtype)]

    def with_block(self, block: Block) -> Self:
        return dataclasses.replace(self, block=block)  # type: ignore[type-var]

    def __post_init__(self) -> None:
        self._set(block=check_block(self.block))

    def _set(self, **checked: object) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True)
class Fp8(Recipe):
    """Eight-bit floats.

    Attributes:
      dtype: `float8_e4m3fn`, `float8_e5m2`, `float8_e4m3fnuz` or `float8_e5m2fnuz`.
      block: "tensor", "row", "column", or the sizes along the last two axes, such as `(128, 128)`.
      scale_dtype: `float32`, or `float8_e8m0fnu` for powers of two.

    Example:
      >>> mxfp8 = jaxops.Fp8(block=(1, 32), scale_dtype=jnp.float8_e8m0fnu)
      >>> jaxops.quantize(jnp.ones((4, 64)), mxfp8).scale.shape
      (4, 2)
    """

    dtype: DTypeLike = jnp.float8_e4m3fn
    block: Block = "row"
    scale_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        scale_dtype = check_dtype("scale_dtype", self.scale_dtype, (jnp.dtype(jnp.float32), E8M0))
        self._set(dtype=check_dtype("dtype", self.dtype, FP8S), scale_dtype=scale_dtype)
        super().__post_init__()


class _Integers(Recipe):
    bits: ClassVar[int]

    def __post_init__(self) -> None:
        if self.symmetric not in (True, False):
            raise TypeError(f"symmetric={self.symmetric!r} must be True or False.")
        self._set(
            dtype=jnp.dtype(f"int{self.bits}" if self.symmetric else f"uint{self.bits}"),
            scale_dtype=check_dtype("scale_dtype", self.scale_dtype, KERNEL_FLOATS),
        )
        super().__post_init__()


@dataclasses.dataclass(frozen=True)
class Int8(_Integers):
    """Eight-bit integers: int8 if symmetric, and otherwise uint8 with zero points.

    Attributes:
      block: As for `Fp8`.
      symmetric: Whether a block's range is centred on zero.
      scale_dtype: `float32`, `bfloat16` or `float16`.

    Example:
      >>> print(jaxops.quantize(jnp.array([[-1.0, 0.25]]), jaxops.Int8()).values)
      [[-127   32]]
    """

    bits: ClassVar[int] = 8
    block: Block = "row"
    _: dataclasses.KW_ONLY
    symmetric: bool = True
    scale_dtype: DTypeLike = jnp.float32


@dataclasses.dataclass(frozen=True)
class Int4(_Integers):
    """Four-bit integers: int4 if symmetric, and otherwise uint4 with zero points.

    The attributes are those of `Int8`.

    Example:
      >>> q = jaxops.quantize(jnp.array([[-5.0, 0.0, 10.0]]), jaxops.Int4())
      >>> print(q.zero_point, q.dequantize())
      [[5]] [[-5.  0. 10.]]
    """

    bits: ClassVar[int] = 4
    block: Block = (1, 128)
    _: dataclasses.KW_ONLY
    symmetric: bool = False
    scale_dtype: DTypeLike = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Mxfp4(Recipe):
    """`float4_e2m1fn` values, with a power of two for each block.

    Example:
      >>> print(jaxops.quantize(jnp.array([[12.0, 1.0]]), jaxops.Mxfp4()).scale)
      [[2]]
    """

    block: Block = (1, 32)
    dtype = jnp.dtype(jnp.float4_e2m1fn)
    scale_dtype = E8M0


@dataclasses.dataclass(frozen=True)
class Nvfp4(Recipe):
    """`float4_e2m1fn` values, with an e4m3fn scale for each block and a float32 for each matrix.

    Example:
      >>> q = jaxops.quantize(jnp.ones((4, 64)), jaxops.Nvfp4())
      >>> q.scale.shape, q.tensor_scale.shape
      ((4, 4), (1, 1))
    """

    block: Block = (1, 16)
    dtype = jnp.dtype(jnp.float4_e2m1fn)
    scale_dtype = E4M3
    has_tensor_scale: ClassVar[bool] = True
