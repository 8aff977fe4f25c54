"""A bad argument raises the type that upstream raises, and the message names it."""

import pytest
import torch

from octad.compat.sglang import deep_gemm_wrapper, fp8_kernel, fp8_utils, int8_kernel, layernorm, sgl_kernel, utils
from octad.compat.sglang.scalar_type import scalar_types

BF16, FP8, BLOCK = torch.bfloat16, torch.float8_e4m3fn, [128, 128]
X, CODES = torch.ones(4, 256, dtype=BF16), torch.ones(4, 256).to(FP8)
W, SCALES, W_SCALES = torch.ones(128, 256).to(FP8), torch.ones(4, 2), torch.ones(1, 2)
ROWS, COLS = torch.ones(4), torch.ones(128)

ASSERTIONS = {
    "last dimension of x: expected a size divisible by 96": lambda: fp8_kernel.per_token_group_quant_fp8(X, 96),
    "x: expected a contiguous tensor": lambda: fp8_kernel.sglang_per_token_group_quant_fp8(X[:, :128], 128),
    "scale_tma_aligned: expected True": lambda: fp8_kernel.sglang_per_token_group_quant_fp8(
        X, 128, 1, True, False, True
    ),
    "column_major_scales: expected True": lambda: fp8_kernel.per_token_group_quant_8bit(X, 128, FP8, scale_ue8m0=True),
    "beside fuse_silu_and_mul": lambda: fp8_kernel.per_token_group_quant_8bit(X, 128, FP8, fuse_silu_and_mul=True),
    "none of them for int8": lambda: fp8_kernel.sglang_per_token_group_quant_8bit(X, 128, torch.int8, 1e-10, True),
    "input: expected 2 dimensions": lambda: fp8_kernel.scaled_fp8_quant(X[None]),
    "scale: expected one element": lambda: fp8_kernel.scaled_fp8_quant(X, ROWS),
    "x_s: expected one element": lambda: fp8_kernel.static_quant_fp8(X, ROWS),
    r"x_s_out: expected shape \[1\]": lambda: fp8_kernel.per_tensor_quant_mla_fp8(X[None], ROWS),
    "strides": lambda: int8_kernel.per_token_quant_int8(X.T),
    r"a.scales: expected shape \[4, 2\]": lambda: fp8_kernel.w8a8_block_fp8_matmul(CODES, W, W_SCALES, W_SCALES, BLOCK),
    r"Bs: expected shape \[1, 2\]": lambda: fp8_kernel.prepare_block_fp8_matmul_inputs(CODES, W, SCALES, SCALES, BLOCK),
    "block_size: expected two": lambda: int8_kernel.w8a8_block_int8_matmul(CODES, W, SCALES, W_SCALES, [128]),
    "output_dtype: expected torch.bfloat16": lambda: fp8_kernel.w8a8_block_fp8_matmul_deepgemm(
        CODES, W, SCALES, W_SCALES, BLOCK, torch.half
    ),
    "input: expected a matrix that is not empty": lambda: fp8_kernel.triton_scaled_mm(CODES[:0], W.T, ROWS, COLS, BF16),
    "scale_b: expected torch.float32": lambda: fp8_kernel.triton_scaled_mm(CODES, W.T, ROWS, COLS.half(), BF16),
    "input_scale: expected None": lambda: fp8_utils.triton_w8a8_block_fp8_linear(X, W, BLOCK, W_SCALES, SCALES),
    "weight_block_size: expected": lambda: fp8_utils.quant_weight_ue8m0(X, [64, 128]),
    "weight_dequant: expected torch.bfloat16": lambda: fp8_utils.quant_weight_ue8m0(X.half(), BLOCK),
    "weight: expected a torch.nn.Parameter": lambda: fp8_utils.requant_weight_ue8m0_inplace(W, W_SCALES, BLOCK),
    "same scales in each 128 rows": lambda: fp8_utils.inverse_transform_scale_ue8m0(
        torch.arange(128).int()[:, None], 128
    ),
    "num_bits: expected a divisor of 32": lambda: utils.get_pack_factor(3),
    "codes from 0 to 15, got 16": lambda: utils.pack_cols(torch.full((1, 8), 16), 4, 1, 8),
    "codes from 0 to 15, got -1": lambda: utils.pack_rows(torch.full((8, 1), -1), 4, 8, 1),
    "quant_type: expected an unsigned type": lambda: utils.quantize_weights(X, scalar_types.int4, 2, True),
    "quant_type: expected an integer type": lambda: utils.quantize_weights(X, scalar_types.float16, 2),
    "group_size: expected one of": lambda: utils.gptq_quantize_weights(X, scalar_types.uint4b8, 2, False),
}

RUNTIME_ERRORS = {
    "x: expected dtype float32, float16 or bfloat16": lambda: fp8_kernel.sglang_per_token_quant_fp8(X.double()),
    "x: expected 2 dimensions for column-major": lambda: fp8_kernel.sglang_per_token_group_quant_fp8(
        X[None], 128, 1, True
    ),
    "fp8_min and fp8_max: expected": lambda: sgl_kernel.sgl_per_token_group_quant_8bit(X, CODES, SCALES, 128, 1, -1, 1),
    "mat_b: expected a column-major matrix": lambda: sgl_kernel.fp8_scaled_mm(
        CODES, W.T.contiguous(), ROWS, COLS, BF16
    ),
    "scales_b: expected 128 elements": lambda: sgl_kernel.fp8_scaled_mm(CODES, W.T, ROWS, ROWS, BF16),
    "mat_a: expected torch.int8": lambda: sgl_kernel.int8_scaled_mm(CODES, W.T, ROWS, COLS, BF16),
    r"out: expected shape \[4, 128\]": lambda: deep_gemm_wrapper.gemm_nt_f8f8bf16((CODES, SCALES), (W, W_SCALES), X),
    "rows of weight: expected a size divisible by 32": lambda: sgl_kernel.convert_weight_packed(
        W[:48].view(torch.int8)
    ),
    "bias: expected torch.float32": lambda: sgl_kernel.fp8_scaled_mm_cpu(
        X, W, W_SCALES, BLOCK, COLS.half(), BF16, True
    ),
    "block_size: expected a multiple of 32": lambda: sgl_kernel.fp8_scaled_mm_cpu(
        X, W, SCALES, [1, 128], None, BF16, True
    ),
    r"weight: expected shape \[256\]": lambda: sgl_kernel.rmsnorm(X, COLS),
}

OTHERS = [
    (NotImplementedError, "As: expected", lambda: fp8_kernel.w8a8_block_fp8_matmul(CODES, W, X, W_SCALES, BLOCK)),
    (ValueError, "output_dtype: expected", lambda: fp8_kernel.mxfp8_block_scaled_matmul_triton(CODES, X, W, X, FP8)),
    (
        ValueError,
        "output_s: expected torch.int32",
        lambda: fp8_kernel.per_token_group_quant(X, CODES, SCALES, 128, True),
    ),
    (ValueError, "hidden_size of 128", lambda: layernorm.RMSNorm(128)(X)),
]

CASES = [
    *((AssertionError, *case) for case in ASSERTIONS.items()),
    *((RuntimeError, *case) for case in RUNTIME_ERRORS.items()),
    *OTHERS,
]


@pytest.mark.parametrize(("kind", "message", "call"), CASES, ids=[message for _, message, _ in CASES])
def test_a_bad_argument_raises_upstreams_type(kind, message, call):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert caught.type is kind
