"""The table of schemes, and the readers of those that store only floats and their scales."""

from functools import partial

import jax.numpy as jnp
import numpy as np

from jaxops._core import blocks
from jaxops._core.blocks import Block
from jaxops._core.dtypes import E8M0, FP8S
from jaxops._core.quantized import Quantized
from jaxops._files import compressed_tensors, gptq_awq
from jaxops._files.config import Settings, require
from jaxops._files.layer import SCALES, Layer, Layout, Scheme, as_grid, fitting_block
from jaxops._files.values import Values, build, unpacked

_MX_BLOCK, _NV_BLOCK, _FP8_BLOCK = (1, 32), (1, 16), (128, 128)
_MODELOPT_ALGORITHMS = (
    "nvfp4",
    "w4a16_nvfp4",
    "mxfp4",
    "w4a16_mxfp4",
    "w4a8_mxfp4_fp8",
    "mxfp8",
    "fp8",
    "fp8_per_channel_per_token",
    "fp8_pb_wo",
)


def _scaled(
    values: Values,
    scale: np.ndarray,
    candidates: list[Block],
    tensor_scale: np.ndarray | None = None,
) -> Quantized:
    block = fitting_block(candidates, values.shape, scale.shape)
    return build(values, as_grid(scale, block, values.shape), block, tensor_scale=tensor_scale)


def _read_fp8(weight: str, scale: str, layer: Layer, settings: Settings) -> Quantized:
    """Despite its name, `weight_scale_inv` is the factor to multiply by."""
    block = blocks.check_block(settings.get("weight_block_size") or _FP8_BLOCK)
    candidates: list[Block] = [block, "tensor", "row"]
    return _scaled(unpacked(layer.take(weight, *FP8S)), layer.take(scale, *SCALES), candidates)


def _read_gpt_oss(separator: str, layer: Layer, settings: Settings) -> Quantized:
    scale = layer.take(f"{separator}scales", np.uint8, E8M0)
    if layer.peek(f"{separator}blocks").shape != (*scale.shape, 16):
        raise ValueError(f"Scales of shape {scale.shape} need blocks of {(*scale.shape, 16)}.")
    return build(layer.take_e2m1(f"{separator}blocks", axes=2), scale, _MX_BLOCK)


def _check_modelopt(settings: Settings) -> None:
    # With no algorithm, only the attention cache is quantised.
    require(settings, "quant_algo", *_MODELOPT_ALGORITHMS, "mixed_precision", None)
    for layer in (settings.get("quantized_layers") or {}).values():
        require(layer, "quant_algo", *_MODELOPT_ALGORITHMS)


def _read_modelopt(layer: Layer, settings: Settings) -> Quantized:
    if layer.has(".pre_quant_scale"):
        raise ValueError("jaxops cannot read a pre_quant_scale, which rescales the layer's input.")
    is_packed = layer.peek(".weight").dtype == np.uint8
    values = layer.take_e2m1(".weight") if is_packed else unpacked(layer.take(".weight", *FP8S))
    if layer.peek(".weight_scale").dtype in (np.uint8, E8M0):
        return _scaled(values, layer.take(".weight_scale"), [_MX_BLOCK])
    if is_packed:
        scale = layer.take(".weight_scale", jnp.float8_e4m3fn)
        tensor_scale = layer.take(".weight_scale_2", np.float32).squeeze()
        return _scaled(values, scale, [_NV_BLOCK], tensor_scale)
    own = (settings.get("quantized_layers") or {}).get(layer.stem, settings)
    block = blocks.check_block([own.get("group_size") or _FP8_BLOCK[0]] * 2)
    return _scaled(values, layer.take(".weight_scale", *SCALES), ["tensor", "row", block])


_DEEPSEEK = Layout(("_scale_inv",), "", partial(_read_fp8, "", "_scale_inv"))
_AUTO_FP8 = Layout((".weight_scale",), ".weight", partial(_read_fp8, ".weight", ".weight_scale"))
# OpenAI's own files join with a dot, and those for transformers with an underscore.
_GPT_OSS = tuple(Layout((f"{mark}blocks",), "", partial(_read_gpt_oss, mark)) for mark in "._")

# The tensors of these say all there is to know, so they need no config.json.
SELF_DESCRIBING = (_DEEPSEEK, *_GPT_OSS)

# The keys are config.json's `quant_method`.
SCHEMES = {
    "compressed-tensors": compressed_tensors.SCHEME,
    "awq": gptq_awq.AWQ,
    "gptq": gptq_awq.GPTQ,
    "modelopt": Scheme((Layout((".weight_scale",), ".weight", _read_modelopt),), _check_modelopt),
    "fp8": Scheme((_DEEPSEEK, _AUTO_FP8)),
    "mxfp4": Scheme(_GPT_OSS),
}
