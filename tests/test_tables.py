"""The hipDNN, rocBLAS and MIOpen shapes, each on the implementation that it gets by default."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.shapes import SHAPES
from tests import oracle
from tests.ops.test_rms_norm_gradients import gradients
from tests.support import DTYPES, normal

# The oracle needs several float64 copies, so above this it sees only the ends of an axis.
WHOLE_ELEMENTS = 2**22
# Larger matrices are tested in bfloat16.
MOST_BYTES = 2**31


def case(*values, elements, quick=False):
    is_quick = quick and elements <= 2**16
    return pytest.param(*values, id=str(values), marks=() if is_quick else pytest.mark.slow)


def random(seed, shape, dtype):
    """A prime period keeps large arrays cheap, and their rows distinct."""
    size = min(math.prod(shape), 1000003)
    period = normal(seed, size, np.float64) + 1j * normal(seed + 9, size, np.float64)
    period = (period if "complex" in dtype else period.real).astype(jnp.dtype(dtype))
    return np.resize(period, shape)


def norm_cases():
    for table in ("small", "medium", "large", "widths", "skinny", "models"):
        for entry, dtype in zip(SHAPES["rms_norm"][table], itertools.cycle(DTYPES)):
            shape, axis = tuple(entry["shape"]), tuple(entry["axis"])
            yield case(shape, axis, dtype, elements=math.prod(shape), quick=table == "small")


@pytest.mark.parametrize(("shape", "axis", "dtype"), list(norm_cases()))
def test_rms_norm(shape, axis, dtype):
    x, dy = random(0, shape, dtype), random(1, shape, dtype)
    weight = random(2, [size if at in axis else 1 for at, size in enumerate(shape)], dtype)
    y = np.asarray(jaxops.rms_norm(x, weight, axis=axis))
    dx, dweight, _ = jax.device_get(jax.jit(lambda *a: gradients(*a, axis=axis))(x, weight, dy))
    rows = slice(None) if x.size <= WHOLE_ELEMENTS else [0, -1]
    oracle.check_rms_norm(y[rows], x[rows], weight, axis=axis)
    oracle.check_rms_norm_gradients(x[rows], weight, dy[rows], dx=[dx[rows]], axis=axis)
    others = tuple(at for at in range(x.ndim) if at not in axis)
    total = sizes = 0
    for part in np.array_split(np.arange(len(x)), min(len(x), 1 + x.size // WHOLE_ELEMENTS)):
        terms = oracle.rms_norm(x[part], axis=axis) * oracle.exact(dy[part])
        total, sizes = total + terms.sum(others), sizes + abs(terms).sum(others)
    oracle.check_within(dweight.reshape(total.shape), total, oracle.SUM_BOUND * sizes)


def gemv_cases():
    dtypes = itertools.cycle([*DTYPES, "float64", "complex64", "complex128", "bfloat16"])
    for name, table in SHAPES["gemv"].items():
        for size, batch, trans in itertools.product(table["sizes"], table["batch"], table["trans"]):
            dtype = next(dtypes)
            # The tables are column-major, so the memory is the transpose and `trans` flips.
            shape, trans = (size, trans) if trans == "C" else (size[::-1], "NT"[trans == "N"])
            shape = (*(() if batch is None else (batch,)), *shape)
            if math.prod(shape) * jnp.dtype(dtype).itemsize > MOST_BYTES:
                dtype = "bfloat16"
            quick = name in ("small", "empty") and batch in (None, 0)
            if name != "past_int32":
                yield case(shape, trans, dtype, elements=math.prod(shape), quick=quick)


@pytest.mark.parametrize(("shape", "trans", "dtype"), list(gemv_cases()))
def test_gemv(shape, trans, dtype):
    *batch, rows, columns = shape
    outputs, terms = (rows, columns) if trans == "N" else (columns, rows)
    a, x = random(0, shape, dtype), random(1, (*batch, terms), dtype)
    y = random(2, (*batch, outputs), dtype)
    with jax.enable_x64(dtype in ("float64", "complex128")):
        result = np.asarray(jaxops.gemv(a, x, y, alpha=2.0, beta=-1.0, trans=trans))
    if a.size > WHOLE_ELEMENTS:
        ends = [0, outputs // 2, -1]
        a, y, result = a.take(ends, -2 if trans == "N" else -1), y[..., ends], result[..., ends]
    oracle.check_gemv(result, a, x, y, alpha=2, beta=-1, trans=trans)


@pytest.mark.parametrize(("alpha", "beta"), SHAPES["gemv_scalars"]["alpha_beta"])
def test_gemv_scalars(alpha, beta):
    a, x, y = normal(0, (100, 200)), normal(1, 200), normal(2, 100)
    ignored_or = [np.full_like(v, np.nan) if f == 0 else v for v, f in ((a, alpha), (y, beta))]
    result = jaxops.gemv(ignored_or[0], x, ignored_or[1], alpha=alpha, beta=beta)
    oracle.check_gemv(np.asarray(result), a, x, y, alpha=alpha, beta=beta)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_gemv_scalars_for_each_batch_entry(dtype):
    factors = np.array(SHAPES["gemv_scalars"]["alpha_beta"], dtype)
    if dtype == "complex64":
        factors += 1j * np.resize(SHAPES["gemv_scalars"]["alpha_beta_imaginary"], factors.shape)
    a, x, y = (
        random(i, (len(factors), *s), dtype) for i, s in enumerate([(50, 200), (200,), (50,)])
    )
    alpha, beta = factors.T
    result = jaxops.gemv(a, x, y, alpha=alpha, beta=beta)
    oracle.check_gemv(np.asarray(result), a, x, y, alpha=alpha, beta=beta)


@pytest.mark.parametrize(("incx", "incy"), SHAPES["gemv_scalars"]["incx_incy"])
def test_gemv_strides_as_slices(incx, incy):
    def sliced(a, x, y):
        return a[:, :30], x[::incx], y[::incy]

    operands = normal(0, (20, 37)), normal(1, 30 * abs(incx)), normal(2, 20 * abs(incy))
    result = jax.jit(lambda *operands: jaxops.gemv(*sliced(*operands)))(*operands)
    oracle.check_gemv(np.asarray(result), *sliced(*operands))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        case(tuple(shape), dtype, elements=math.prod(shape), quick=dtype == "float16")
        for shape, dtype in itertools.product(SHAPES["allclose"]["shapes"], DTYPES)
    ],
)
def test_allclose(shape, dtype):
    a = jnp.asarray(random(0, shape, dtype))
    assert jaxops.allclose(a, a)
    for position in (0, a.size // 2, a.size - 1):
        assert not jaxops.allclose(a, a.at[np.unravel_index(position, shape)].add(1))
