"""A small random Llama as a checkpoint's folder, and what it computes in float64."""

import json

import numpy as np
import safetensors.numpy

from tests import oracle
from tests.support import normal

SETTINGS = {
    "model_type": "llama",
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_LAYER = {
    "self_attn.q_proj.weight": (32, 32),
    "self_attn.k_proj.weight": (16, 32),
    "self_attn.v_proj.weight": (16, 32),
    "self_attn.o_proj.weight": (32, 32),
    "mlp.gate_proj.weight": (64, 32),
    "mlp.up_proj.weight": (64, 32),
    "mlp.down_proj.weight": (32, 64),
    "input_layernorm.weight": 32,
    "post_attention_layernorm.weight": 32,
}
_QWEN = {"self_attn.k_proj.bias": 16, "self_attn.q_norm.weight": 8, "self_attn.k_norm.weight": 8}


def write(folder, like_qwen=False, **settings):
    """Returns the flags of an example that reads it. Qwen has biases, more norms and a head."""
    layer = _LAYER | _QWEN if like_qwen else _LAYER
    shapes = {f"model.layers.{n}.{name}": shape for name, shape in layer.items() for n in range(2)}
    shapes |= {"model.embed_tokens.weight": (40, 32), "model.norm.weight": 32}
    shapes |= {"lm_head.weight": (40, 32)} if like_qwen else {}
    tensors = {
        name: normal(seed, shape, "bfloat16", 1 if "norm" in name else 0.2)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(SETTINGS | settings))
    model = {"type": "BPE", "vocab": {text([token]): token for token in range(40)}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    return [f"--model={folder}", "--prompt=" + text([3, 1, 4])]


def text(tokens):
    return "".join(chr(0x4E00 + token) for token in tokens)


def log_chances(tensors, tokens):
    """After each token of one text, the log-probability of every token."""
    w = {name.removeprefix("model."): oracle.exact(each) for name, each in tensors.items()}

    def norm(name, x):
        if f"{name}.weight" not in w:
            return x
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    def project(name, x):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def rotate(x):
        angles = np.arange(len(x))[:, None, None] * 1e4 ** -(np.arange(4) / 4)
        return (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)

    x = w["embed_tokens.weight"][tokens]
    for at in ("layers.0.", "layers.1."):
        normed, own = norm(at + "input_layernorm", x), at + "self_attn."
        q, k, v = (project(f"{own}{n}_proj", normed).reshape(len(x), -1, 8) for n in "qkv")
        q, k = rotate(norm(own + "q_norm", q)), rotate(norm(own + "k_norm", k)).repeat(2, 1)
        shares = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k.conj()).real / 8**0.5))
        heads = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + project(own + "o_proj", heads.reshape(-1, 32))
        normed = norm(at + "post_attention_layernorm", x)
        gate, up = (project(f"{at}mlp.{name}_proj", normed) for name in ("gate", "up"))
        x = x + project(at + "mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    logits = project("lm_head" if "lm_head.weight" in w else "embed_tokens", norm("norm", x))
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))
