"""Turns quantized layers into the tensors and the `quantization_config` of a standard checkpoint format."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octad import _bit_layouts
from octad._bit_layouts import COMPRESSED_TENSORS
from octad._checks import check_choice, refuse
from octad._format import Format, has_e8m0_scales, has_zeros, holds_integers
from octad._qtensor import QTensor
from octad._quantize import quantize
from octad._scheme import Scheme
from octad.checkpoint import _paths

FORMATS = (COMPRESSED_TENSORS, "gptq", "awq")
EXPERT_PARTS = _paths.EXPERT_NAMINGS[0]

# The layers that servers join into one, under the name that they give it.
FUSED = {
    **_paths.FUSED,
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}


class _Kind(NamedTuple):
    """What a config says of a layer."""

    scheme: Scheme
    is_static: bool
    has_group_index: bool


class Writer:
    """One format. `layer` gives tensors under their full names, and `config` then describes them all."""

    method: str
    # Whether the format defines partial blocks at a matrix's edges.
    has_edge_blocks = False

    def __init__(self) -> None:
        self._layers: dict[_Kind, list[str]] = {}

    def quantize(self, weight: Tensor, format: Format) -> QTensor:
        """With scales of the type in which this format's readers hold them, so that they need not round."""
        return quantize(weight, format)

    def multiples(self, format: Format) -> tuple[int, int]:
        """What N and K must be multiples of, for the format's other readers."""
        return max(format.block[0], 1), max(format.block[1], 1)

    def layer(
        self, name: str, weight: QTensor, activations: Format | None, input_scale: Tensor | None = None
    ) -> dict[str, Tensor]:
        """`weight` is `[N, K]`. A bias is no part of this: it is stored as it is."""
        if weight.origin != (0, 0):
            refuse(self.method, name, "a matrix that starts at the edge of a block", f"the origin {weight.origin}")
        kind = _Kind(Scheme(weight.format, activations), input_scale is not None, weight.group_index is not None)
        self._layers.setdefault(kind, []).append(name)
        return {f"{name}.{key}": tensor for key, tensor in self._tensors(name, weight, input_scale).items()}

    def config(self, plain: Iterable[str]) -> dict[str, Any]:
        """`plain` names the linear layers that are not quantized, with the head and the routers."""
        return {"quant_method": self.method, **self._settings(sorted(set(plain)))}

    def _tensors(self, name: str, weight: QTensor, input_scale: Tensor | None) -> dict[str, Tensor]:
        raise NotImplementedError

    def _settings(self, plain: list[str]) -> dict[str, Any]:
        raise NotImplementedError


class _Blocks(Writer):
    """`fp8`, `blockwise_int8` and `mxfp8`: codes as they are, beside `weight_scale_inv`."""

    def __init__(self, format: Format) -> None:
        super().__init__()
        self._format = format
        self.method = "mxfp8" if format == "mxfp8" else "fp8" if format.element == "e4m3" else "blockwise_int8"
        self.has_edge_blocks = format != "mxfp8"

    def _tensors(self, name: str, weight: QTensor, input_scale: Tensor | None) -> dict[str, Tensor]:
        dtype = torch.uint8 if self.method == "mxfp8" else torch.float32
        return {"weight": weight.codes, "weight_scale_inv": weight.to(scale_layout="row", scale_dtype=dtype).scales}

    def _settings(self, plain: list[str]) -> dict[str, Any]:
        settings: dict[str, Any] = {"activation_scheme": "dynamic", "weight_block_size": list(self._format.block)}
        if self._format.element == "e4m3":
            settings["fmt"] = "e4m3"
        if has_e8m0_scales(self._format):
            settings["scale_fmt"] = "ue8m0"
        # transformers reads the first list, and SGLang's int8 reader only the second.
        return settings | {"modules_to_not_convert": plain, "ignored_layers": plain}


class _Fbgemm(Writer):
    """The one format that has a cap for activations."""

    method = "fbgemm_fp8"

    def __init__(self, amax_cap: float) -> None:
        super().__init__()
        self._amax_cap = amax_cap

    def _tensors(self, name: str, weight: QTensor, input_scale: Tensor | None) -> dict[str, Tensor]:
        return {"weight": weight.codes, "weight_scale": weight.scales.float()}

    def _settings(self, plain: list[str]) -> dict[str, Any]:
        return {"activation_scale_ub": self._amax_cap, "modules_to_not_convert": plain}


class _Words(Writer):
    """`gptq` and `awq`."""

    def __init__(self, method: str, format: Format) -> None:
        super().__init__()
        self.method, self._format = method, format
        # All readers take version 1, but it has no room for a zero point of 0, and GPTQModel trusts only its own.
        self._layout = "gptq_v2" if method == "gptq" and has_zeros(format) else method

    def quantize(self, weight: Tensor, format: Format) -> QTensor:
        return quantize(weight, format, scale_dtype=torch.float16)

    def multiples(self, format: Format) -> tuple[int, int]:
        # Readers size their tensors in whole runs of words.
        run = 8 if self.method == "awq" else 32
        return run, max(format.block[1], run)

    def _tensors(self, name: str, weight: QTensor, input_scale: Tensor | None) -> dict[str, Tensor]:
        return weight.to_checkpoint(self._layout)

    def _settings(self, plain: list[str]) -> dict[str, Any]:
        format = self._format
        # Servers match these patterns against the names of their own fused layers. GPTQModel reads no other list.
        skipped = sorted({*plain, *map(fused_name, plain)} - {"lm_head"})
        settings: dict[str, Any] = {"bits": format.bits, "group_size": format.block[1]}
        if skipped:
            settings["dynamic"] = {f"-:{re.escape(name)}$": {} for name in skipped}
        if self.method == "awq":
            return settings | {"zero_point": True, "version": "gemm", "modules_to_not_convert": plain}
        return settings | {
            "sym": not has_zeros(format),
            "desc_act": any(kind.has_group_index for kind in self._layers),
            "checkpoint_format": self._layout,
            "lm_head": any("lm_head" in names for names in self._layers.values()),
        }


class GptOssWriter(Writer):
    """`mxfp4`, which holds nothing but the stacked experts of gpt-oss."""

    method = "mxfp4"

    def stack(self, name: str, weight: QTensor) -> dict[str, Tensor]:
        """`name` ends in `gate_up_proj`, whose gate and up rows alternate, or `down_proj`. `weight` is `[E, N, K]`."""
        return self.matrices(name, (weight._matrix(expert) for expert in range(weight.shape[0])))

    def matrices(self, name: str, weights: Iterable[QTensor]) -> dict[str, Tensor]:
        """The same from one expert at a time."""
        blocks, scales = [], []
        for weight in weights:
            if weight.format != "mxfp4" or weight.shape[1] % weight.format.block[1] != 0:
                refuse(self.method, name, "mxfp4 in whole groups", weight)
            stored = weight.to_checkpoint(COMPRESSED_TENSORS)
            scales.append(stored["weight_scale"])
            blocks.append(stored["weight_packed"].unflatten(1, (scales[-1].shape[1], -1)))
        return {f"{name}_blocks": torch.stack(blocks), f"{name}_scales": torch.stack(scales)}

    def _tensors(self, name: str, weight: QTensor, input_scale: Tensor | None) -> dict[str, Tensor]:
        refuse(self.method, name, "stacked experts", "a linear layer")

    def _settings(self, plain: list[str]) -> dict[str, Any]:
        whole_parts = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"modules_to_not_convert": whole_parts}


class _CompressedTensors(Writer):
    method = COMPRESSED_TENSORS

    def quantize(self, weight: Tensor, format: Format) -> QTensor:
        is_float = format != "nvfp4" and not has_e8m0_scales(format)
        return quantize(weight, format, scale_dtype=weight.dtype if is_float else None)

    def layer(
        self, name: str, weight: QTensor, activations: Format | None, input_scale: Tensor | None = None
    ) -> dict[str, Tensor]:
        if weight.format.element == "e4m3fnuz" or (
            weight.format.element == "e2m1" and _layout_name(weight.format) is None
        ):
            refuse(self.method, name, "a format that checkpoints have", weight.format)
        # Such activations cannot be declared without their calibrated scale.
        if activations == "nvfp4" and input_scale is None:
            activations = None
        if has_e8m0_scales(weight.format) and weight.format not in ("mxfp4", "mxfp8"):
            weight = weight.to(format=str(weight.format).removesuffix(":e8m0"))
        tensors = super().layer(name, weight, activations, input_scale)
        if weight.format.element == "int8" and activations is None:
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": value for key, value in _bit_layouts.packed_codes(weight).items()}
        return tensors

    def _tensors(self, name: str, weight: QTensor, input_scale: Tensor | None) -> dict[str, Tensor]:
        tensors = weight.to_checkpoint(COMPRESSED_TENSORS)
        if weight.global_scale is not None:
            tensors["weight_global_scale"] = tensors["weight_global_scale"].unique()
            if tensors["weight_global_scale"].numel() != 1:
                refuse(self.method, name, "one global scale", "one for each row")
        if input_scale is not None and weight.format == "nvfp4":
            tensors["input_global_scale"] = input_scale.reshape(1).reciprocal()
        elif input_scale is not None:
            tensors["input_scale"] = input_scale.reshape(1)
        return tensors

    def _settings(self, plain: list[str]) -> dict[str, Any]:
        # A name beats a class, so the commonest kind needs no list.
        kinds = sorted(self._layers, key=lambda kind: -len(self._layers[kind]))
        groups = [_config_group(kind, self._layers[kind] if place else ["Linear"]) for place, kind in enumerate(kinds)]
        layouts = {group["format"] for group in groups}
        return {
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{place}": group for place, group in enumerate(groups)},
            "ignore": plain,
            "kv_cache_scheme": None,
        }


def writer_for(schemes: Iterable[Scheme], format: str | None = None, *, amax_cap: float | None = None) -> Writer:
    """The writer of the standard format for a model whose layers have `schemes`, or that of `format`."""
    distinct = set(schemes)
    only = next(iter(distinct)) if len(distinct) == 1 else None
    described = " and ".join(sorted(map(repr, distinct)))
    if format is not None:
        check_choice("quantize", "format", format, FORMATS)
    if amax_cap is not None:
        if only != Scheme("fp8") or format is not None:
            refuse("fbgemm_fp8", "scheme", "fp8 in all layers, to store a cap for activations", described)
        return _Fbgemm(amax_cap)
    if format in ("gptq", "awq"):
        is_integers = only is not None and holds_integers(only.weights) and only.weights.block[0] == 1
        if (
            only is None
            or only.activations is not None
            or not is_integers
            or (format == "awq" and only.weights.bits != 4)
        ):
            refuse(format, "scheme", "int4", described)
        return _Words(format, only.weights)
    if format is None and only is not None and _has_block_method(only):
        return _Blocks(only.weights)
    return _CompressedTensors()


def fused_name(name: str) -> str:
    """That of the layer which a server makes of this one and its siblings; `name` if it has none."""
    parent, dot, last = name.rpartition(".")
    return parent + dot + next((fused for fused, parts in FUSED.items() if last in parts), last)


def _has_block_method(scheme: Scheme) -> bool:
    weights = scheme.weights
    rows, cols = weights.block
    scale = ":e8m0" if has_e8m0_scales(weights) else ""
    is_blocks = rows > 1 and (weights.element == "e4m3" or (weights.element == "int8" and not scale))
    return scheme == Scheme("mxfp8") or (
        is_blocks and scheme.activations == Format(f"{weights.element}:1x{cols}{scale}")
    )


def _layout_name(weights: Format) -> str | None:
    """compressed-tensors' name for a format that has a layout of its own."""
    names = {"mxfp4": "mxfp4-pack-quantized", "nvfp4": "nvfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}
    return names.get(str(weights))


def _config_group(kind: _Kind, targets: list[str]) -> dict[str, Any]:
    weights, activations = kind.scheme.weights, kind.scheme.activations
    if holds_integers(weights):
        layout = "int-quantized" if weights.element == "int8" and activations is not None else "pack-quantized"
    else:
        layout = _layout_name(weights) or ("naive-quantized" if activations is None else "float-quantized")
    inputs = None
    if activations is not None:
        inputs = _arguments(activations, "token") | {
            "dynamic": "local" if activations == "nvfp4" else not kind.is_static
        }
    return {
        "targets": targets,
        "format": layout,
        "weights": _arguments(weights, "channel")
        | {"dynamic": False, "actorder": "group" if kind.has_group_index else None},
        "input_activations": inputs,
        "output_activations": None,
    }


def _arguments(format: Format, per_row: str) -> dict[str, Any]:
    rows, cols = format.block
    arguments: dict[str, Any] = {
        "type": "int" if holds_integers(format) else "float",
        "num_bits": format.bits,
        "symmetric": not has_zeros(format),
    }
    if cols < 0:
        return arguments | {"strategy": "tensor" if rows < 0 else per_row}
    if rows > 1:
        return arguments | {"strategy": "block", "block_structure": [rows, cols]}
    if _layout_name(format):
        arguments["scale_dtype"] = str(torch.float8_e4m3fn if format == "nvfp4" else torch.uint8)
    return arguments | {"strategy": "tensor_group" if format == "nvfp4" else "group", "group_size": cols}
