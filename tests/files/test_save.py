import json
import resource
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxops
from jaxops import Quantized, load_safetensors, save_safetensors
from jaxops._core.formats import FORMATS
from jaxops._core.quantized import with_column_order
from tests.support import assert_same_bits, full, normal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_round_trips(path, **tensors):
    save_safetensors(path, tensors)
    loaded = load_safetensors(path)
    assert jax.tree.structure(loaded) == jax.tree.structure(tensors)
    jax.tree.map(assert_same_bits, loaded, tensors)


def codes(shape, dtype):
    """Every code in turn, NaNs and the negative zero included."""
    count = 2 ** FORMATS[jnp.dtype(dtype)].bits
    return np.resize(np.arange(count, dtype=np.uint8), shape).view(dtype)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_code_of_every_format(dtype, path):
    q = Quantized(codes((2, 5, 37), dtype), normal(0, (2, 3, 3), "bfloat16"), (2, 16))
    assert_round_trips(path, q=q, transposed=q.mT)


def test_every_part_and_rank(path):
    zeros, order = np.arange(16).reshape(2, 4, 2), np.argsort(normal(0, (2, 9)))
    affine = Quantized(codes((2, 4, 9), "uint4"), normal(1, (2, 4, 2)), (1, 5), zero_point=zeros)
    small_scales = codes((2, 4, 2), "float8_e4m3fn")
    e2m1 = codes((2, 4, 32), "float4_e2m1fn")
    nvfp4 = Quantized(e2m1, small_scales, (1, 16), tensor_scale=[2.0, 3.0])
    assert_round_trips(
        path,
        ordered=with_column_order(affine, order).mT,
        nvfp4=nvfp4,
        rows=nvfp4[np.array([0, 1]), np.array([2, 3])],
        mxfp4=Quantized(e2m1, small_scales.view(np.uint8), (1, 16)),
        vector=Quantized(codes(3, "int4"), 2.0, "tensor"),
        scalar=Quantized(codes((), "int8"), 2.0, "tensor", zero_point=-3),
        empty=Quantized(codes((0, 8), "int4"), full((0, 1), 1), "row"),
        columns=Quantized(codes((2, 3), "int8"), normal(2, 3, "float16"), "column"),
    )


def test_a_matrix_of_many_slabs_on_several_devices(path):
    q = Quantized(codes((1200, 1001), "int4"), normal(0, 1200), "row")
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("model",))
    assert_round_trips(
        path, q=jax.device_put(q, q.shardings(jax.NamedSharding(mesh, jax.P("model"))))
    )


def test_plain_arrays(path):
    matrix = normal(0, (3, 4))
    assert_round_trips(
        path,
        strided=matrix.T[::-1],
        wide=np.float64(1 + 2**-40),
        fp8=jnp.asarray(codes(256, "float8_e4m3fn")),
        qweight=full((2, 2), 1, "int32"),
    )
    assert list(load_safetensors(path, prefix="wi")) == ["wide"]
    save_safetensors(path, {"big-endian": matrix.astype(">f4")})
    assert_same_bits(load_safetensors(path.parent)["big-endian"], matrix)


def test_the_file_is_as_documented(path):
    values = np.array([[1, -2, 3]], jnp.int4)
    save_safetensors(path, {"w": Quantized(values, [0.5], "row", zero_point=1).T})
    with safetensors.safe_open(path, "numpy") as file:
        stored = {name: tensor.tolist() for name, tensor in file.get_tensors().items()}
        metadata = json.loads(file.metadata()["jaxops"])
    assert stored == {"w.values": [[0xE1, 0x03]], "w.scale": [[0.5]], "w.zero_point": [[1]]}
    record = {"dtype": "int4", "shape": [1, 3], "block": "row", "transposed": True}
    record["parts"] = ["values", "scale", "zero_point"]
    assert metadata == {"version": 1, "quantized": {"w": record}}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b": 1,", b": 2,", "version 2"),
        (b"int4", b"int3", "dtype 'int3'"),
        (b'\\"scale', b'\\"shift', "part 'shift'"),
        (b"w.zero_point", b"v.zero_point", r"w\.zero_point is missing"),
    ],
)
def test_a_file_from_a_later_version_or_an_edited_one(old, new, message, path):
    save_safetensors(path, {"w": Quantized(codes((2, 8), "int4"), 1.0, "tensor", zero_point=1)})
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match=message):
        load_safetensors(path)


def test_our_file_ignores_the_config_beside_it(path):
    (path.parent / "config.json").write_text('{"quantization_config": {"quant_method": "other"}}')
    assert_round_trips(path, w=jaxops.quantize(normal(0, (2, 8)), jaxops.Int4()))


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ([full(1, 1)], TypeError, "tensors is a list"),
        ({1: full(1, 1)}, TypeError, "1 cannot name"),
        ({"w": {"kernel": full(1, 1)}}, TypeError, "w is a dict"),
        ({"w": full(2, 1, "int4")}, TypeError, "w is int4"),
        ({"w": np.ma.array([1], mask=[1])}, TypeError, "masked"),
    ],
)
def test_bad_input_leaves_the_old_file(tensors, error, message, path):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        save_safetensors(path, tensors)
    assert path.read_bytes() == b"old"


def test_a_name_that_a_part_needs(path):
    with pytest.raises(ValueError, match=r"w\.scale"):
        save_safetensors(path, {"w": Quantized(codes(2, "int8"), 1.0, "tensor"), "w.scale": 1.0})


def test_a_path_that_cannot_be_a_file(tmp_path):
    with pytest.raises(IsADirectoryError, match="name a file"):
        save_safetensors(tmp_path, {})
    with pytest.raises(FileNotFoundError, match="no folder"):
        save_safetensors(tmp_path / "absent" / "model.safetensors", {})


def test_a_write_that_fails_halfway_leaves_the_old_file(path):
    save_safetensors(path, {"w": full(2, 7)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match="Cannot write"):
            save_safetensors(path, {"w": full(2**20, 1)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert load_safetensors(path)["w"].tolist() == [7, 7]
    assert list(path.parent.iterdir()) == [path]


def test_the_permissions_are_a_plain_files(path):
    (plain := path.with_name("plain")).touch()
    save_safetensors(path, {})
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    save_safetensors(path, {})
    assert path.stat().st_mode & 0o777 == 0o640
