"""Writes a W4A16 checkpoint with compressed-tensors, for `decode.py --model FOLDER`.

    pip install torch transformers compressed-tensors
    python examples/write_w4a16.py FOLDER

It needs neither JAX nor jaxops. Each weight is rounded to the nearest code, with no calibration.
"""

import argparse
from typing import Any

import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def set_scales(layer: Any) -> None:
    """Fits the scales and zero points to the least and the greatest weight of each block."""
    settings, weight = layer.quantization_scheme.weights, layer.weight.data
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": settings.block_structure,
    }.get(settings.strategy, (1, settings.group_size))
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], (rows, columns), ceil_mode=True)
        for sign in (-1, 1)
    )
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
    scale, zero_point = calculate_qparams(low[0], high[0], settings, global_scale)
    layer.weight_scale.data.copy_(scale.reshape(layer.weight_scale.shape))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data.copy_(zero_point.reshape(layer.weight_scale.shape))


def compress(model: Any, groups: list[dict[str, Any]], format: str | None = None) -> Any:
    """Compresses all but the head in place. Returns the compressor, which writes the config."""
    config = quantization.QuantizationConfig(
        config_groups={f"group_{number}": group for number, group in enumerate(groups)},
        ignore=["lm_head"],
    )
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            set_scales(layer)
    compressor = ModelCompressor.from_pretrained_model(model, format)
    compressor.compress_model(model)
    return compressor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    # compressed-tensors needs whole groups, and 128 does not divide SmolLM2's width of 576.
    parser.add_argument("--group_size", type=int, default=64)
    flags = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model)
    weights = {"num_bits": 4, "strategy": "group", "group_size": flags.group_size}
    compressor = compress(model, [{"targets": ["Linear"], "weights": weights}])
    model.save_pretrained(flags.folder)
    compressor.update_config(flags.folder)
    transformers.AutoTokenizer.from_pretrained(flags.model).save_pretrained(flags.folder)


if __name__ == "__main__":
    main()
