"""The norm and its derivatives in `jax.numpy`."""

import dataclasses
import functools
import math as scalar_math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import fp8
from jaxops._core.dtypes import DType, arithmetic_dtype, narrow, widen
from jaxops._core.elementwise import Evaluation
from jaxops._core.shapes import full_shape
from jaxops._core.sharding.axes import MeshAxes
from jaxops._ops.quantize.reference import quantize
from jaxops._ops.quantize.signature import Operands as QuantizeOperands
from jaxops._ops.quantize.signature import Options as QuantizeOptions
from jaxops._ops.rms_norm import graphs, math
from jaxops._ops.rms_norm.signature import (
    BackwardOperands,
    BackwardOptions,
    FusedOperands,
    FusedOptions,
    MaximaOptions,
    Operands,
    Options,
    TangentOperands,
)

_SHRUNK_EXPONENT = 40
# A shrunk row of up to 2^35 elements has a mean square that does not feel such an eps.
_NEGLIGIBLE_EPS = 2.0**19


@dataclasses.dataclass(frozen=True)
class _Rows:
    axes: tuple[int, ...]
    length: int
    mesh_axes: MeshAxes

    @classmethod
    def of(cls, x: jax.Array, options: Options) -> "_Rows":
        own = scalar_math.prod(x.shape[axis] for axis in options.axes)
        length = own * scalar_math.prod(map(lax.axis_size, options.mesh_axes))
        return cls(options.axes, length or 1, options.mesh_axes)

    def sums(self, *terms: jax.Array) -> list[jax.Array]:
        sums = [jnp.sum(term, self.axes, keepdims=True) for term in terms]
        return list(lax.psum(jnp.stack(sums), self.mesh_axes)) if self.mesh_axes else sums

    def spread(self, per_row: jax.Array) -> jax.Array:
        return per_row

    def constant(self, value: float, dtype: DType) -> jax.Array:
        # XLA would turn (x * c) * (x * c) into (x * x) * c^2, which undoes the rescaling.
        return lax.optimization_barrier(jnp.asarray(value, dtype))


def forward(operands: Operands, options: Options) -> list[jax.Array]:
    x, residual, weight, bias = _widen_all(operands, options)
    sums = []
    if residual is not None:
        sums.append((x + residual).astype(operands.sum_dtype))
        x = widen(sums[0], x.dtype)
    unit = _normalise(
        _Rows.of(x, options), x, operands.sum_dtype, options.eps, _for_one_kernel
    ).unit
    y = math.affine(unit, weight, bias, options.weight_offset)
    results = [narrow(y, options.out_dtype)]
    if options.recipe:
        codes, scale = quantize(QuantizeOperands(y[None], None), QuantizeOptions(options.recipe, 2))
        results = [codes[0], scale[0]]
    return [*results, *(jnp.broadcast_to(total, y.shape) for total in sums)]


def maxima(operands: Operands, options: MaximaOptions) -> list[jax.Array]:
    return [column_maxima(*forward(operands, options.norm))]


def column_maxima(y: jax.Array) -> jax.Array:
    return fp8.finite_size(y).max(-2, keepdims=True)


def tangent(operands: TangentOperands, options: Options) -> list[jax.Array]:
    """The tangents of the result and of the sum."""
    x, weight, dx, dresidual, dweight, dbias = _widen_all(operands, options)
    rows = _Rows.of(x, options)
    normalised = _normalise(rows, x, operands.x.dtype, options.eps)
    dsums = [term for term in (dx, dresidual) if term is not None]
    dsum = functools.reduce(jnp.add, dsums) if dsums else jnp.zeros_like(x)
    terms = [] if dbias is None else [dbias]
    if dsums:
        dunit = math.apply_jacobian(normalised, dsum, math.component_along(rows, normalised, dsum))
        terms.append(math.apply_gain(dunit, weight, options.weight_offset))
    if dweight is not None:
        terms.append(normalised.unit * dweight)
    dy = functools.reduce(jnp.add, terms).astype(options.out_dtype)
    return [
        jnp.broadcast_to(each, full_shape(operands))
        for each in (dy, narrow(dsum, operands.x.dtype))
    ]


def backward(operands: BackwardOperands, options: BackwardOptions) -> list[jax.Array]:
    norm = options.norm
    x, weight, dy, dsum = _widen_all(operands, norm)
    dy = jnp.broadcast_to(dy, full_shape(operands))
    rows = _Rows.of(x, norm)
    normalised = _normalise(rows, x, operands.x.dtype, norm.eps)
    gained = math.apply_gain(dy, weight, norm.weight_offset)
    dx = math.apply_jacobian(normalised, gained, math.component_along(rows, normalised, gained))
    if dsum is not None:
        dx = dx + dsum
    gradients = [narrow(dx, dtype) for dtype in options.input_dtypes]
    for terms, dtype in ((dy * normalised.unit, options.weight_dtype), (dy, options.bias_dtype)):
        if dtype is not None:
            gradients.append(narrow(jnp.sum(terms, options.summed_axes, keepdims=True), dtype))
    return gradients


def fused(operands: FusedOperands, options: FusedOptions) -> list[jax.Array]:
    graph, norm = options.graph, options.norm
    values = Evaluation.on_arrays(graph, operands.arrays, full_shape(operands))
    x = values[options.x]
    rows = _Rows.of(x, norm)
    formula = _for_one_kernel if options.direction is None else math.normalise
    normalised = _normalise(rows, x, graph.dtype(options.x), norm.eps, formula)
    values.given[graphs.UNIT] = normalised.unit
    if options.direction is not None:
        direction = values[options.direction]
        along = math.component_along(rows, normalised, direction)
        values.given[graphs.PULLED_BACK] = math.apply_jacobian(normalised, direction, along)
    results = [narrow(values.unrounded(number), graph.dtype(number)) for number in options.results]
    sums = (jnp.sum(values[each], options.summed_axes, keepdims=True) for each in options.terms)
    return [*results, *map(narrow, sums, options.parameter_dtypes)]


def _widen_all[T](operands: T, options: Options) -> T:
    dtype = arithmetic_dtype(options.out_dtype, *(a.dtype for a in jax.tree.leaves(operands)))
    return jax.tree.map(lambda array: widen(array, dtype), operands)


def _for_one_kernel(rows: _Rows, x: jax.Array, stored: DType, eps: float) -> math.Normalised:
    """On a GPU, XLA fuses the whole forward pass only if its reductions follow each other."""
    side_by_side = functools.partial(math.normalise, rows, stored=stored, eps=eps)
    can_shrink = x.dtype == jnp.float32 and eps <= _NEGLIGIBLE_EPS and not rows.mesh_axes
    if not (can_shrink and math.squares_can_overflow(stored, x.dtype)):
        return side_by_side(x)
    in_sequence = functools.partial(_shrink_and_normalise, rows, eps)
    return lax.platform_dependent(x, cuda=in_sequence, default=side_by_side)


def _shrink_and_normalise(rows: _Rows, eps: float, x: jax.Array) -> math.Normalised:
    shrink = _shrinking_factor(rows, x)
    unit, factor, prescale = math.normalise(rows, x * shrink, None, eps)
    return math.Normalised(unit, factor, shrink if prescale is None else shrink * prescale)


def _shrinking_factor(rows: _Rows, x: jax.Array) -> jax.Array:
    """1, or the power of two that brings a row's largest size down to `_SHRUNK_EXPONENT`."""
    largest = jnp.max(jnp.abs(x), rows.axes, keepdims=True, initial=2.0**_SHRUNK_EXPONENT)
    exponent_bits = lax.bitcast_convert_type(largest, jnp.int32) & (0xFF << 23)
    excess = exponent_bits - ((127 + _SHRUNK_EXPONENT) << 23)
    return lax.bitcast_convert_type((127 << 23) - excess, jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 2, 3, 4))
def _normalise(
    rows: _Rows, x: jax.Array, stored: DType, eps: Any, formula: Any = math.normalise
) -> math.Normalised:
    return formula(rows, x, stored, eps)


@_normalise.defjvp
def _normalise_jvp(
    rows: _Rows, stored: DType, eps: Any, formula: Any, primals: Any, tangents: Any
) -> Any:
    """Differentiating the sums themselves would meet the infinities of the unused scales."""
    (x,), (dx,) = primals, tangents
    normalised = _normalise(rows, x, stored, eps, formula)
    along = math.component_along(rows, normalised, dx)
    return normalised, math.Normalised(
        math.apply_jacobian(normalised, dx, along),
        -normalised.factor * math.over_rms(normalised, along),
        jax.tree.map(jnp.zeros_like, normalised.prescale),
    )
