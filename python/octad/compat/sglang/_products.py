"""The products of `fp8_kernel`. Tile sizes, warps and stages tune upstream's kernels; octad plans its own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import octad
from octad import QTensor
from octad._layout import WORD_COLS, ceil_div
from octad._native import FLOAT_DTYPES
from octad.compat.sglang import deep_gemm_wrapper
from octad.compat.sglang._errors import (
    fail,
    refuses_with,
    require_contiguous,
    require_dtype,
    require_rank,
    require_shape,
)
from octad.compat.sglang._operands import block_extents, in_blocks, in_rows


def _block_operands(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: Sequence[int]) -> tuple[QTensor, QTensor]:
    block_n, block_k = block_extents(block_size)
    require_contiguous("A", A)
    require_contiguous("B", B)
    return in_blocks(A, As, 1, block_k), in_blocks(B, Bs, block_n, block_k)


def _check_scale_dtypes(As: Tensor, Bs: Tensor) -> None:
    require_dtype("As", As.dtype, (torch.float32, torch.int32), NotImplementedError)
    require_dtype("Bs", Bs.dtype, (torch.float32, torch.int32), NotImplementedError)


def prepare_block_fp8_matmul_inputs(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: Sequence[int], output_dtype: torch.dtype = torch.float16
) -> tuple[int, int, int, Tensor]:
    """Checks the operands, and returns M, N, K and an uninitialised result."""
    block_n, block_k = block_extents(block_size)
    require_contiguous("A", A)
    require_contiguous("B", B)
    require_rank("B", B, 2)
    _check_scale_dtypes(As, Bs)
    leading, (n, k) = A.shape[:-1], B.shape
    groups = ceil_div(k, block_k)
    words = ceil_div(groups, WORD_COLS)
    require_shape("A", A, (*leading, k))
    require_shape("As", As, (*leading, words if As.dtype == torch.int32 else groups))
    require_shape("Bs", Bs, (n, words) if Bs.dtype == torch.int32 else (ceil_div(n, block_n), groups))
    return math.prod(leading), n, k, A.new_empty((*leading, n), dtype=output_dtype)


@refuses_with(AssertionError)
def w8a8_block_fp8_matmul(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: Sequence[int], output_dtype: torch.dtype = torch.float16
) -> Tensor:
    """`A @ B.T` under scales for groups of `A` and blocks of `B`: float32, or packed UE8M0."""
    _check_scale_dtypes(As, Bs)
    return octad.matmul(*_block_operands(A, B, As, Bs, block_size), out_dtype=output_dtype)


def w8a8_block_fp8_matmul_deepgemm(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: Sequence[int], output_dtype: torch.dtype
) -> Tensor:
    """`w8a8_block_fp8_matmul` with a bfloat16 result."""
    require_dtype("output_dtype", output_dtype, (torch.bfloat16,))
    return w8a8_block_fp8_matmul(A, B, As, Bs, block_size, output_dtype)


@refuses_with(AssertionError)
def w8a8_block_int8_matmul(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: Sequence[int], output_dtype: torch.dtype = torch.float16
) -> Tensor:
    """`A @ B.T` under scales for groups of `A` and blocks of `B`. The sum over a block is exact."""
    return octad.matmul(*_block_operands(A, B, As, Bs, block_size), out_dtype=output_dtype)


def deep_gemm_fp8_fp8_bf16_nt(A: Tensor, As: Tensor, B: Tensor, Bs: Tensor, C: Tensor) -> None:
    """Writes the product in blocks of 128 to `C`."""
    deep_gemm_wrapper.gemm_nt_f8f8bf16((A, As), (B, Bs), C)


def deep_gemm_mxfp8_fp8_bf16_nt(A: Tensor, As: Tensor, B: Tensor, Bs: Tensor, C: Tensor) -> None:
    """Writes the product in groups of 32 to `C`."""
    deep_gemm_wrapper.gemm_nt_mxfp8_f8f8bf16((A, As), (B, Bs), C)


@refuses_with(AssertionError)
def w8a8_mxfp8_matmul_deepgemm(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, output_dtype: torch.dtype) -> Tensor:
    """`A @ B.T` under a scale for each 32 elements of a row: float32, UE8M0 bytes, or those packed."""
    require_dtype("output_dtype", output_dtype, (torch.bfloat16,))
    return octad.matmul(*_block_operands(A, B, As, Bs, (1, 32)), out_dtype=output_dtype)


def mxfp8_block_scaled_matmul_triton(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    output_dtype: torch.dtype,
    *,
    block_m: int = 128,
    block_n: int = 256,
    block_k: int = 128,
    num_stages: int = 4,
) -> Tensor:
    """`a @ b.T` under swizzled scales `[1, row tiles, K / 128, 2, 256]`."""
    require_dtype("output_dtype", output_dtype, FLOAT_DTYPES, ValueError)
    return _multiply_swizzled(a, a_scale, b, b_scale, output_dtype)


@refuses_with(AssertionError)
def _multiply_swizzled(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    require_rank("a_scale", a_scale, 5)
    require_rank("b_scale", b_scale, 5)
    left = QTensor.from_codes(a, a_scale.flatten(3).flatten(0, 1), "mxfp8", scale_layout="swizzled")
    right = QTensor.from_codes(b, b_scale.flatten(3).flatten(0, 1), "mxfp8", scale_layout="swizzled")
    return octad.matmul(left, right, out_dtype=dtype)


def is_weak_contiguous(x: Tensor) -> bool:
    """Whether a matrix is stored by rows or by columns, perhaps with gaps between them."""
    (rows, cols), (down, across) = x.shape, x.stride()
    return (across == 1 and down >= max(cols, 1)) or (down == 1 and across >= max(rows, 1))


@refuses_with(AssertionError)
def triton_scaled_mm(
    input: Tensor,
    weight: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    block_size_m: int = 32,
    block_size_n: int = 32,
    block_size_k: int = 32,
    use_heuristic: bool = True,
    num_warps: int | None = None,
    num_stages: int | None = None,
) -> Tensor:
    """`input @ weight + bias` under one scale for each operand, or one for each row and column of the result."""
    for name, matrix in (("input", input), ("weight", weight)):
        require_rank(name, matrix, 2)
        if matrix.numel() == 0 or not is_weak_contiguous(matrix):
            expected = "a matrix that is not empty and is stored by rows or columns"
            fail(name, expected, f"shape {list(matrix.shape)} with strides {list(matrix.stride())}")
    require_dtype("weight", weight.dtype, (input.dtype,))
    require_dtype("scale_b", scale_b.dtype, (scale_a.dtype,))
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        if scale.dim() > 2 or (scale.dim() == 2 and 1 not in scale.shape):
            fail(name, "a vector", f"shape {list(scale.shape)}")
    return octad.matmul(in_rows(input, scale_a), in_rows(weight.T, scale_b), bias, out_dtype=out_dtype)
