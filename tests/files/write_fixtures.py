r"""Writes the checkpoints under fixtures/ with their makers' packages, on a CPU.

    pip install torch==2.13.0 transformers==5.27.1 compressed-tensors==0.21.0 \
        nvidia-modelopt==0.49.0 torchao==0.18.0 accelerate datasets defuser device-smi logbar \
        pillow protobuf pypcre threadpoolctl tokenicer
    pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1 gptqmodel==7.7.0 gpt-oss==0.0.9
    python -m tests.files.write_fixtures [NAME ...]
    pip install --no-deps compressed-tensors==0.10.2 frozendict
    python -m tests.files.write_fixtures ct-activation-order

Beside each checkpoint NAME/, NAME.safetensors holds the weights that its maker decodes from it.
The weights are random. The tests need none of these packages.
"""

import copy
import functools
import importlib
import importlib.util
import json
import pathlib
import shutil
import sys
import types

import torch
from safetensors.torch import load_file, save_file

FIXTURES = pathlib.Path(__file__).parent / "fixtures"


def linear(inputs, outputs, dtype):
    layer = torch.nn.Linear(inputs, outputs, bias=False, dtype=dtype)
    # Sizes vary along both axes, so that a scale in the wrong place shows.
    sizes = torch.rand(outputs, 1).add(0.1) * torch.linspace(0.2, 2, inputs)
    layer.weight.data = (torch.randn(outputs, inputs) * sizes).to(dtype)
    return layer


def save(folder, tensors, settings):
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}, indent=2))


def prefixed(layer):
    return {f"proj.{name}": tensor for name, tensor in layer.state_dict().items()}


def import_alone(name):
    """Skips the packages' `__init__`, which need CUDA or an older transformers."""
    top, *middle, _ = name.split(".")
    root = pathlib.Path(importlib.util.find_spec(top).origin).parent
    for depth in range(len(middle) + 1):
        package = types.ModuleType(".".join([top, *middle[:depth]]))
        package.__path__ = [str(root.joinpath(*middle[:depth]))]
        package.__spec__ = importlib.util.spec_from_file_location(top, root / "__init__.py")
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def compressed_tensors(folder, *groups, format=None, dtype=torch.bfloat16, width=64):
    """A group is its settings, or the name of a preset."""
    from compressed_tensors.quantization import preset_name_to_scheme

    from examples.write_w4a16 import compress

    groups = [dict(preset_name_to_scheme(g, [])) if isinstance(g, str) else g for g in groups]
    names = ["proj", "other"][: len(groups)]
    layers = {name: linear(width, 12, dtype) for name in names}
    model = torch.nn.ModuleDict(layers | {"lm_head": linear(8, 2, dtype)})
    targets = [["Linear"], ["re:.*other"]]
    groups = [group | {"targets": each} for group, each in zip(groups, targets, strict=False)]
    compressor = compress(model, groups, format)
    for name, tensor in model.named_parameters():
        if ".input_" in name:
            tensor.data.fill_(1)
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": model[name].weight.data for name in names}


def activation_order(folder):
    """Needs compressed-tensors 0.10.2, since 0.21 no longer has `weight_g_idx`."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    group = weights(4, "group", type="int", group_size=16, actorder="group")
    compressor, arguments = PackedQuantizationCompressor(), QuantizationArgs(**group["weights"])
    scale, g_idx = torch.rand(12, 4).add(0.1) / 2, torch.randperm(64).int() // 16
    weight = linear(64, 12, None).weight.data
    tensors = compressor.compress_weight(weight, scale, arguments, g_idx=g_idx)
    tensors |= {"weight_scale": scale, "weight_g_idx": g_idx}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    settings["config_groups"] = {"group_0": {"weights": arguments.model_dump()}}
    save(folder, {f"proj.{name}": tensor for name, tensor in tensors.items()}, settings)
    return {"proj.weight": compressor.decompress_weight(tensors, arguments)}


def weights(bits, strategy, **others):
    return {"weights": {"num_bits": bits, "strategy": strategy, **others}}


def modelopt(folder, recipe, width=32, outputs=16):
    import modelopt.torch.quantization as mtq
    import transformers
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    config = transformers.LlamaConfig(
        vocab_size=4, hidden_size=width, intermediate_size=outputs, num_hidden_layers=1,
        num_attention_heads=1, head_dim=32, architectures=["LlamaForCausalLM"],
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    # One layer is enough, and keeps the files small.
    layer = linear(width, outputs, torch.bfloat16)
    model.model.layers = torch.nn.ModuleList([torch.nn.ModuleDict({"proj": layer})])
    x = torch.ones(1, width, dtype=torch.bfloat16)
    model.forward = lambda *_, **__: model.model.layers[0].proj(x)
    mtq.quantize(model, copy.deepcopy(getattr(mtq, recipe)), lambda model: model())
    model.forward = lambda *_, **__: None
    export_hf_checkpoint(model, export_dir=folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    name, stored = "model.layers.0.proj.weight", load_file(folder / "model.safetensors")
    codes, scale, shape = stored[name], stored[f"{name}_scale"], torch.Size((outputs, width))
    kind, options = {
        "NVFP4_DEFAULT_CFG": (qtensor.NVFP4QTensor, {"block_sizes": {-1: 16}}),
        "MXFP4_DEFAULT_CFG": (qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}),
        "MXFP8_DEFAULT_CFG": (qtensor.MXFP8QTensor, {}),
        "FP8_DEFAULT_CFG": (qtensor.FP8QTensor, {}),
        "FP8_PER_CHANNEL_PER_TOKEN_CFG": (qtensor.FP8QTensor, {}),
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG": (
            qtensor.FP8QTensor,
            {"block_sizes": {-1: 128, -2: 128}},
        ),
    }[recipe]
    scale = scale[:, None] if scale.ndim == 1 else scale[:, 0, :, 0] if scale.ndim == 4 else scale
    decoder = kind(shape, torch.float32, codes)
    options |= {"scale": scale, "double_scale": stored.get(f"{name}_scale_2")}
    return {name: decoder.dequantize(torch.float32, **options)}


def affine(bits, groups, outputs, lowest_zero):
    """A float16 layer that has exact codes, with its scales and zero points as (out, groups)."""
    count = int(groups.max()) + 1
    scales = torch.rand(outputs, count).add(0.5).half()
    zeros = torch.randint(lowest_zero, 2**bits, (outputs, count)).float()
    zeros[::5, 0] = lowest_zero
    layer = linear(len(groups), outputs, torch.float16)
    codes = torch.randint(2**bits, layer.weight.shape)
    layer.weight.data = ((codes - zeros[:, groups]) * scales[:, groups]).half()
    return layer, scales, zeros


def awq(folder):
    gemm, config = map(import_alone, ["awq.modules.linear.gemm", "awq.models._config"])
    layer, scales, zeros = affine(4, torch.arange(96) // 32, 32, 0)
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T)
    save(folder, prefixed(packed), config.AwqConfig(q_group_size=32).to_transformers_dict())
    decoded = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32)
    return {"proj.weight": decoded.T}


def auto_gptq(folder, bits):
    import transformers.pytorch_utils  # noqa: F401

    groups = torch.arange(96, dtype=torch.int32)[torch.randperm(96)] // 64
    # AutoGPTQ cannot write a zero point of 0.
    layer, scales, zeros = affine(bits, groups, 32, 1)
    module = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    packed = module.QuantLinear(bits, 64, 96, 32, False)
    packed.pack(layer, scales, zeros, groups)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 64, "desc_act": True}
    save(folder, prefixed(packed), settings)
    return {"proj.weight": packed(torch.eye(96).half()).T}


def gptqmodel(folder, bits, format, desc_act):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    groups = (torch.randperm(64) if desc_act else torch.arange(64)).int() // 32
    layer, scales, zeros = affine(bits, groups, 32, 0)
    options = {"bits": bits, "group_size": 32, "sym": False, "desc_act": desc_act}
    packed = TorchLinear(in_features=64, out_features=32, register_buffers=True, **options)
    packed.pack_original(layer, scales, zeros, groups)
    tensors = prefixed(packed)
    packed.optimize = lambda *_, **__: None
    packed.post_init()
    decoded = packed.dequantize_weight().T
    config = QuantizeConfig(format=format, offload_to_disk=False, **options)
    config.meta_set_versionable("quantizer", ["gptqmodel:7.7.0"])
    if format == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, config)
    save(folder, tensors, config.to_dict())
    return {"proj.weight": decoded}


def gpt_oss(folder):
    """torchao encodes, and gpt-oss decodes: OpenAI published no writer."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    experts = linear(96, 12, torch.bfloat16).weight.data
    encoded = MXTensor.to_mx(experts, torch.float4_e2m1fn_x2, 32)
    blocks, scales = encoded.qdata.view(torch.uint8), encoded.scale.view(torch.uint8)
    name = "experts.down_proj"
    tensors = {f"{name}_blocks": blocks.view(2, 6, 3, 16), f"{name}_scales": scales.view(2, 6, 3)}
    save(folder, tensors, {"quant_method": "mxfp4"})
    reader = import_alone("gpt_oss.torch.weights").Checkpoint(str(folder), torch.device("cpu"))
    decoded = reader._get_mxfp4_tensor(*tensors, dtype=torch.float32)
    assert decoded.flatten().equal(encoded.dequantize(torch.float32).flatten())
    return {name: decoded}


def fine_grained_fp8(folder):
    """DeepSeek's and Qwen's layout, as transformers writes it."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(8, 32))
    quantizer = types.SimpleNamespace(quantization_config=config)
    tensors = Fp8Quantize(quantizer).convert({"proj.weight": linear(64, 24, None).weight.data})
    save(folder, tensors, config.to_dict())
    codes, scale = tensors["proj.weight"], tensors["proj.weight_scale_inv"]
    return {"proj.weight": Fp8Dequantize(quantizer)._dequantize_one(codes, scale, torch.float32)}


def writers():
    def ct(*groups, **options):
        return lambda folder: compressed_tensors(folder, *groups, **options)

    bind = functools.partial
    static = {"input_activations": {"num_bits": 8, "strategy": "tensor"}}
    fp8 = {"format": "float-quantized"}
    return {
        "ct-int8-row": ct(weights(8, "channel") | static),
        "ct-int8-zeros": ct(
            weights(8, "group", group_size=16, symmetric=False), format="int-quantized"
        ),
        "ct-fp8-tensor": ct("FP8"),
        "ct-fp8-blocks": ct(weights(8, "block", type="float", block_structure=[8, 48]), **fp8),
        "ct-w4a16": ct(weights(4, "group", group_size=32)),
        "ct-w4a16-zeros": ct(weights(4, "group", group_size=16, symmetric=False)),
        "ct-w4a16-odd": ct(weights(4, "channel", symmetric=False), width=37, dtype=torch.float32),
        "ct-w8a16-zeros": ct(weights(8, "channel", symmetric=False), dtype=torch.float32),
        "ct-w2a16": ct(weights(2, "group", group_size=32, symmetric=False)),
        "ct-mixed": ct(weights(4, "group", group_size=32), weights(8, "group", group_size=16)),
        "ct-nvfp4": ct("NVFP4"),
        "ct-mxfp4": ct("MXFP4A16"),
        "ct-mxfp8": ct("MXFP8"),
        "modelopt-nvfp4": bind(modelopt, recipe="NVFP4_DEFAULT_CFG"),
        "modelopt-mxfp4": bind(modelopt, recipe="MXFP4_DEFAULT_CFG", width=64),
        "modelopt-mxfp8": bind(modelopt, recipe="MXFP8_DEFAULT_CFG", width=64),
        "modelopt-fp8-tensor": bind(modelopt, recipe="FP8_DEFAULT_CFG"),
        "modelopt-fp8-row": bind(modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        "modelopt-fp8-blocks": bind(
            modelopt, recipe="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", width=256, outputs=128
        ),
        "awq": awq,
        "autogptq-4": bind(auto_gptq, bits=4),
        "autogptq-8": bind(auto_gptq, bits=8),
        "gptqmodel-v1": bind(gptqmodel, bits=4, format="gptq", desc_act=False),
        "gptqmodel-v2": bind(gptqmodel, bits=4, format="gptq_v2", desc_act=True),
        "gptqmodel-v1-2": bind(gptqmodel, bits=2, format="gptq", desc_act=False),
        "gpt-oss": gpt_oss,
        "fp8": fine_grained_fp8,
    }


if __name__ == "__main__":
    known = writers() | {"ct-activation-order": activation_order}
    for name in sys.argv[1:] or writers():
        torch.manual_seed(0)
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        (FIXTURES / name).mkdir(parents=True)
        decoded = {k: v.contiguous() for k, v in known[name](FIXTURES / name).items()}
        save_file(decoded, FIXTURES / f"{name}.safetensors")
