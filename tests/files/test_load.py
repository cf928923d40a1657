"""Checkpoints small enough to work out by hand, shards, and damaged files."""

import json
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxops import gemv, load_safetensors
from tests.support import assert_same_bits, full, in_new_process, normal

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": -1}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def write(folder, settings, *shards, index=True):
    """Each shard's tensors get the prefix "a."."""
    if settings:
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    places = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {f"a.{name}": np.asarray(tensor, order="C") for name, tensor in shard.items()}
        safetensors.numpy.save_file(tensors, folder / file)
        places |= dict.fromkeys(tensors, file)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def weight(folder, settings, *shards):
    return load_safetensors(write(folder, settings, *shards))["a.weight"]


def words(shape, word):
    return np.full(shape, word, np.uint32).view(np.int32)


def fp8_shards():
    scale = np.float32([[1, 2, 3], [4, 5, 6]])
    return {"weight": full((200, 384), 1, "float8_e4m3fn")}, {"weight_scale_inv": scale}


def test_modelopts_block_scales_of_rank_four(tmp_path):
    values, scales = fp8_shards()
    values["weight_scale"] = scales["weight_scale_inv"].reshape(2, 1, 3, 1)
    a = weight(tmp_path, {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, values)
    assert gemv(a, jnp.ones(384)).tolist() == [768] * 128 + [1920] * 72


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("settings", [FP8, None])
def test_a_weight_and_its_scale_in_different_shards(settings, index, tmp_path):
    loaded = load_safetensors(write(tmp_path, settings, *fp8_shards(), index=index))
    assert list(loaded) == ["a.weight"]
    assert gemv(loaded["a.weight"], jnp.ones(384)).tolist() == [768] * 128 + [1920] * 72


def test_a_prefix_reads_one_layer_of_a_shard_that_cuts_another(tmp_path):
    values, scale = fp8_shards()
    write(tmp_path, FP8, values | scale | {"cut": values["weight"]}, {"cut_scale_inv": full((), 2)})
    shard = tmp_path / "model-00001-of-00002.safetensors"
    with pytest.raises(ValueError, match=r"a\.cut .* pass the folder"):
        load_safetensors(shard)
    assert load_safetensors(shard, prefix="a.weight")["a.weight"].scale.shape == (2, 3)
    assert list(load_safetensors(tmp_path, prefix="a.cut")) == ["a.cut"]


def test_awqs_word(tmp_path):
    tensors = {"qweight": words((1, 1), 0x75316420), "qzeros": words((1, 1), 0)}
    a = weight(tmp_path, {"quant_method": "awq"}, tensors | {"scales": full((1, 8), 1, "float16")})
    assert np.asarray(a)[:, 0].tolist() == list(range(8))


@pytest.mark.parametrize(("format", "zeros"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888)])
def test_gptqs_zero_points(format, zeros, tmp_path):
    tensors = {"qweight": words((1, 8), 0x888888F0), "qzeros": words((1, 1), zeros)}
    tensors["scales"] = full((1, 8), 1, "float16")
    a = weight(tmp_path, GPTQ | {"checkpoint_format": format}, tensors)
    assert np.asarray(a).tolist() == [[-8, 7, 0, 0, 0, 0, 0, 0]] * 8
    assert a.zero_point is None


def ones_in_groups(g_idx):
    return {
        "qweight": words((1, 8), 0x99999999),
        "qzeros": words((2, 1), 0x77777777),
        "scales": np.float16([[1] * 8, [10] * 8]),
        "g_idx": np.int32(g_idx),
    }


@pytest.mark.parametrize(
    ("g_idx", "expected"), [([1, 0, 1, 0], 46), ([1, 0, 1, 1], 82), ([1, 1, 1, 1], 100)]
)
def test_gptqs_activation_order(g_idx, expected, tmp_path):
    a = weight(tmp_path, GPTQ, ones_in_groups(g_idx))
    assert gemv(a, jnp.array([1.0, 2, 3, 4])).tolist() == [expected] * 8


def nvfp4_sixes():
    return {
        "weight": full((2, 32), 0x77, "uint8"),
        "weight_scale": full((2, 4), 448, "float8_e4m3fn"),
        "weight_scale_2": np.float32(2**-10),
    }


def test_nvfp4_times_float16_does_not_overflow(tmp_path):
    a = weight(tmp_path, NVFP4, nvfp4_sixes())
    assert gemv(a, jnp.ones(64, jnp.float16)).tolist() == [168, 168]


def test_gpt_oss_as_openai_names_it(tmp_path):
    tensors = {"weight.blocks": full((2, 3, 90, 16), 0xA1, "uint8")}
    a = weight(tmp_path, None, tensors | {"weight.scales": full((2, 3, 90), 129, "uint8")})
    np.testing.assert_array_equal(a, np.tile([2, -4], (2, 3, 1440)))


def test_the_idle_tensors_of_older_compressed_tensors(tmp_path):
    group = {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}
    tensors = {
        "weight": full((2, 4), 3, "int8"),
        "weight_scale": np.float32([[1], [2]]),
        "weight_zero_point": full((2, 1), 0, "int8"),
        "weight_g_idx": full(4, -1, "int32"),
    }
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    a = weight(tmp_path, settings, tensors)
    assert np.asarray(a).tolist() == [[3] * 4, [6] * 4]
    assert a.zero_point is None


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        (FP8, fp8_shards()[0], r"a\.weight in .* has no scale"),
        (FP8, fp8_shards()[1], r"a\.weight is missing"),
        (FP8, fp8_shards()[1] | {"weight": full((200, 384), 1)}, r"a\.weight is float32"),
        (GPTQ, ones_in_groups([0, 1, 2, 0]), "g_idx must"),
        (GPTQ, ones_in_groups([0, 1, -1, 0]), "g_idx must"),
        (GPTQ, without(ones_in_groups([0] * 8), "qzeros"), r"a\.qzeros is missing"),
        (GPTQ | {"desc_act": True}, without(ones_in_groups([0]), "g_idx"), "g_idx is missing"),
        (GPTQ, ones_in_groups([0] * 8) | {"weight": full((8, 8), 1)}, "stored twice"),
        (NVFP4, without(nvfp4_sixes(), "weight_scale_2"), "weight_scale_2 is missing"),
        (NVFP4, nvfp4_sixes() | {"pre_quant_scale": full(64, 2)}, "pre_quant_scale"),
    ],
)
def test_an_incomplete_layer_is_refused(settings, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        weight(tmp_path, settings, tensors)


@pytest.mark.parametrize("x64", [False, True])
def test_other_tensors_come_as_stored(x64, tmp_path):
    dtypes = ["bool", "int8", "uint16", "bfloat16", "float8_e5m2", "float64", "complex64"]
    tensors = {dtype: abs(normal(0, (2, 3))).astype(dtype) for dtype in dtypes}
    tensors |= {"steps": np.int64(2**40 + 1), "empty": full((0, 3), 0), "x_scale_inv": full(2, 1)}
    with jax.enable_x64(x64):
        loaded = load_safetensors(str(write(tmp_path, None, tensors)))
    assert len(loaded) == len(tensors)
    for name, tensor in tensors.items():
        assert_same_bits(loaded[f"a.{name}"], tensor)
        assert isinstance(loaded[f"a.{name}"], jax.Array) == (
            x64 or name not in ("float64", "steps")
        )


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("number", [1, 2])
def test_a_missing_shard_is_named(number, index, tmp_path):
    name = f"model-0000{number}-of-00002.safetensors"
    (write(tmp_path, FP8, *fp8_shards(), index=index) / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        load_safetensors(tmp_path)


@pytest.mark.parametrize("length", [0, 20, -1])
@pytest.mark.parametrize(
    "name", ["model-00002-of-00002.safetensors", "config.json", "model.safetensors.index.json"]
)
def test_a_cut_file_is_named(name, length, tmp_path):
    file = write(tmp_path, FP8, *fp8_shards()) / name
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match=name):
        load_safetensors(tmp_path)


def test_the_index_decides_between_two_copies(tmp_path):
    write(tmp_path, None, {"w": full(1, 1)}, {"w": full(1, 2)}, index=False)
    with pytest.raises(ValueError, match=r"a\.w is in both"):
        load_safetensors(tmp_path)
    write(tmp_path, None, {"w": full(1, 1), "v": full(1, 3)}, {"w": full(1, 2)})
    assert load_safetensors(tmp_path)["a.w"].tolist() == [2]


def test_a_tensor_that_the_index_promises(tmp_path):
    write(tmp_path, None, {"w": full(1, 1), "v": full(1, 1)})
    write(tmp_path, None, {"w": full(1, 1)}, index=False)
    with pytest.raises(ValueError, match=r"lacks a\.v"):
        load_safetensors(tmp_path)


def test_a_path_that_names_no_one_checkpoint(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=path.name):
            load_safetensors(path)
    for name in ("a", "b"):
        safetensors.numpy.save_file({name: full(1, 1)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match=r"a\.safetensors, b\.safetensors"):
        load_safetensors(tmp_path)


def test_without_the_library(tmp_path, monkeypatch):
    write(tmp_path, None, {"w": full(1, 1)})
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(ImportError, match="safetensors extra"):
        load_safetensors(tmp_path)


def test_importing_jaxops_does_not_import_the_library():
    assert (
        in_new_process("-c", "import jaxops, sys; print('safetensors' in sys.modules)") == "False\n"
    )


@pytest.mark.parametrize("method", ["awq", "gptq", "mxfp4"])
def test_the_host_holds_a_tensor_and_its_result_at_most(method, tmp_path):
    size, rng = 4096, np.random.default_rng(0)
    packed = rng.integers(2**31, size=(size, size // 8), dtype=np.int32)
    grids = {"qzeros": words((4, size // 8), 0x11111111), "scales": full((4, size), 1, "float16")}
    scales = full((size, size // 32), 127, "uint8")
    tensors = {
        "awq": grids | {"qweight": packed},
        "gptq": grids | {"qweight": packed.T, "g_idx": rng.permutation(size) // 1024},
        "mxfp4": {"w_blocks": packed.view(np.uint8).reshape(size, -1, 16), "w_scales": scales},
    }[method]
    write(tmp_path, {"quant_method": method, "bits": 4, "group_size": 1024}, tensors)
    tracemalloc.start()
    try:
        (loaded,) = load_safetensors(tmp_path).values()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # Unpacking works on a few rows at a time, which take up to 4 MiB.
    assert loaded.nbytes < peak < loaded.nbytes + packed.nbytes + 2**22
