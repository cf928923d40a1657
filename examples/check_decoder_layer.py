"""Runs one real decoder layer through jaxops in one `jax.jit`, and checks it against float64.

    python examples/check_decoder_layer.py

It downloads the model and runs a prompt through it in NumPy, to get the layer's real input. For a
machine without a network, `--save layer.npz` here and `--load layer.npz` there.
"""

import functools
from typing import Any

import checkpoint
import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import jaxops

_PROMPT = flags.DEFINE_string(
    "prompt", "The speed of light in a vacuum is about", "Up to 16 tokens count."
)
_LAYER = flags.DEFINE_integer("layer", 12, "The layer to check.", lower_bound=0)
_SAVE = flags.DEFINE_string("save", None, "Writes the layer's weights and activations, and stops.")
_LOAD = flags.DEFINE_string("load", None, "Reads what --save wrote, in place of the model.")
_IMPLEMENTATION = flags.DEFINE_string("implementation", "pallas", "The one to force.")

type Arrays = dict[str, Any]


def normalise(x: Any, weight: Any, eps: float) -> Any:
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * weight


def attend(q: Any, k: Any, v: Any, config: dict[str, Any]) -> Any:
    heads, tokens = config["num_attention_heads"], len(q)
    width = q.shape[1] // heads
    q, k, v = (each.reshape(tokens, -1, width).swapaxes(0, 1) for each in (q, k, v))
    angles = np.arange(tokens)[:, None] * config["rope_frequencies"]
    q, k = (
        (each[..., : width // 2] + 1j * each[..., width // 2 :]) * np.exp(1j * angles)
        for each in (q, k)
    )
    k, v = (np.repeat(each, heads // len(each), 0) for each in (k, v))
    scores = np.where(np.tri(tokens), (q @ k.conj().mT).real / np.sqrt(width), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(tokens, -1)


def record_layer() -> Arrays:
    """The layer's weights, its input, its attention result and its output, from float64 NumPy."""
    config, tensors, tokenizer = checkpoint.read(checkpoint.MODEL.value)
    if config["biased"] or config["qk_norm"]:
        raise app.UsageError("--model must be a Llama without biases or norms of its heads.")
    if _LAYER.value >= config["num_hidden_layers"]:
        raise app.UsageError(f"--layer must be below {config['num_hidden_layers']}.")
    tokens = tokenizer.encode(_PROMPT.value).ids
    eps, output = (
        config["rms_norm_eps"],
        np.asarray(tensors["model.embed_tokens.weight"])[tokens[:16]].astype(float),
    )
    for layer in range(_LAYER.value + 1):
        w = {
            name.split(".")[-2]: np.asarray(tensor, float)
            for name, tensor in tensors.items()
            if name.startswith(f"model.layers.{layer}.") and name.endswith(".weight")
        }
        hidden, normed = output, normalise(output, w["input_layernorm"], eps)
        q, k, v = (normed @ w[f"{name}_proj"].T for name in "qkv")
        attended = attend(q, k, v, config)
        stream = hidden + attended @ w["o_proj"].T
        normed = normalise(stream, w["post_attention_layernorm"], eps)
        gate, up = normed @ w["gate_proj"].T, normed @ w["up_proj"].T
        output = stream + (gate / (1 + np.exp(-gate)) * up) @ w["down_proj"].T
    arrays = w | {"hidden": hidden, "attended": attended, "output": output, "eps": eps}
    return {name: np.float32(array) for name, array in arrays.items()}


def decoder_layer(arrays: Arrays, expected: jax.Array, eps: float, atol: float) -> Arrays:
    """Returns each step's result with the inputs that it got."""
    options: dict[str, Any] = {"implementation": _IMPLEMENTATION.value}
    steps: Arrays = {}

    def project(name: str, x: jax.Array, y: jax.Array | None = None) -> jax.Array:
        steps[name] = (jaxops.gemv(arrays[name], x, y, **options), x, y)
        return steps[name][0]

    normed = jaxops.rms_norm(arrays["hidden"], arrays["input_layernorm"], eps=eps, **options)
    steps["input_layernorm"] = (normed, arrays["hidden"], None)
    for name in ("q_proj", "k_proj", "v_proj"):
        project(name, normed)
    mixed, weight = project("o_proj", arrays["attended"]), arrays["post_attention_layernorm"]
    normed, stream = jaxops.add_rms_norm(mixed, arrays["hidden"], weight, eps=eps, **options)
    steps["post_attention_layernorm"] = (normed, stream, None)
    gated = jax.nn.silu(project("gate_proj", normed)) * project("up_proj", normed)
    output = project("down_proj", gated, stream)
    verdicts = [jaxops.allclose(output, expected, rtol, atol, **options) for rtol in (0, 2**-6)]
    return {"steps": steps, "verdicts": verdicts}


def share_of_bound(name: str, step: Any, weight: Any, eps: float) -> float:
    actual = step[0]
    weight, x, y = (np.asarray(0 if each is None else each, float) for each in (weight, *step[1:]))
    if name.endswith("layernorm"):
        return jaxops.testing.ulp_report(actual, normalise(x, weight, eps)).max / 0.51
    truth = x @ weight.T + y
    half_ulp = np.ldexp(0.5, np.frexp(truth)[1] - 1 - jnp.finfo(actual.dtype).nmant)
    bound = half_ulp + 2.0**-18 * (abs(x) @ abs(weight.T) + abs(y))
    return float(np.max(abs(np.asarray(actual, float) - truth) / bound))


def check(recorded: Arrays, tokens: slice) -> bool:
    eps, expected = float(recorded["eps"]), recorded["output"][tokens]
    arrays = {
        name: jnp.asarray(array[tokens] if name in ("hidden", "attended") else array, jnp.bfloat16)
        for name, array in recorded.items()
    }
    layer = functools.partial(decoder_layer, eps=eps, atol=2**-3)
    calls = jaxops.explain(layer, arrays, expected)
    used = ", ".join({call.implementation for call in calls})
    print(f"{len(expected)} token(s): {len(calls)} calls on {used}")
    results = jax.jit(layer)(arrays, expected)
    shares = {
        name: share_of_bound(name, step, arrays[name], eps)
        for name, step in results["steps"].items()
    }
    for name, share in shares.items():
        print(f"  {name:<26}error at {share:.3f} of its bound")
    output = np.asarray(results["steps"]["down_proj"][0], float)
    truths = [bool(np.allclose(output, expected.astype(float), rtol, 2**-3)) for rtol in (0, 2**-6)]
    verdicts = list(map(bool, results["verdicts"]))
    print(f"  allclose to the float64 model, without and with rtol: {verdicts}; NumPy: {truths}")
    return max(shares.values()) <= 1 and verdicts == truths


def main(_: list[str]) -> int:
    logging.set_verbosity(logging.WARNING)
    recorded = dict(np.load(_LOAD.value)) if _LOAD.value else record_layer()
    if _SAVE.value:
        np.savez_compressed(_SAVE.value, **recorded)
        return 0
    print(jax.local_devices()[0].device_kind)
    passed = [check(recorded, tokens) for tokens in (slice(-1, None), slice(None))]
    print("within all bounds" if all(passed) else "OUT OF BOUNDS")
    return int(not all(passed))


if __name__ == "__main__":
    app.run(main)
