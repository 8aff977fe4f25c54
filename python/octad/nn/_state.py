"""A layer's weights as checkpoints name and shape them."""

from typing import Any

import torch
from torch import Tensor

from octad._format import Format, has_e8m0_scales
from octad._qtensor import QTensor

INPUT_SCALE_KEY = "input_scale"


def keys_of(prefix: str, format: Format) -> tuple[str, str]:
    """Those of the codes and of the scales, which multiply under either name."""
    return f"{prefix}weight", f"{prefix}weight_scale" if format.block[1] < 0 else f"{prefix}weight_scale_inv"


def stored(weight: QTensor) -> tuple[Tensor, Tensor]:
    scales = weight.to(scale_dtype=torch.uint8).scales if has_e8m0_scales(weight.format) else weight.scales
    return weight.codes, scales.view(1) if weight.format.block[0] < 0 else scales


def restored(codes: Any, scales: Any, format: Format) -> QTensor:
    """Checkpoints may leave out the last dimension of scales per row."""
    if format.block == (1, -1) and isinstance(scales, Tensor) and scales.dim() == 1:
        scales = scales[:, None]
    return QTensor.from_codes(codes, scales, format)
