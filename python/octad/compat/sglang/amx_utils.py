"""`sglang.srt.layers.amx_utils`: preparing a module for the CPU operators of `sgl_kernel`, which need no AMX here."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from octad.compat.sglang._errors import fail
from octad.compat.sglang.sgl_kernel._cpu import PACKED_DTYPES, PANEL_COLS, PANEL_ROWS, convert_weight_packed
from octad.compat.sglang.sgl_kernel._cpu_experts import CPUQuantMethod

__all__ = [
    "CPUQuantMethod",
    "PackWeightMethod",
    "_amx_process_weight_after_loading",
    "amx_process_weight_after_loading",
    "dim_is_supported",
    "dtype_is_supported",
]

_logger = logging.getLogger(__name__)

_Transposes = Sequence[Sequence[int] | None] | None


def dim_is_supported(weight: Tensor) -> bool:
    """Whether `convert_weight_packed` takes its shape."""
    if weight.dim() not in (2, 3) or weight.shape[-1] % PANEL_COLS != 0:
        return False
    rows, unit = weight.shape[-2], 2 * PANEL_ROWS if weight.dtype == torch.int8 else PANEL_ROWS
    return rows % unit == 0 or (weight.dim() == 2 and rows < PANEL_ROWS)


def dtype_is_supported(weight: Tensor) -> bool:
    """Whether `convert_weight_packed` takes its dtype."""
    return weight.dtype in PACKED_DTYPES


def amx_process_weight_after_loading(weight: Tensor, is_conv: bool = False) -> Tensor:
    """Packs a weight that is on the CPU, and gives any other back."""
    if is_conv:
        fail("is_conv", "False, since octad has no convolutions", is_conv, NotImplementedError)
    return convert_weight_packed(weight.contiguous()) if weight.device.type == "cpu" else weight


def _amx_process_weight_after_loading(
    module: torch.nn.Module,
    weight_names: Sequence[str],
    transpose_dims: _Transposes = None,
    qweight_packed_method: str | None = None,
) -> None:
    """Packs the named parameters, widens the bias and sets `use_intel_amx_backend`; or warns, and packs none."""
    if qweight_packed_method is not None:
        fail("qweight_packed_method", "None", repr(qweight_packed_method), NotImplementedError)
    if transpose_dims and len(transpose_dims) != len(weight_names):
        fail("transpose_dims", f"{len(weight_names)} entries, one for each weight", len(transpose_dims))
    originals: list[Tensor] = [getattr(module, name) for name in weight_names]
    devices = {weight.device for weight in originals}
    if len(devices) != 1:
        fail("weight_names", "weights on one device", sorted(map(str, devices)))
    swaps = transpose_dims or [None] * len(originals)
    weights = [weight.transpose(*dims) if dims else weight for weight, dims in zip(originals, swaps, strict=True)]

    unfit = [
        f"{name} ({weight.dtype}, shape {list(weight.shape)})"
        for name, weight in zip(weight_names, weights, strict=True)
        if not (dim_is_supported(weight) and dtype_is_supported(weight))
    ]
    is_packed = not unfit and devices.pop().type == "cpu"
    module.use_intel_amx_backend = is_packed  # type: ignore[assignment]
    if unfit:
        _logger.warning("Unsupported shape or dtype for packing in %s: %s", type(module).__name__, ", ".join(unfit))
        return
    for name, original, weight in zip(weight_names, originals, weights, strict=True):
        packed = torch.nn.Parameter(amx_process_weight_after_loading(weight), requires_grad=False)
        vars(packed).update(vars(original))  # Loaders keep their settings there.
        setattr(module, name, packed)
    bias = getattr(module, "bias", None)
    if is_packed and bias is not None:
        module.bias = torch.nn.Parameter(bias.detach().float(), requires_grad=False)


class PackWeightMethod:
    """Calls `_amx_process_weight_after_loading` where a loader expects a quantization method."""

    def __init__(self, weight_names: Sequence[str], transpose_dims: _Transposes = None) -> None:
        self.weight_names = weight_names
        self.transpose_dims = transpose_dims

    def process_weights_after_loading(self, module: torch.nn.Module) -> None:
        _amx_process_weight_after_loading(module, self.weight_names, self.transpose_dims)
