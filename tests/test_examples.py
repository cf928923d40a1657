import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxops
from benchmarks import perplexity
from examples import llama
from examples.solve import solve
from tests import oracle
from tests.support import in_new_process, normal

CONFIG = llama.Config(2, 4, 2, 32, 1e-5, 1e4)
MATRICES = {"qkv": (64, 32), "out": (32, 32), "gate_up": (96, 32), "down": (32, 48)}


def random_model(weights):
    layers = [
        {
            name: llama.store(normal(seed, shape, scale=0.2), weights)
            for name, shape in MATRICES.items()
        }
        | {"attention_norm": normal(seed, 32), "mlp_norm": normal(seed + 2, 32)}
        for seed in range(2)
    ]
    head = llama.store(normal(6, (10, 32)), weights)
    return {"embedding": normal(4, (10, 32)), "layers": layers, "norm": normal(5, 32), "head": head}


def exact_log_chances(model, tokens):
    """A Llama on all positions at once, in float64."""

    def norm(x, gain):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * gain

    def rotate(x):
        angles = np.arange(len(x))[:, None, None] * 1e4 ** -(np.arange(4) / 4)
        turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = oracle.exact(model["embedding"])[tokens]
    for layer in model["layers"]:
        w = {name: oracle.exact(each) for name, each in layer.items()}
        qkv = (norm(x, w["attention_norm"]) @ w["qkv"].T).reshape(-1, 8, 8)
        queries, keys, values = qkv[:, :4], qkv[:, 4:6].repeat(2, 1), qkv[:, 6:].repeat(2, 1)
        shares = np.tril(np.exp(np.einsum("qhd,khd->hqk", rotate(queries), rotate(keys)) / 8**0.5))
        heads = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), values)
        x = x + heads.reshape(-1, 32) @ w["out"].T
        gate, up = np.split(norm(x, w["mlp_norm"]) @ w["gate_up"].T, 2, -1)
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w["down"].T
    logits = norm(x, model["norm"]) @ oracle.exact(model["head"]).T
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("ops", "weights"),
    [
        (llama.JAXOPS, "f32"),
        (llama.JAXOPS, "bf16"),
        (llama.JAXOPS, "fp8"),
        (llama.JAXOPS, "int4-32"),
        (llama.plain_ops(random_model("fp8"))[-1], "fp8"),
    ],
)
@pytest.mark.parametrize("stacked", [False, True])
def test_the_llama_matches_float64(ops, weights, stacked):
    given = model = random_model(weights)
    if stacked:
        given = model | {"layers": jax.tree.map(lambda *each: jnp.stack(each), *model["layers"])}
    generate = jax.jit(functools.partial(llama.generate, CONFIG, ops))
    tokens, log_chances = jax.device_get(generate(given, np.array([3, 1, 4, -1, -1, -1])))
    expected = exact_log_chances(model, [3, *tokens[:-1]])
    assert tokens.tolist() == [1, 4, *expected[2:].argmax(-1)]
    np.testing.assert_allclose(log_chances, expected[range(5), tokens], atol=1e-4)


def test_the_perplexity_pass_matches_float64():
    model, tokens = random_model("nvfp4"), np.array([3, 1, 4, 1, 5, 9])
    (actual,) = perplexity.log_chances(CONFIG, model, [model["head"]], tokens)
    expected = exact_log_chances(model, tokens[:-1])[range(5), tokens[1:]]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def write_checkpoint(folder):
    shapes = {
        "self_attn.q_proj": (32, 32),
        "self_attn.k_proj": (16, 32),
        "self_attn.v_proj": (16, 32),
        "self_attn.o_proj": (32, 32),
        "mlp.gate_proj": (48, 32),
        "mlp.up_proj": (48, 32),
        "mlp.down_proj": (32, 48),
        "input_layernorm": 32,
        "post_attention_layernorm": 32,
    }
    shapes = {f"layers.{n}.{name}": shape for name, shape in shapes.items() for n in range(2)}
    shapes |= {"embed_tokens": (256, 32), "norm": 32}
    tensors = {
        f"model.{name}.weight": normal(seed, shape, "bfloat16", 0.3)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG._asdict() | {"model_type": "llama"}))
    vocabulary = {chr(0x4E00 + token): token for token in range(256)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    return [f"--model={folder}", "--prompt=" + "".join(list(vocabulary)[:3])]


def test_decoding_from_a_folder(tmp_path):
    command = ["examples/decode.py", *write_checkpoint(tmp_path), "--tokens=4"]
    unrolled, scanned = (in_new_process(*command, flag) for flag in ("--noscan", "--scan"))
    assert "tokens/s" in unrolled
    assert unrolled.split("jaxops:")[0] == scanned.split("jaxops:")[0]


def test_a_quantised_checkpoint_decodes_as_its_values_do(tmp_path):
    write_checkpoint(tmp_path)
    tensors = {
        name: jaxops.quantize(tensor, jaxops.Nvfp4()) if "_proj" in name else tensor
        for name, tensor in jaxops.load_safetensors(tmp_path).items()
    }
    plain = {name: np.asarray(tensor) for name, tensor in tensors.items()}
    generate = jax.jit(functools.partial(llama.generate, CONFIG, llama.JAXOPS))
    actual, expected = (
        generate(llama.load(CONFIG._asdict(), each, "f32", True)[1], np.array([3, 1, -1, -1]))
        for each in (tensors, plain)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_checking_a_layer(tmp_path):
    flags = [*write_checkpoint(tmp_path), "--layer=1", "--implementation=ffi"]
    assert "down_proj" in in_new_process("examples/check_decoder_layer.py", *flags)


def test_an_fp8_tensor_survives_a_checkpoint():
    printed = in_new_process("examples/load_fp8.py")
    assert "float8_e4m3fn (200, 256), with (2, 2) scales" in printed


def test_training_learns_as_with_flaxs_norm():
    pytest.importorskip("flax")
    from examples import train

    ours, theirs = (train.train(norm, 10) for norm in (train.RMSNorm, train.nnx.RMSNorm))
    assert ours[-1] < 0.7 * ours[0]
    np.testing.assert_allclose(ours, theirs, rtol=0.02)


def test_the_solver_converges_or_stops_at_its_cap():
    a, b = normal(0, (20, 20)) + 30 * np.eye(20, dtype="float32"), normal(1, 20)
    x, steps = solve(a, b, 1e-5, 50)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-5)
    assert 3 < steps < 50
    assert solve(a, b, 1e-5, 3)[1] == 3
