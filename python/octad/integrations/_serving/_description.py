"""How a layer is stored, from the settings that an engine has found for it.

The engine decides which layers are quantized: only it knows how it has renamed and fused the checkpoint's modules.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from octad._format import has_zeros
from octad._scheme import Scheme
from octad.checkpoint import read_config
from octad.checkpoint._storage import SCALED, Storage

_ANY_LAYER = "model.layers.0.mlp.up_proj"

# All but the lists of layers.
_INTEGER_KEYS = (
    "adapter",
    "backend",
    "bits",
    "checkpoint_format",
    "desc_act",
    "format",
    "group_size",
    "is_marlin_format",
    "pack_dtype",
    "q_group_size",
    "rotation",
    "sym",
    "version",
    "w_bit",
    "zero_point",
)


class UnsupportedError(Exception):
    """Why octad leaves a layer to the engine."""


class Description(NamedTuple):
    storage: Storage
    scales_key: str
    # Whether the codes lie in words, as all of fewer than 8 bits do.
    is_packed: bool = False
    # The name under which the engine hands over a group index, be it only one that repeats the columns' positions.
    index_key: str | None = None
    # Whether the layer finds a scale for each token, although the checkpoint has a static one.
    ignores_input_scale: bool = False


FP8_ROWS = Description(Storage(Scheme("fp8"), SCALED), "weight_scale")


def _storage(settings: Mapping[str, Any]) -> Storage:
    storage = read_config(settings).storage_for(_ANY_LAYER)
    if storage is None:
        raise UnsupportedError("its weights have 16 bits")
    if storage.activations != storage.scheme.activations:
        raise UnsupportedError(f"no kernel pairs {storage.scheme.weights} with {storage.scheme.activations}")
    if storage.is_static and not storage.takes_input_scale and storage.activations != "nvfp4":
        raise UnsupportedError(f"its static activations are {storage.activations}, with more than one scale")
    return storage


def scaled(method: str, config: Any) -> Description:
    """For the engines' configs of `fp8`, `mxfp8`, `blockwise_int8` and `w8a8_int8`."""
    keys = ("activation_scheme", "scale_fmt", "weight_block_size")
    storage = _storage({"quant_method": method, **{key: getattr(config, key, None) for key in keys}})
    return Description(storage, "weight_scale_inv" if storage.scheme.weights.block[1] > 0 else "weight_scale")


def integers(method: str, settings: Mapping[str, Any], *, has_index: bool = False) -> Description:
    """For `gptq` and `awq`."""
    storage = _storage({"quant_method": method, **{key: settings.get(key) for key in _INTEGER_KEYS}})
    return Description(storage, "scales", is_packed=True, index_key="g_idx" if has_index else None)


def compressed(config: Any, layer: Any, names: Sequence[str]) -> Description | None:
    """For the engines' configs of `compressed-tensors`. `names` are those of the layer, or of an expert's parts."""
    groups = [config.get_scheme_dict(layer, name) for name in names]
    if any(group != groups[0] for group in groups):
        raise UnsupportedError("its projections are not quantized alike")
    if not groups[0] or groups[0].get("weights") is None:
        return None
    stored_as = groups[0].get("format") or config.quant_format
    arguments = {key: groups[0].get(key) for key in ("weights", "input_activations")}
    group = {key: value.model_dump(mode="json") for key, value in arguments.items() if value is not None}
    storage = _storage(
        {
            "quant_method": "compressed-tensors",
            "format": stored_as,
            "config_groups": {"group": {"targets": ["Linear"], **group}},
            **{key: (config.config or {}).get(key) for key in ("sparsity_config", "transform_config")},
        }
    )
    format, is_packed = storage.scheme.weights, stored_as.endswith("pack-quantized")
    if format.block[0] != 1 if is_packed else format.bits < 8 or has_zeros(format):
        raise UnsupportedError(f"it has {format} in the format {stored_as}")
    return Description(storage, "weight_scale", is_packed, "weight_g_idx" if storage.has_act_order else None)
