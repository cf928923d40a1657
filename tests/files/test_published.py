"""Checkpoints that their makers' packages wrote, against the weights that those decode."""

import json
import pathlib
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxops import Quantized, gemv, load_safetensors
from tests.support import assert_same_bits, normal

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
# The dtype of the values, and whether there are zero points.
FORMATS = {
    "ct-int8-row": ("int8", False),
    "ct-int8-zeros": ("int8", True),
    "ct-fp8-tensor": ("float8_e4m3fn", False),
    "ct-fp8-blocks": ("float8_e4m3fn", False),
    "ct-w4a16": ("int4", False),
    "ct-w4a16-zeros": ("int4", True),
    "ct-w4a16-odd": ("int4", True),
    "ct-w8a16-zeros": ("int8", True),
    "ct-w2a16": ("int4", True),
    "ct-mixed": ("int4", False),
    "ct-activation-order": ("int4", False),
    "ct-nvfp4": ("float4_e2m1fn", False),
    "ct-mxfp4": ("float4_e2m1fn", False),
    "ct-mxfp8": ("float8_e4m3fn", False),
    "modelopt-nvfp4": ("float4_e2m1fn", False),
    "modelopt-mxfp4": ("float4_e2m1fn", False),
    "modelopt-mxfp8": ("float8_e4m3fn", False),
    "modelopt-fp8-tensor": ("float8_e4m3fn", False),
    "modelopt-fp8-row": ("float8_e4m3fn", False),
    "modelopt-fp8-blocks": ("float8_e4m3fn", False),
    "awq": ("uint4", True),
    "autogptq-4": ("uint4", True),
    "autogptq-8": ("uint8", True),
    "gptqmodel-v1": ("uint4", True),
    "gptqmodel-v2": ("uint4", True),
    "gptqmodel-v1-2": ("uint4", True),
    "gpt-oss": ("float4_e2m1fn", False),
    "fp8": ("float8_e4m3fn", False),
}


def decoded_by_maker(name):
    return safetensors.numpy.load_file(FIXTURES / f"{name}.safetensors")


def copy_with(name, folder, **changes):
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_decodes_as(loaded, name):
    for key, expected in decoded_by_maker(name).items():
        actual = np.asarray(loaded[key]).astype(expected.dtype)
        # The makers round the product or quotient of NVFP4's two scales, and then round again.
        rtol = 2 * float(jnp.finfo(expected.dtype).eps) if "nvfp4" in name else 0
        assert actual.shape == expected.shape
        assert len(np.unique(expected.astype(float))) > 16
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=rtol)


def test_every_fixture_is_listed():
    assert {path.name for path in FIXTURES.iterdir() if path.is_dir()} == set(FORMATS)


@pytest.mark.parametrize("name", FORMATS)
def test_the_weights_are_the_makers(name):
    loaded = load_safetensors(FIXTURES / name)
    assert_decodes_as(loaded, name)
    quantized = {key: each for key, each in loaded.items() if isinstance(each, Quantized)}
    assert set(quantized) == set(decoded_by_maker(name))
    last = quantized[max(quantized)]
    assert (last.dtype.name, last.zero_point is not None) == FORMATS[name]
    assert all(key.endswith(".weight") or ".input_" in key for key in loaded.keys() - quantized)


@pytest.mark.parametrize("name", ["ct-activation-order", "autogptq-4"])
def test_gemv_follows_the_activation_order(name):
    expected = decoded_by_maker(name)["proj.weight"].astype(float)
    x = normal(0, expected.shape[1])
    error = gemv(load_safetensors(FIXTURES / name)["proj.weight"], x) - expected @ x
    # AutoGPTQ rounds the weights to float16.
    assert np.all(abs(error) <= 2**-11 * abs(expected) @ abs(x))


def test_ignored_layers_and_activation_scales_come_as_stored():
    file = FIXTURES / "ct-int8-row" / "model.safetensors"
    loaded, stored = load_safetensors(file), safetensors.numpy.load_file(file)
    assert list(loaded) == ["lm_head.weight", "proj.input_scale", "proj.weight"]
    for name in ("lm_head.weight", "proj.input_scale"):
        assert_same_bits(loaded[name], stored[name])


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("modelopt-nvfp4", None),
        ("gpt-oss", None),
        ("gptqmodel-v2", "quantize_config.json"),
        ("awq", "quant_config.json"),
    ],
)
def test_settings_outside_config_json(name, file, tmp_path):
    config = copy_with(name, tmp_path) / "config.json"
    if file:
        settings = json.loads(config.read_text())["quantization_config"]
        del settings["quant_method"]
        (tmp_path / file).write_text(json.dumps(settings))
    config.write_text("{}")
    assert_decodes_as(load_safetensors(tmp_path), name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_multimodal_config_as_windows_saves_it(encoding, tmp_path):
    config = copy_with("awq", tmp_path, version="GEMM") / "config.json"
    config.write_text(f'{{"text_config": {config.read_text()}}}', encoding)
    assert_decodes_as(load_safetensors(tmp_path), "awq")


@pytest.mark.parametrize("name", ["ct-w4a16", "ct-int8-row", "awq", "gptqmodel-v1"])
def test_ambiguous_tensors_need_their_config(name, tmp_path):
    (copy_with(name, tmp_path) / "config.json").unlink()
    with pytest.raises(ValueError, match=r"proj is quantised, but no config\.json"):
        load_safetensors(tmp_path)


def group(**weights):
    usual = {"type": "int", "num_bits": 4, "group_size": 32}
    return {"config_groups": {"group_0": {"weights": usual | weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ("awq", {"quant_method": "fp8"}, "proj is quantised, but not as fp8"),
        ("awq", {"quant_method": "gptq"}, r"proj\.weight in .* does not cut 768 inputs"),
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"bits": 8}, "bits 8"),
        ("awq", {"group_size": 64}, "group_size 64"),
        ("autogptq-4", {"bits": 3}, "bits 3"),
        ("autogptq-4", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptqmodel-v2", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptqmodel-v2", {"rotation": "hadamard"}, "rotation 'hadamard'"),
        ("ct-w4a16", {"format": "marlin-24"}, "format 'marlin-24'"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("ct-w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct-w4a16", {"config_groups": ["W4A16"]}, "Cannot load"),
        ("ct-w4a16", group(num_bits=3), "num_bits 3"),
        ("ct-w4a16", group(num_bits=8), "config_groups"),
        ("ct-w4a16", group(group_size=16), "config_groups"),
        ("ct-w4a16", group(group_size="32"), "group_size '32'"),
        ("ct-w4a16", group(symmetric=False), r"proj\.weight_zero_point is missing"),
        ("modelopt-nvfp4", {"quant_algo": "W4A16_AWQ"}, "quant_algo 'W4A16_AWQ'"),
        ("modelopt-nvfp4", {"quantized_layers": {"a": {"quant_algo": "IQ1_S"}}}, "IQ1_S"),
        ("fp8", {"weight_block_size": [128, 128]}, r"proj\.weight in .*\(3, 2\)"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(name, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_safetensors(copy_with(name, tmp_path, **changes))


def test_a_layer_may_have_another_width_than_the_model(tmp_path):
    folder = copy_with("autogptq-8", tmp_path, bits=4, dynamic={"+:proj": {"bits": 8}})
    assert_decodes_as(load_safetensors(folder), "autogptq-8")


def test_zero_points_that_gptq_v1_may_have_lost_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="zero points of 0"):
        load_safetensors(copy_with("gptqmodel-v1", tmp_path, meta=None))
