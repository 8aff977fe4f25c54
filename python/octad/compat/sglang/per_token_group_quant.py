"""`sglang.kernels.ops.quantization.per_token_group_quant` of 0.5.18."""

import torch
from torch import Tensor

from octad._layout import WORD_COLS, ceil_div
from octad.compat.sglang._errors import fail, refuses_with, require_dtype, require_multiple
from octad.compat.sglang._group_quantizers import create_per_token_group_quant_fp8_output_scale
from octad.compat.sglang._groups import quantize_groups_into
from octad.compat.sglang._operands import FP8

__all__ = ["per_token_group_quant"]

_quantize_into = refuses_with(RuntimeError)(quantize_groups_into)


def per_token_group_quant(
    input: Tensor,
    output_q: Tensor | None = None,
    output_s: Tensor | None = None,
    group_size: int = 128,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Tensor | None = None,
    expected_m: int | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantizes groups into the given buffers, or new ones. UE8M0 scales are always packed. `expected_m` is a hint."""
    cols = input.shape[-1] // 2 if fuse_silu_and_mul else input.shape[-1]
    require_multiple("the last dimension of the codes", cols, group_size, RuntimeError)
    if output_q is None and output_s is None:
        output_q = input.new_empty((*input.shape[:-1], cols), dtype=FP8 if out_dtype is None else out_dtype)
        if scale_ue8m0 and not column_major_scales:
            output_s = input.new_empty((*input.shape[:-1], ceil_div(cols // group_size, WORD_COLS)), dtype=torch.int32)
        else:
            output_s = create_per_token_group_quant_fp8_output_scale(
                output_q.shape, input.device, group_size, column_major_scales, column_major_scales, scale_ue8m0
            )
    if output_q is None or output_s is None:
        fail("output_q and output_s", "both or neither", "one")
    require_dtype("output_q", output_q.dtype, (FP8, torch.int8) if out_dtype is None else (out_dtype,))
    require_dtype("output_s", output_s.dtype, (torch.int32 if scale_ue8m0 else torch.float32,), ValueError)
    _quantize_into(input, output_q, output_s, group_size, is_fused=fuse_silu_and_mul, masked_m=masked_m)
    return output_q, output_s
