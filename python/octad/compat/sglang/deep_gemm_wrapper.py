"""`sglang.srt.layers.deep_gemm_wrapper`: dense and grouped products of `(codes, scales)` pairs, written to `out`.

Scales are float32 at any strides, or packed UE8M0. Nothing is compiled, so there is nothing to warm up or configure.
"""

import torch
from torch import Tensor

import octad
from octad import QTensor
from octad.compat.sglang._errors import fail, refuses_with, require_dtype, require_rank
from octad.compat.sglang._operands import FP8, bare_scales, block_extents, in_blocks

__all__ = [
    "DEEPGEMM_BLACKWELL",
    "DEEPGEMM_NEED_TMA_ALIGNED_SCALES",
    "DEEPGEMM_SCALE_UE8M0",
    "ENABLE_JIT_DEEPGEMM",
    "gemm_nt_f8f8bf16",
    "gemm_nt_mxfp8_f8f8bf16",
    "get_mn_major_tma_aligned_tensor",
    "grouped_gemm_nt_f8f8bf16_contig",
    "grouped_gemm_nt_f8f8bf16_masked",
]

# Callers choose their paths by these. They are upstream's values on Hopper, and octad serves those paths everywhere.
ENABLE_JIT_DEEPGEMM = True
DEEPGEMM_BLACKWELL = False
DEEPGEMM_SCALE_UE8M0 = False
DEEPGEMM_NEED_TMA_ALIGNED_SCALES = True

_Pair = tuple[Tensor, Tensor]
_Recipe = tuple[int, int]

_GROUPS, _BLOCKS, _MX_GROUPS = (1, 128), (128, 128), (1, 32)


def _operands(lhs: _Pair, rhs: _Pair, out: Tensor, recipe_a: _Recipe, recipe_b: _Recipe) -> tuple[QTensor, QTensor]:
    require_dtype("lhs", lhs[0].dtype, (FP8,), RuntimeError)
    require_dtype("rhs", rhs[0].dtype, (FP8,), RuntimeError)
    require_dtype("out", out.dtype, (torch.bfloat16,), RuntimeError)
    left, right = block_extents(recipe_a, RuntimeError), block_extents(recipe_b, RuntimeError)
    return in_blocks(lhs[0], lhs[1], *left), in_blocks(rhs[0], rhs[1], *right)


def _as_hint(rows: int) -> int | None:
    """None for a size that torch.compile keeps symbolic: it would compile a graph for each value."""
    if not torch.compiler.is_compiling():
        return rows
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Slow, unless the compiler is loaded.

    return rows if has_static_value(rows) else None


@refuses_with(RuntimeError)
def gemm_nt_f8f8bf16(lhs: _Pair, rhs: _Pair, out: Tensor) -> None:
    """`[M, K]` in groups of 128 by `[N, K]` in blocks of 128x128."""
    octad.matmul(*_operands(lhs, rhs, out, _GROUPS, _BLOCKS), out=out)


@refuses_with(RuntimeError)
def gemm_nt_mxfp8_f8f8bf16(lhs: _Pair, rhs: _Pair, out: Tensor) -> None:
    """`[M, K]` by `[N, K]`, both in groups of 32."""
    octad.matmul(*_operands(lhs, rhs, out, _MX_GROUPS, _MX_GROUPS), out=out)


@refuses_with(RuntimeError)
def grouped_gemm_nt_f8f8bf16_contig(
    lhs: _Pair,
    rhs: _Pair,
    out: Tensor,
    m_indices: Tensor,
    recipe_a: _Recipe | None = None,
    recipe_b: _Recipe | None = None,
) -> None:
    """Row m of `[M, K]` by matrix `m_indices[m]` of `[E, N, K]`; -1 leaves it unwritten. Recipes are block shapes."""
    a, w = _operands(lhs, rhs, out, recipe_a or _GROUPS, recipe_b or _BLOCKS)
    octad.grouped_matmul(a, w, expert_ids=m_indices, out=out)


@refuses_with(RuntimeError)
def grouped_gemm_nt_f8f8bf16_masked(
    lhs: _Pair,
    rhs: _Pair,
    out: Tensor,
    masked_m: Tensor,
    expected_m: int,
    overlap_args: object = None,
    max_block_n: int = 256,
    recipe_a: _Recipe | None = None,
    recipe_b: _Recipe | None = None,
) -> None:
    """The first `masked_m[e]` rows of each matrix of `[E, M, K]` by that of `[E, N, K]`. `expected_m` is a hint."""
    if overlap_args is not None:
        fail("overlap_args", "None, since octad's kernels signal no finished tiles", "some", NotImplementedError)
    a, w = _operands(lhs, rhs, out, recipe_a or _GROUPS, recipe_b or _BLOCKS)
    octad.grouped_matmul(a, w, row_counts=masked_m, expected_rows=_as_hint(expected_m), out=out)


@refuses_with(RuntimeError)
def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The same float32 scales, stored by columns that are padded to 16 bytes."""
    require_dtype("sf", sf.dtype, (torch.float32,), RuntimeError)
    if sf.dim() != 3:
        require_rank("sf", sf, 2, RuntimeError)
    return bare_scales(sf).to(scale_layout="tma").scales
