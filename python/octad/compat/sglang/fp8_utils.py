"""`sglang.srt.layers.quantization.fp8_utils`: weight preparation and linear functions."""

from octad.compat.sglang._conversions import (
    block_quant_dequant,
    block_quant_to_tensor_quant,
    channel_quant_to_tensor_quant,
    input_to_float8,
    normalize_e4m3fn_to_e4m3fnuz,
)
from octad.compat.sglang._linears import (
    apply_fp8_linear,
    cutlass_fp8_supported,
    deepgemm_w8a8_block_fp8_linear_with_fallback,
    dispatch_w8a8_block_fp8_linear,
    dispatch_w8a8_mxfp8_linear,
    triton_mxfp8_blockscaled_linear,
    triton_w8a8_block_fp8_linear,
)
from octad.compat.sglang._ue8m0 import (
    ceil_to_ue8m0,
    dequant_mxfp4,
    inverse_transform_scale_ue8m0,
    mxfp8_group_quantize,
    per_block_cast_to_fp8,
    quant_weight_ue8m0,
    quantize_block_fp8_weight_to_mxfp4,
    requant_block_scale_ue8m0_for_deepgemm,
    requant_weight_ue8m0,
    requant_weight_ue8m0_inplace,
    transform_scale_ue8m0,
    transform_scale_ue8m0_inplace,
)
from octad.compat.sglang.sgl_kernel import bmm_fp8

__all__ = [
    "_requant_weight_ue8m0",
    "_transform_scale_ue8m0",
    "apply_fp8_linear",
    "block_quant_dequant",
    "block_quant_to_tensor_quant",
    "bmm_fp8",
    "ceil_to_ue8m0",
    "channel_quant_to_tensor_quant",
    "cutlass_fp8_supported",
    "cutlass_w8a8_block_fp8_linear_with_fallback",
    "deepgemm_w8a8_block_fp8_linear_with_fallback",
    "dequant_mxfp4",
    "dispatch_w8a8_block_fp8_linear",
    "dispatch_w8a8_mxfp8_linear",
    "flashinfer_deepgemm_w8a8_block_fp8_linear_with_fallback",
    "flashinfer_gemm_w8a8_block_fp8_linear",
    "flashinfer_gemm_w8a8_block_fp8_linear_with_fallback",
    "input_to_float8",
    "inverse_transform_scale_ue8m0",
    "mxfp8_group_quantize",
    "normalize_e4m3fn_to_e4m3fnuz",
    "per_block_cast_to_fp8",
    "quant_weight_ue8m0",
    "quantize_block_fp8_weight_to_mxfp4",
    "requant_block_scale_ue8m0_for_deepgemm",
    "requant_weight_ue8m0",
    "requant_weight_ue8m0_inplace",
    "transform_scale_ue8m0",
    "transform_scale_ue8m0_inplace",
    "triton_mxfp8_blockscaled_linear",
    "triton_w8a8_block_fp8_linear",
]

cutlass_w8a8_block_fp8_linear_with_fallback = deepgemm_w8a8_block_fp8_linear_with_fallback
flashinfer_deepgemm_w8a8_block_fp8_linear_with_fallback = triton_w8a8_block_fp8_linear
flashinfer_gemm_w8a8_block_fp8_linear_with_fallback = triton_w8a8_block_fp8_linear

# The spellings of 0.4.9 and 0.5.4.
flashinfer_gemm_w8a8_block_fp8_linear = triton_w8a8_block_fp8_linear
_requant_weight_ue8m0 = requant_weight_ue8m0
_transform_scale_ue8m0 = transform_scale_ue8m0
