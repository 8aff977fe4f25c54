"""`sglang.srt.layers.quantization.fp8_kernel`, which is `sglang.kernels.ops.quantization.fp8_kernel` in 0.5.18."""

import torch

from octad.compat.sglang._group_quantizers import (
    create_per_token_group_quant_fp8_output_scale,
    per_token_group_quant_8bit,
    per_token_group_quant_fp8,
    sglang_per_token_group_quant_8bit,
    sglang_per_token_group_quant_fp8,
    sglang_per_token_group_quant_fp8_row_padded,
    sglang_per_token_group_quant_fp8_ue8m0,
)
from octad.compat.sglang._products import (
    deep_gemm_fp8_fp8_bf16_nt,
    deep_gemm_mxfp8_fp8_bf16_nt,
    is_weak_contiguous,
    mxfp8_block_scaled_matmul_triton,
    prepare_block_fp8_matmul_inputs,
    triton_scaled_mm,
    w8a8_block_fp8_matmul,
    w8a8_block_fp8_matmul_deepgemm,
    w8a8_mxfp8_matmul_deepgemm,
)
from octad.compat.sglang._row_quantizers import (
    per_group_transpose,
    per_tensor_quant_mla_fp8,
    per_token_group_quant_fp8_hopper_moe_mn_major,
    per_token_group_quant_mla_deep_gemm_masked_fp8,
    scaled_fp8_quant,
    sglang_per_token_quant_fp8,
    static_quant_fp8,
)
from octad.compat.sglang.per_token_group_quant import per_token_group_quant
from octad.compat.sglang.sgl_kernel import (
    sgl_per_tensor_quant_fp8,
    sgl_per_token_group_quant_8bit,
    sgl_per_token_quant_fp8,
)

__all__ = [
    "create_per_token_group_quant_fp8_output_scale",
    "deep_gemm_fp8_fp8_bf16_nt",
    "deep_gemm_mxfp8_fp8_bf16_nt",
    "enable_sgl_per_token_group_quant_8bit",
    "fp8_dtype",
    "fp8_max",
    "fp8_min",
    "get_w8a8_block_fp8_configs",
    "get_w8a8_channelwise_fp8_config",
    "get_w8a8_channelwise_fp8_configs",
    "is_fp8_fnuz",
    "is_weak_contiguous",
    "mxfp8_block_scaled_matmul_triton",
    "per_group_transpose",
    "per_tensor_quant_mla_fp8",
    "per_token_group_quant",
    "per_token_group_quant_8bit",
    "per_token_group_quant_fp8",
    "per_token_group_quant_fp8_hopper_moe_mn_major",
    "per_token_group_quant_mla_deep_gemm_masked_fp8",
    "prepare_block_fp8_matmul_inputs",
    "scaled_fp8_quant",
    "sgl_per_tensor_quant_fp8",
    "sgl_per_token_group_quant_8bit",
    "sgl_per_token_quant_fp8",
    "sglang_per_token_group_quant_8bit",
    "sglang_per_token_group_quant_fp8",
    "sglang_per_token_group_quant_fp8_row_padded",
    "sglang_per_token_group_quant_fp8_ue8m0",
    "sglang_per_token_quant_fp8",
    "static_quant_fp8",
    "triton_scaled_mm",
    "w8a8_block_fp8_matmul",
    "w8a8_block_fp8_matmul_deepgemm",
    "w8a8_block_fp8_matmul_triton",
    "w8a8_mxfp8_matmul_deepgemm",
]

fp8_dtype = torch.float8_e4m3fn
fp8_max = torch.finfo(fp8_dtype).max
fp8_min = -fp8_max
enable_sgl_per_token_group_quant_8bit = True

w8a8_block_fp8_matmul_triton = w8a8_block_fp8_matmul


def is_fp8_fnuz() -> bool:
    """Upstream's FP8 is e4m3fnuz only on AMD GPUs, which octad does not run on."""
    return fp8_dtype == torch.float8_e4m3fnuz


def get_w8a8_block_fp8_configs(N: int, K: int, block_n: int, block_k: int) -> None:
    """None, upstream's answer where it has no tuning file: octad picks its tiles from a cost model."""


def get_w8a8_channelwise_fp8_configs(N: int, K: int) -> None:
    """None, as `get_w8a8_block_fp8_configs`."""


def get_w8a8_channelwise_fp8_config(N: int, K: int, M: int) -> None:
    """None, as `get_w8a8_block_fp8_configs`."""
