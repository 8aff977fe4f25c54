"""The `sgl_kernel` package, and the CPU operators that upstream calls as `torch.ops.sgl_kernel.*`."""

from octad.compat.sglang.sgl_kernel._norms import fused_add_rmsnorm, fused_add_rmsnorm_cpu, rmsnorm, rmsnorm_cpu
from octad.compat.sglang.sgl_kernel._products import fp8_blockwise_scaled_mm, fp8_scaled_mm, int8_scaled_mm
from octad.compat.sglang.sgl_kernel._quantizers import (
    sgl_per_tensor_quant_fp8,
    sgl_per_token_group_quant_8bit,
    sgl_per_token_quant_fp8,
)

__all__ = [
    "fp8_blockwise_scaled_mm",
    "fp8_scaled_mm",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_cpu",
    "int8_scaled_mm",
    "rmsnorm",
    "rmsnorm_cpu",
    "sgl_per_tensor_quant_fp8",
    "sgl_per_token_group_quant_8bit",
    "sgl_per_token_group_quant_fp8",
    "sgl_per_token_group_quant_int8",
    "sgl_per_token_quant_fp8",
]

sgl_per_token_group_quant_fp8 = sgl_per_token_group_quant_int8 = sgl_per_token_group_quant_8bit
