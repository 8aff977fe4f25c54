"""Asks each of SGLang's quantization configs how a layer is stored, and decides who runs it."""

import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.layers.quantization.compressed_tensors.utils import should_ignore_layer
from sglang.srt.layers.quantization.utils import get_dynamic_override, is_layer_skipped
from sglang.srt.runtime_context import get_exec, get_model, get_server_args

import octad
from octad.integrations._serving import _description
from octad.integrations._serving._description import Description, UnsupportedError
from octad.integrations._serving._engine import setup_obstacles
from octad.integrations.sglang import ENGINE
from octad.integrations.sglang._methods import OctadLinearMethod, OctadMoEMethod

Describer = Callable[[Any, Any, str], Description | None]

# The server's options under which it moves, shares or reads the weights behind the layers' backs, and their values
# when they are off.
_OPTIONS = {
    "cpu_offload_gb": 0,
    "enable_cp_decode_attn_tp": False,
    "offload_group_size": -1,
    "remote_instance_weight_loader_start_seed_via_transfer_engine": False,
    "weight_cache_mode": "off",
}
_EXPERT_OPTIONS = {
    "dwdp_size": 1,
    "elastic_ep_backend": None,
    "enable_eplb": False,
    "enable_lora": False,
    "enable_paged_experts": False,
    "kt_weight_path": None,
    "lora_paths": None,
}


def _fp8(config: Any, layer: Any, prefix: str) -> Description | None:
    if is_layer_skipped(prefix, config.ignored_layers, fused_mapping=config.packed_modules_mapping):
        return None
    if not config.is_checkpoint_fp8_serialized:
        raise UnsupportedError("it is quantized while it loads")
    if config.is_fp4_experts and isinstance(layer, FusedMoE):
        raise UnsupportedError("its experts are FP4 in an FP8 checkpoint")
    return _description.scaled(config.get_name(), config)


def _block_int8(config: Any, layer: Any, prefix: str) -> Description | None:
    is_skipped = isinstance(layer, LinearBase) and is_layer_skipped(prefix, config.ignored_layers)
    return None if is_skipped else _description.scaled("blockwise_int8", config)


def _w8a8_int8(config: Any, layer: Any, prefix: str) -> Description | None:
    is_skipped = should_ignore_layer(prefix, ignore=config.ignore, fused_mapping=config.packed_modules_mapping)
    return None if is_skipped else _description.scaled("w8a8_int8", None)


def _w8a8_fp8(config: Any, layer: Any, prefix: str) -> Description | None:
    if not config.is_checkpoint_fp8_serialized:
        raise UnsupportedError("it is quantized while it loads")
    return _description.FP8_ROWS


def _compressed(config: Any, layer: Any, prefix: str) -> Description | None:
    if isinstance(layer, FusedMoE):
        config._add_fused_moe_to_target_scheme_map()
        return _description.compressed(config, layer, [f"{prefix}.0.{part}_proj" for part in ("gate", "up", "down")])
    if config.linear_fp8_config is not None:
        return _fp8(config.linear_fp8_config, layer, prefix)
    return _description.compressed(config, layer, [prefix])


def _gptq(config: Any, layer: Any, prefix: str) -> Description | None:
    overrides = get_dynamic_override(config, layer_name=prefix)
    knows_tensors = isinstance(layer, LinearBase) and hasattr(config, "is_checkpoint_module_unquantized")
    if overrides is False or (knows_tensors and config.is_checkpoint_module_unquantized(prefix)):
        return None
    settings = getattr(config, "full_config", None) or {
        "bits": config.weight_bits,
        "group_size": config.group_size,
        "desc_act": config.desc_act,
        "checkpoint_format": config.checkpoint_format or None,
        "sym": getattr(config, "is_sym", False),
    }
    return _description.integers("gptq", {**settings, **(overrides or {})}, has_index=True)


def _awq(config: Any, layer: Any, prefix: str) -> Description | None:
    takes_config = "quant_config" in inspect.signature(awq.is_layer_skipped_awq).parameters
    keywords = {"quant_config": config} if takes_config else {}
    if awq.is_layer_skipped_awq(prefix, modules_to_not_convert=config.modules_to_not_convert, **keywords):
        return None
    settings = {"bits": config.weight_bits, "group_size": config.group_size, "zero_point": config.zero_point}
    return _description.integers("awq", getattr(config, "full_config", None) or settings)


def _auto_round(config: Any, layer: Any, prefix: str) -> Description | None:
    if getattr(config, "mx_delegate", None) is not None:
        raise UnsupportedError("it has auto-round's MX formats")
    bits, group_size, is_symmetric = config.get_layer_config(layer, prefix)
    if bits >= 16:
        return None
    if "gptq" in config.packing_format or "gptq" in config.backend:
        settings = {"bits": bits, "group_size": group_size, "sym": is_symmetric}
        settings |= {key: getattr(config, key, None) or None for key in ("checkpoint_format", "desc_act")}
        return _description.integers("gptq", settings, has_index=True)
    return _description.integers("awq", {"bits": bits, "group_size": group_size, "zero_point": not is_symmetric})


# By the paths of their classes below `sglang.srt.layers.quantization`.
DESCRIBERS: dict[str, Describer] = {
    "fp8.Fp8Config": _fp8,
    "blockwise_int8.BlockInt8Config": _block_int8,
    "w8a8_int8.W8A8Int8Config": _w8a8_int8,
    "w8a8_fp8.W8A8Fp8Config": _w8a8_fp8,
    "compressed_tensors.compressed_tensors.CompressedTensorsConfig": _compressed,
    "gptq.GPTQConfig": _gptq,
    "gptq.GPTQMarlinConfig": _gptq,
    "gptq.CPUGPTQConfig": _gptq,
    "awq.AWQConfig": _awq,
    "awq.AWQMarlinConfig": _awq,
    "awq.AWQCPUConfig": _awq,
    "auto_round.AutoRoundConfig": _auto_round,
}


def choose_method(describe: Describer, original: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    """Stands in for a config's `get_quant_method`."""
    if not isinstance(layer, (LinearBase, FusedMoE)):
        return original(config, layer, prefix)
    description = ENGINE.choose(
        prefix, lambda: describe(config, layer, prefix), lambda found: _obstacles(layer, prefix, found)
    )
    if description is None:
        return original(config, layer, prefix)
    if get_exec().deterministic.enable_deterministic_inference:
        octad.set_batch_invariant(True)
    if isinstance(layer, FusedMoE):
        return OctadMoEMethod(config, description, prefix)
    return OctadLinearMethod(config, description, prefix, keeps_tensors=_is_absorbed(prefix))


def report_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the function that makes a model's config, to tell of a method that is not taken over."""
    config = original(*args, **kwargs)
    if config is not None and not hasattr(config.get_quant_method, "__wrapped__"):
        ENGINE.has_left_layers = True
        ENGINE.say(f"the method {config.get_name()} is left to SGLang", logging.WARNING)
    return config


def _is_absorbed(prefix: str) -> bool:
    """Multi-head latent attention derives two matrices from this layer's tensors, at each load and update."""
    return prefix.endswith("kv_b_proj")


def _obstacles(layer: Any, prefix: str, description: Description) -> Iterable[str]:
    arguments, is_experts = get_server_args(), isinstance(layer, FusedMoE)
    yield from setup_obstacles(torch.get_default_device().type, get_model().load_format)
    for name, off in (_OPTIONS | _EXPERT_OPTIONS if is_experts else _OPTIONS).items():
        if (getattr(arguments, name, None) or off) != off:
            yield f"--{name.replace('_', '-')} is set"
    # An update unpacks a layer by its order of columns, which is lost when the server releases the weights' memory.
    if description.storage.has_act_order and arguments.enable_memory_saver:
        yield "it has act-order, and --enable-memory-saver is set"
    if _is_absorbed(prefix) and description.is_packed:
        yield "the model reads its weights"
    if is_experts:
        yield from _expert_obstacles(layer)


def _expert_obstacles(layer: Any) -> Iterable[str]:
    if not get_moe_a2a_backend().is_none():
        yield f"--moe-a2a-backend is {get_moe_a2a_backend().value}"
    runner = get_moe_runner_backend()
    if not (runner.is_auto() or runner.is_triton()):
        yield f"--moe-runner-backend is {runner.value}, and not auto or triton"
    config = layer.moe_runner_config
    if config.activation != "silu" or not config.is_gated:
        yield f"its activation is {'' if config.is_gated else 'ungated '}{config.activation}"
    if config.gemm1_alpha is None:
        is_variant = config.gemm1_clamp_limit is not None
    else:
        is_variant = config.gate_up_interleaved or config.gemm1_beta not in (None, 1)
    if is_variant:
        yield "its activation is a variant of SwiGLU that octad lacks"
    if getattr(layer, "with_bias", False):
        yield "its experts have biases"
    if config.apply_router_weight_on_input or config.no_combine:
        yield "it does not sum its experts' outputs under the router's weights"
