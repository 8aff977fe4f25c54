"""Has a format's own maker write tiny checkpoints, each with the values that the maker reads from it.

    python makers.py PACKAGE FLOAT_MODEL FOLDER

It is a program of its own because importing a maker patches transformers.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

VALUES_FILE = "values.pt"
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}

_MIXED = {
    "model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64},
    "model.layers.0.self_attn.o_proj": {"bits": 16},
}
_DYNAMIC = {r"+:.*\.down_proj": {"bits": 8, "group_size": 64}, r"-:.*\.o_proj": {}}

# The settings of each checkpoint, by its maker and its name.
EXPORTS = {
    "compressed_tensors": {
        name: name
        for name in (
            *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W3A16", "W2A16", "W4AFP8"),
            *("MXFP4", "MXFP8", "NVFP4", "NVFP4A16"),
        )
    },
    "auto_round": {
        "gptq-packing": ("auto_round:auto_gptq", {"sym": True}),
        "awq-packing": ("auto_round:auto_awq", {"sym": True}),
        "asymmetric-awq-packing": ("auto_round:auto_awq", {"sym": False}),
        "asymmetric-3-bits": ("auto_round", {"sym": False, "bits": 3}),
        "mixed": ("auto_round", {"sym": True, "layer_config": _MIXED}),
    },
    "gptqmodel": {
        "v1-act-order": {"bits": 4, "sym": False, "desc_act": True},
        "v2-3-bits": {"bits": 3, "sym": False, "format": "gptq_v2"},
        "symmetric-dynamic": {"bits": 4, "sym": True, "dynamic": _DYNAMIC},
    },
}


def _float_model(source: str, dtype: torch.dtype):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)


def _block_ranges(weight: Tensor, arguments) -> tuple[Tensor, Tensor]:
    rows, cols = weight.shape
    sizes = {"tensor": (rows, cols), "channel": (1, cols), "block": arguments.block_structure}
    height, width = sizes.get(arguments.strategy, (1, arguments.group_size))
    blocks = weight.view(-1, min(height, rows), cols // width, width)
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def compressed_tensors(source: str, folder: Path, preset: str) -> dict[str, Tensor]:
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = _float_model(source, torch.float32).requires_grad_(False)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        # The ranges that llmcompressor's plainest observer would find.
        arguments, global_scale = layer.quantization_scheme.weights, getattr(layer, "weight_global_scale", None)
        if global_scale is not None:
            global_scale.copy_(generate_gparam(layer.weight.min(), layer.weight.max()))
        found = calculate_qparams(*_block_ranges(layer.weight, arguments), arguments, global_scale=global_scale)
        for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            getattr(layer, name).copy_(value.view_as(getattr(layer, name)))
        for name in ("input_scale", "input_global_scale"):
            getattr(layer, name, torch.empty(0)).fill_(0.5)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: layer.weight.data for name, layer in layers.items()}


def auto_round(source: str, folder: Path, settings: tuple[str, dict]) -> dict[str, Tensor]:
    import transformers
    from auto_round import AutoRound

    plain_rounding = {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False, "device_map": "cpu"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    maker = AutoRound(_float_model(source, torch.float16), tokenizer, group_size=32, **plain_rounding, **settings[1])
    maker.quantize_and_save(str(folder.with_suffix(".parent")), format=settings[0])
    next(folder.with_suffix(".parent").rglob("config.json")).parent.rename(folder)
    reading = transformers.AutoRoundConfig(backend="torch")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=reading, dtype=torch.float16)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "qweight")}
    sizes = {name: SIZES["intermediate_size" if "down" in name else "hidden_size"] for name in layers}
    return {name: layer(torch.eye(sizes[name], dtype=torch.float16)).T for name, layer in layers.items()}


def gptqmodel(source: str, folder: Path, settings: dict) -> dict[str, Tensor]:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(group_size=32, device="cpu", offload_to_disk=False, pack_impl="original", **settings)
    model = GPTQModel.load(source, config, dtype=torch.float16)
    samples = torch.randint(2, model.config.vocab_size, (16, 32)).tolist()
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples], backend=BACKEND.TORCH)
    model.save(str(folder))
    model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    return {name: layer.dequantize_weight().T for name, layer in model.named_modules() if hasattr(layer, "qweight")}


if __name__ == "__main__":
    package, float_model, out = sys.argv[1:]
    for export, export_settings in EXPORTS[package].items():
        torch.manual_seed(0)
        torch.save(globals()[package](float_model, Path(out, export), export_settings), Path(out, export, VALUES_FILE))
