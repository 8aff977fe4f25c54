"""Loads a transformers model onto quantized layers."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from octad import _native
from octad._checks import check_device_kind, check_shape, refuse
from octad._extras import require_models_extra
from octad._quantize_model import quantize_model
from octad._scheme import Scheme, runnable_scheme

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load(
    path_or_hub_id: str | os.PathLike[str],
    scheme: Scheme | str | None = None,
    device: torch.device | str | None = None,
) -> "PreTrainedModel":
    """A causal language model from a folder or the Hugging Face Hub, quantized to `scheme` if there is one.

    It goes to `device`: by default the GPU if there is one, else the CPU. Only safetensors weights are read, and no
    code from the checkpoint runs.
    """
    source = _checked_source(path_or_hub_id)
    scheme = None if scheme is None else runnable_scheme("load", scheme)
    device = _checked_device(device)
    model = _read_float_model(source)
    # Quantized before it moves, so that the GPU never has to hold the float weights.
    if scheme is not None:
        quantize_model(model, scheme)
    torch.nn.Module.to(model, device)
    return model


def _checked_source(path_or_hub_id: object) -> str:
    if not isinstance(path_or_hub_id, str | os.PathLike):
        refuse("load", "path_or_hub_id", "a folder or a Hub id", type(path_or_hub_id).__name__)
    source: str = os.fspath(path_or_hub_id)
    path = Path(source).expanduser()
    is_local = path.exists() or source.startswith(("/", ".", "~")) or not isinstance(path_or_hub_id, str)
    if is_local and not (path / "config.json").is_file():
        refuse("load", "path_or_hub_id", "a Hub id, or a folder with a config.json", repr(source))
    return str(path) if is_local else source


def _checked_device(requested: torch.device | str | None) -> torch.device:
    gpus = torch.cuda.device_count() if _native.cuda_build() and torch.cuda.is_available() else 0
    if requested is None:
        return torch.device("cuda" if gpus else "cpu")
    try:
        device = torch.device(requested)
    except (RuntimeError, TypeError):
        refuse("load", "device", "cpu, cuda or cuda:N", repr(requested))
    check_device_kind("load", "device", device)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        reason = f"there are {gpus} GPUs" if _native.cuda_build() else "octad was built without CUDA"
        refuse("load", "device", f"one that can be used ({reason})", device)
    return device


def _read_float_model(source: str) -> "PreTrainedModel":
    require_models_extra("octad.load", "transformers")
    from transformers import AutoConfig, AutoModelForCausalLM

    expected = "a checkpoint that is not quantized yet"
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    for part in (config, config.get_text_config()):
        if declared := getattr(part, "quantization_config", None):
            refuse("load", "path_or_hub_id", expected, f"{source}, with quant_method {declared.get('quant_method')!r}")

    loaded = AutoModelForCausalLM.from_pretrained(
        source,
        config=config,
        dtype="auto",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # Refused below, by name.
    )
    model, report = cast("tuple[PreTrainedModel, dict[str, set[Any]]]", loaded)
    # transformers only warns of these, and goes on with codes that lack their scales, or with random weights.
    if scales := sorted(key for key in report["unexpected_keys"] if "weight_scale" in key):
        refuse("load", "path_or_hub_id", expected, f"{source}, with {scales[0]}")
    if missing := sorted(report["missing_keys"]):
        refuse("load", "path_or_hub_id", "a checkpoint with all its weights", f"{source}, without {missing[0]}")
    for name, shape, expected_shape in sorted(report["mismatched_keys"]):
        check_shape("load", name, shape, expected_shape)
    return model
