import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops.nnx
from benchmarks import plain_llama
from examples import checkpoint, llama
from jaxops import _peers
from tests import tiny_llama
from tests.fuse.support import kernels
from tests.support import in_new_process

PROMPTS = np.array([[3, 1, 4], [1, 5, 9]])


def read(folder, dtype=jnp.float32, **options):
    tiny_llama.write(folder, **options)
    settings, tensors, _ = checkpoint.read(str(folder))
    return llama.Config(**settings, dtype=dtype), tensors


def quantized(tensors, recipe):
    return {n: jaxops.quantize(t, recipe) if t.ndim == 2 else t for n, t in tensors.items()}


def check(model, tensors):
    """The prefill, each later step and the scores are those of float64, for each text."""

    @nnx.jit
    def run(model):
        texts = jnp.concatenate([PROMPTS, llama.generate(model, PROMPTS, 4)], 1)
        return texts, llama.log_chances(model, texts)

    with jax.default_matmul_precision("highest"):
        texts, log_chances = jax.device_get(run(model))
    for text, actual in zip(texts, log_chances, strict=True):
        expected = tiny_llama.log_chances(tensors, text[:-1])
        assert text[3:].tolist() == expected[2:].argmax(-1).tolist()
        np.testing.assert_allclose(actual, expected[range(6), text[1:]], atol=1e-4)


def test_the_stock_model_matches_float64(tmp_path):
    config, tensors = read(tmp_path, like_qwen=True)
    check(llama.load(config, tensors), tensors)


def test_the_converted_model_matches_float64_under_scan(tmp_path):
    config, tensors = read(tmp_path)
    model, recipe = llama.load(config, tensors), jaxops.Int4(block=(1, 32))
    model.stack_layers()
    check(jaxops.nnx.convert(model, recipe), quantized(tensors, recipe))


@pytest.mark.slow
def test_plain_jaxs_model_matches_float64(tmp_path):
    config, tensors = read(tmp_path)
    tensors = jax.tree.map(jnp.float32, tensors)
    model = plain_llama.respell(llama.load(config, tensors), jaxops.Int8(), _peers.multiply_and_sum)
    assert not jaxops.explain(llama.log_chances, model, PROMPTS)
    check(model, quantized(tensors, jaxops.Int8()))


@pytest.mark.parametrize("scan", [False, True], ids=["unrolled", "scan"])
def test_a_fused_step_takes_four_kernels_a_layer_and_one_for_the_head(scan):
    def build():
        config = llama.Config(512, 256, 512, 2, 4, 2, 64, (1.0,) * 32)
        shapes = llama.tensor_shapes(config)
        model = llama.load(config, {n: jnp.zeros(s, config.dtype) for n, s in shapes.items()})
        if scan:
            model.stack_layers()
        return jaxops.nnx.convert(model)

    def step(model, token, position):
        states, cache = model(token, model.empty_cache(1, 8), position)
        return model.logits(states), cache

    calls = kernels(jaxops.fuse(step), nnx.eval_shape(build), PROMPTS[:1, :1], np.int32(3))
    # A call in a loop counts once.
    assert calls == ["fused_gemv"] * (4 * (1 if scan else 2) + 1)


def test_a_missing_tensor_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"lm_head.weight of shape \(40, 32\)"):
        llama.load(*read(tmp_path, tie_word_embeddings=False))


def test_decoding_a_quantised_folder(tmp_path):
    flags = tiny_llama.write(tmp_path)
    tensors = quantized(jaxops.load_safetensors(tmp_path), jaxops.Nvfp4())
    jaxops.save_safetensors(tmp_path / "model.safetensors", tensors)
    printed = in_new_process("examples/decode.py", *flags, "--tokens=3", "--weights=f32", "--scan")
    tokens = [3, 1, 4]
    for _ in range(3):
        tokens.append(tiny_llama.log_chances(tensors, tokens)[-1].argmax())
    assert printed.splitlines()[0].replace(" ", "") == tiny_llama.text(tokens)
    assert printed.count("tokens/s") == 2


@pytest.mark.slow
def test_the_benchmark_runs_and_is_drawn(tmp_path):
    results, image = tmp_path / "decode.json", tmp_path / "decode.svg"
    flags = "--model=smollm2-135m --layers=1 --tokens=2 --repeats=1 --weights=int8 --batches=2"
    in_new_process("-m", "benchmarks.decode", *flags.split(), f"--json={results}")
    (row,) = json.loads(results.read_text())["results"]
    assert row.keys() >= {"jaxops tokens/s", "xla tokens/s"}
    in_new_process("-m", "benchmarks.chart", f"--image={image}", str(results))
    assert "plain JAX" in image.read_text()
