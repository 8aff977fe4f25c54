"""The functions of SGLang that the plugin wraps. Each wrapper gets the original first."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers import linear, quantization
from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType
from torch import Tensor

import octad
from octad.compat.sglang import fp8_kernel, int8_kernel
from octad.integrations._serving._layers import updating_weights
from octad.integrations.sglang import ENGINE, _configs
from octad.integrations.sglang._methods import OctadLinearMethod

Hook = Callable[..., Any]

_LAYERS = "sglang.srt.layers"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"

_QUANTIZERS = {
    fp8_kernel: (
        "per_tensor_quant_mla_fp8",
        "per_token_group_quant_mla_deep_gemm_masked_fp8",
        "scaled_fp8_quant",
        "sglang_per_token_group_quant_fp8",
        "sglang_per_token_group_quant_fp8_row_padded",
        "sglang_per_token_quant_fp8",
        "static_quant_fp8",
    ),
    int8_kernel: ("per_token_group_quant_int8", "per_token_quant_int8", "sglang_per_token_group_quant_int8"),
}


def install() -> list[str]:
    """Returns the names of what it has wrapped."""
    hooks = _hooks()
    originals = {target: _resolve(target) for target in hooks}
    for target, hook in hooks.items():
        # `register` and `apply_hooks` would swallow a failure, or close the target to the plugins that come later.
        HookRegistry._apply_target(target, [(HookType.AROUND, hook, HookSource("octad", "octad"))])
        if getattr(_resolve(target), "__wrapped__", None) is not originals[target]:
            raise RuntimeError(f"the hook on {target} did not take")
    linear.WEIGHT_LOADER_V2_SUPPORTED.append(OctadLinearMethod.__name__)
    # Without it, SGLang refuses the GPTQ checkpoints that Marlin cannot run.
    quantization.QUANTIZATION_METHODS.setdefault("gptq", _resolve(f"{_LAYERS}.quantization.gptq.GPTQConfig"))
    names = (target.split(".") for target in hooks)
    return [".".join(parts[-2:]) if parts[-2][0].isupper() else parts[-1] for parts in names]


def _resolve(target: str) -> Any:
    found = pkgutil.resolve_name(target)
    return getattr(found, "__func__", found)


def _hooks() -> dict[str, Hook]:
    hooks: dict[str, Hook] = {}
    for config, describe in _configs.DESCRIBERS.items():
        hooks[f"{_LAYERS}.quantization.{config}.get_quant_method"] = functools.partial(_configs.choose_method, describe)
    for config in ("gptq.GPTQConfig", "awq.AWQConfig"):
        hooks[f"{_LAYERS}.quantization.{config}.get_supported_act_dtypes"] = _both_half_types
    hooks["sglang.srt.model_loader.loader._get_quantization_config"] = _configs.report_config

    for module, names in _QUANTIZERS.items():
        upstream = f"sglang.kernels.ops.quantization.{module.__name__.rpartition('.')[2]}"
        hooks |= {f"{upstream}.{name}": _quantizer(getattr(module, name)) for name in names}
    hooks |= {f"{_LAYERS}.layernorm.RMSNorm.forward_{device}": _rms_norm for device in ("cuda", "cpu")}
    hooks[f"{_LAYERS}.deep_gemm_wrapper.compile_utils._maybe_compile_deep_gemm_one_type_all"] = _warm_up

    receiving = "load" if hasattr(_resolve(_UPDATER), "load_weights_from_distributed") else "update"
    updates = [
        f"{receiving}_weights_from_distributed",
        *(f"update_weights_from_{x}" for x in ("disk", "ipc", "tensor")),
    ]
    return hooks | {f"{_UPDATER}.{name}": _update for name in updates}


def _both_half_types(original: Hook, config: Any) -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _quantizer(replacement: Hook) -> Hook:
    """A call that uses a keyword which `replacement` lacks, such as a buffer to write into, stays with SGLang."""
    known = frozenset(inspect.signature(replacement).parameters)

    def quantize(original: Hook, *args: Any, **kwargs: Any) -> Any:
        given = {name: value for name, value in kwargs.items() if name in known or value is not None}
        return replacement(*args, **given) if all(name in known for name in given) else original(*args, **kwargs)

    return quantize


def _rms_norm(
    original: Hook,
    norm: Any,
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    quant_linear: Any = None,
) -> Any:
    """The variants that round elsewhere stay with SGLang. `quant_linear` only allows it to quantize the result."""
    is_variant = (
        norm.variance_size_override is not None
        or norm.cast_x_before_out_mul
        or norm.fp32_residual
        or norm.override_orig_dtype is not None
        or post_residual_addition is not None
        or is_batch_invariant_mode_enabled()
    )
    can_write = residual is None or (residual is not x and residual.dtype == x.dtype and x.dim() == 2)
    # SGLang hands back an idle rank's empty batch, whatever its shape.
    if is_variant or not can_write or x.numel() == 0 or norm.weight.device != x.device:
        return original(norm, x, residual, post_residual_addition, quant_linear)
    if residual is None:
        return octad.rms_norm(x, norm.weight.data, eps=norm.variance_epsilon)
    return octad.rms_norm(x, norm.weight.data, eps=norm.variance_epsilon, residual=residual, out=x), residual


def _warm_up(original: Hook, *args: Any, **kwargs: Any) -> None:
    """Layers that were left to SGLang may run on DeepGEMM, and would then stall while serving instead."""
    if ENGINE.has_left_layers:
        original(*args, **kwargs)


def _update(original: Hook, *args: Any, **kwargs: Any) -> Any:
    with updating_weights():
        return original(*args, **kwargs)
