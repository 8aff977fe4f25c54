"""Has a format's own reader load checkpoints, and saves in each folder the weights that it finds there.

    python makers_reading.py READER FOLDER...

It is a program of its own because importing a maker patches transformers.
"""

import json
import sys
import traceback
from pathlib import Path

import torch
from torch import Tensor

VALUES_FILE = "values.pt"


def _loaded(folder: str, **options):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    # auto-round follows no group index, and ours only repeats each column's position.
    report["unexpected_keys"] = [key for key in report["unexpected_keys"] if not key.endswith(".g_idx")]
    assert not any(report.values()), report
    return model


def _matrices(model: torch.nn.Module) -> dict[str, Tensor]:
    """A packed layer shows its weights when it multiplies the identity."""
    values = {name: parameter.data for name, parameter in model.named_parameters()}
    for name, layer in model.named_modules():
        if hasattr(layer, "qweight"):
            size = getattr(layer, "in_features", None) or layer.infeatures
            if layer.bias is not None:
                values[f"{name}.bias"] = layer.bias.clone()
                layer.bias.zero_()
            values[f"{name}.weight"] = layer(torch.eye(size, dtype=torch.float16)).T
    return values


def transformers(folder: str) -> dict[str, Tensor]:
    """Where it sees no GPU it dequantizes."""
    return _matrices(_loaded(folder))


def compressed_tensors(folder: str) -> dict[str, Tensor]:
    """The first forward pass decompresses the layers."""
    model = _loaded(folder)
    assert model(torch.arange(8)[None]).logits.isfinite().all()
    return _matrices(model)


def compressors(folder: str) -> dict[str, Tensor]:
    """compressed-tensors alone, for experts that transformers does not hand to it whole."""
    from compressed_tensors import BaseCompressor, QuantizationConfig
    from safetensors.torch import load_file

    settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    (scheme,) = QuantizationConfig.model_validate(settings).config_groups.values()
    compressor, values = (
        BaseCompressor.get_value_from_registry(settings["format"]),
        load_file(f"{folder}/model.safetensors"),
    )
    for layer in [name.removesuffix("weight_scale") for name in values if name.endswith(".weight_scale")]:
        stored = {name.removeprefix(layer): tensor for name, tensor in values.items() if name.startswith(layer)}
        values[f"{layer}weight"] = compressor.decompress(stored, scheme)["weight"]
    return values


def auto_round(folder: str) -> dict[str, Tensor]:
    from transformers import AutoRoundConfig

    return _matrices(_loaded(folder, quantization_config=AutoRoundConfig(backend="torch"), dtype=torch.float16))


def gptqmodel(folder: str) -> dict[str, Tensor]:
    from gptqmodel import BACKEND, GPTQModel

    return _matrices(GPTQModel.load(folder, device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for each in sys.argv[2:]:
        try:
            torch.save(globals()[sys.argv[1]](each), Path(each, VALUES_FILE))
        except Exception:
            torch.save(traceback.format_exc(), Path(each, VALUES_FILE))
