"""The products that upstream takes from CUTLASS and cuBLAS, with its limits on their operands."""

import torch
from torch import Tensor

import octad
from octad.compat.sglang._errors import (
    HALF_DTYPES,
    fail,
    refuses_with,
    require_dtype,
    require_multiple,
    require_one_element,
    require_rank,
)
from octad.compat.sglang._operands import FP8, in_blocks, in_rows, under_one_scale


def _check_operands(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, dtype: torch.dtype, out_dtype: torch.dtype
) -> None:
    for name, matrix, along_k, order in (("mat_a", mat_a, 1, "row-major"), ("mat_b", mat_b, 0, "column-major")):
        require_rank(name, matrix, 2, RuntimeError)
        require_dtype(name, matrix.dtype, (dtype,), RuntimeError)
        if matrix.stride(along_k) != 1:
            fail(name, f"a {order} matrix", f"strides {list(matrix.stride())}", RuntimeError)
    require_multiple("the rows of mat_b", mat_b.shape[0], 16, RuntimeError)
    require_multiple("the columns of mat_b", mat_b.shape[1], 8, RuntimeError)
    require_dtype("scales_a", scales_a.dtype, (torch.float32,), RuntimeError)
    require_dtype("scales_b", scales_b.dtype, (torch.float32,), RuntimeError)
    require_dtype("out_dtype", out_dtype, HALF_DTYPES, RuntimeError)


def _scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None
) -> Tensor:
    if scales_b.numel() != mat_b.shape[1]:
        fail("scales_b", f"{mat_b.shape[1]} elements", scales_b.numel(), RuntimeError)
    if bias is not None:
        require_dtype("bias", bias.dtype, (out_dtype,), RuntimeError)
    return octad.matmul(in_rows(mat_a, scales_a), in_rows(mat_b.T, scales_b), bias, out_dtype=out_dtype)


@refuses_with(RuntimeError)
def int8_scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """`mat_a @ mat_b + bias` under a scale for each row and each column of the result."""
    _check_operands(mat_a, mat_b, scales_a, scales_b, torch.int8, out_dtype)
    if scales_a.numel() != mat_a.shape[0]:
        fail("scales_a", f"{mat_a.shape[0]} elements", scales_a.numel(), RuntimeError)
    return _scaled_mm(mat_a, mat_b, scales_a, scales_b, out_dtype, bias)


@refuses_with(RuntimeError)
def fp8_scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """As `int8_scaled_mm`. One scale may also serve all rows."""
    _check_operands(mat_a, mat_b, scales_a, scales_b, FP8, out_dtype)
    return _scaled_mm(mat_a, mat_b, scales_a, scales_b, out_dtype, bias)


@refuses_with(RuntimeError)
def fp8_blockwise_scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """`mat_a @ mat_b` under scales `[M, K / 128]` and `[K / 128, N / 128]`."""
    _check_operands(mat_a, mat_b, scales_a, scales_b, FP8, out_dtype)
    require_rank("scales_b", scales_b, 2, RuntimeError)
    a, w = in_blocks(mat_a, scales_a, 1, 128), in_blocks(mat_b.T, scales_b.T, 128, 128)
    return octad.matmul(a, w, out_dtype=out_dtype)


@refuses_with(RuntimeError)
def bmm_fp8(
    A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """`[batch, M, K]` by `[batch, K, N]`, each under one scale."""
    for name, codes, scale in (("A", A, A_scale), ("B", B, B_scale)):
        require_rank(name, codes, 3, RuntimeError)
        require_dtype(name, codes.dtype, (FP8,), RuntimeError)
        require_one_element(f"{name}_scale", scale, RuntimeError)
    rows = A.new_full(A.shape[:1], A.shape[1], dtype=torch.int32)
    a, w = under_one_scale(A, A_scale), under_one_scale(B.mT, B_scale)
    return octad.grouped_matmul(a, w, row_counts=rows, out_dtype=dtype if out is None else None, out=out)
