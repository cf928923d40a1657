"""The true values in NumPy float64, and the contracts' bounds. It shares no code with the ops."""

import ml_dtypes
import numpy as np

from jaxops import Quantized
from jaxops.testing import assert_max_ulp

SUM_BOUND = 2.0**-18


def exact(array):
    if isinstance(array, Quantized):
        scale, zero_point = scaling(array)
        with np.errstate(invalid="ignore"):
            return (exact(array.values) - zero_point) * scale
    array = np.asarray(array)
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def scaling(q):
    """Each element's scale and zero point."""
    scale = spread(exact(q.scale), q.block, q.shape)
    zero_point = 0 if q.zero_point is None else spread(exact(q.zero_point), q.block, q.shape)
    return scale if q.tensor_scale is None else scale * exact(q.tensor_scale), zero_point


def _block_of_each(block, shape):
    """The row and the column of each element's block."""
    rows, columns = np.indices((1, 1, *shape)[-2:])
    whole = max(shape, default=0) + 1
    named = {"tensor": (whole, whole), "row": (1, whole), "column": (whole, 1)}
    height, width = named.get(block, block)
    return rows // height, columns // width


def spread(scale, block, shape):
    """Each element's scale."""
    spread = np.atleast_2d(scale)[..., *_block_of_each(block, shape)]
    return spread.reshape(shape) if len(shape) < 2 else spread


def _largest_in_each_block(magnitudes, block):
    rows, columns = _block_of_each(block, magnitudes.shape)
    magnitudes = np.atleast_2d(magnitudes)
    largest = np.zeros((*magnitudes.shape[:-2], rows.max() + 1, columns.max() + 1))
    np.maximum.at(largest, (..., rows, columns), magnitudes)
    return largest.max(keepdims=True) if block == "tensor" else largest


def block_maxima(magnitudes, block):
    """For each element, the largest in its block."""
    return spread(_largest_in_each_block(magnitudes, block), block, magnitudes.shape)


def to_fp8(values, dtype):
    """The nearest value, with ties to the even code, found by search. It saturates."""
    with np.errstate(invalid="ignore"):
        sizes = exact(np.arange(128, dtype=np.uint8).view(dtype))
        values = exact(values)
    sizes = sizes[np.isfinite(sizes)]
    middles = (sizes[1:] + sizes[:-1]) / 2
    down, up = (np.searchsorted(middles, abs(values), side) for side in ("left", "right"))
    nearest = sizes[np.where(down % 2 == 0, down, up)]
    return np.where(np.isnan(values), np.nan, np.copysign(nearest, values))


def check_quantized(q, x, recipe, slack=0.0):
    """`slack` is the relative error that `x` may already have."""
    x, largest = exact(x), float(ml_dtypes.finfo(recipe.dtype).max)
    assert (q.shape, q.dtype, q.block) == (x.shape, recipe.dtype, recipe.block)
    assert (q.scale.dtype, q.scale.ndim) == (recipe.scale_dtype, x.ndim)
    amax = _largest_in_each_block(np.where(np.isfinite(x), abs(x), 0), recipe.block)
    expected = np.where(amax == 0, 1, np.maximum(amax / largest, 2.0**-126))
    if recipe.scale_dtype != np.float32:
        expected = 2 ** np.ceil(np.log2(expected))
    expected = expected.reshape(expected.shape[expected.ndim - x.ndim :])
    np.testing.assert_allclose(
        exact(q.scale), np.broadcast_to(expected, q.scale.shape), rtol=4e-7 + slack
    )
    quotient = x / spread(exact(q.scale), q.block, q.shape)
    assert_max_ulp(np.asarray(q.values), np.clip(quotient, -largest, largest), 0.5001)


@np.errstate(all="ignore")
def _normalise(x, axis, eps):
    x = exact(x)
    inverse_rms = 1 / np.sqrt(np.mean(x * x, axis, keepdims=True) + float(np.float32(eps)))
    return x * inverse_rms, inverse_rms


def _gain(weight, weight_offset):
    return 1.0 if weight is None else exact(weight) + float(np.float32(weight_offset))


def rms_norm(x, weight=None, *, axis=-1, eps=1e-6, bias=None, weight_offset=0.0):
    """The weight and the bias broadcast as NumPy's do."""
    scaled = _normalise(x, axis, eps)[0] * _gain(weight, weight_offset)
    return scaled if bias is None else scaled + exact(bias)


def check_rms_norm(y, x, weight=None, *, bias=None, **options):
    expected = rms_norm(x, weight, bias=bias, **options)
    magnitude = None
    if bias is not None:
        terms = np.maximum(abs(rms_norm(x, weight, **options)), abs(exact(bias)))
        magnitude = np.maximum(terms, abs(expected))
    assert y.shape == expected.shape
    assert_max_ulp(y, expected, 0.51 if y.dtype.itemsize == 2 else 8, magnitude=magnitude)


def _half_gap(actual, expected):
    limits = ml_dtypes.finfo(actual.dtype)
    size = np.maximum(np.maximum(abs(expected), abs(exact(actual))), float(limits.smallest_normal))
    return np.ldexp(0.5, np.frexp(size)[1] - 1 - limits.nmant)


def check_within(actual, expected, slack):
    """Half an ULP for the one rounding, plus the slack."""
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(exact(actual)[~finite], expected[~finite])
    with np.errstate(invalid="ignore"):
        difference = exact(actual) - expected
        error = np.maximum(abs(difference.real), abs(difference.imag))
        share = (error / (_half_gap(actual, expected) + slack))[finite]
    assert np.all(share <= 1), f"the error is {np.max(share):.3f} times its bound"


def _sum_to(terms, shape):
    padded = (1,) * (terms.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != terms.shape[axis])
    return terms.sum(axes).reshape(shape)


def check_rms_norm_gradients(
    x,
    weight,
    dy,
    *,
    dx=(),
    dweight=None,
    dbias=None,
    dsum=0.0,
    axis=-1,
    eps=1e-6,
    weight_offset=0.0,
):
    """`dx` lists the gradients of x and of the residual."""
    unit, inverse_rms = _normalise(x, axis, eps)
    dy, dsum = exact(dy), exact(dsum)
    g = dy * _gain(weight, weight_offset)
    expected = inverse_rms * (g - unit * np.mean(g * unit, axis, keepdims=True)) + dsum
    size = inverse_rms * (abs(g) + abs(unit) * np.mean(abs(g * unit), axis, keepdims=True))
    size = size + abs(dsum)
    for gradient in dx:
        if gradient.dtype == np.float32:
            assert_max_ulp(gradient, expected, 16, magnitude=size)
        else:
            check_within(gradient, expected, 16 * 2.0**-23 * size)
    for gradient, terms in ((dweight, dy * unit), (dbias, dy)):
        if gradient is not None:
            total, sizes = (_sum_to(each, gradient.shape) for each in (terms, abs(terms)))
            check_within(gradient, total, SUM_BOUND * sizes)


@np.errstate(invalid="ignore")
def gemv(a, x, y=None, *, alpha=1.0, beta=1.0, trans="N"):
    a = exact(a)
    a = {"N": a, "T": a.mT, "C": a.mT.conj()}[trans]
    alpha, beta = exact(alpha)[..., None], exact(beta)[..., None]
    result = np.where(alpha == 0, 0, alpha * (a @ exact(x)[..., None])[..., 0])
    return result if y is None else result + np.where(beta == 0, 0, beta * exact(y))


def check_gemv(result, a, x, y=None, *, alpha=1.0, beta=1.0, trans="N"):
    expected = gemv(a, x, y, alpha=alpha, beta=beta, trans=trans)
    a, x, y, alpha, beta = (None if v is None else abs(exact(v)) for v in (a, x, y, alpha, beta))
    is_double = ml_dtypes.finfo(result.dtype).bits == 64
    bound = SUM_BOUND * (2.0**-29 if is_double else 1)
    check_within(result, expected, bound * gemv(a, x, y, alpha=alpha, beta=beta, trans=trans))


def check_prefill(result, q, x, trans="N"):
    """`check_gemv`, where each weight may first be rounded to the precision of the vectors."""
    rounding = 2.0 ** -(ml_dtypes.finfo(x.dtype).nmant + 1)
    sizes = gemv(abs(exact(q)), abs(exact(x)), trans=trans)
    check_within(result, gemv(q, x, trans=trans), (rounding + SUM_BOUND) * sizes)


@np.errstate(all="ignore")
def allclose(a, b, rtol=1e-5, atol=1e-8, equal_nan=False):
    return np.allclose(exact(a), exact(b), exact(rtol), exact(atol), equal_nan)
