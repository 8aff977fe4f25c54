"""The product of plain or quantized activations and quantized weights."""

import torch
from torch import Tensor

from octad import _mode, _ops
from octad._checks import check_dtype, check_tensor, check_type
from octad._format import handle_of
from octad._qtensor import QTensor


def matmul(
    a: Tensor | QTensor,
    w: QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ w.T + bias` for `a` of shape `[..., K]` and `w` of `[N, K]`, summed in float32 and rounded once.

    The result has `out_dtype`, or else the dtype of `out`, or else that of `a`: bfloat16 if `a` is quantized.
    """
    if isinstance(a, QTensor):
        values, scales, format, default_dtype = a.codes, a.scales, a.format, torch.bfloat16
    else:
        check_tensor("matmul", "a", a)
        values, scales, format, default_dtype = a, None, None, a.dtype
    check_type("matmul", "w", w, QTensor, "a QTensor")
    if bias is not None:
        check_tensor("matmul", "bias", bias)
    if out_dtype is not None:
        check_dtype("matmul", "out_dtype", out_dtype)

    operands = (values, scales, handle_of(format), w.codes, w.scales, handle_of(w.format), bias, _mode.batch_invariant)
    if out is None:
        return _ops.matmul(*operands, default_dtype if out_dtype is None else out_dtype)
    check_tensor("matmul", "out", out)
    if out_dtype is not None:
        check_dtype("matmul", "out", out.dtype, (out_dtype,))
    _ops.matmul_out(*operands, out)
    if not torch.compiler.is_compiling():
        # So that autograd notices if it had saved the old values.
        torch.autograd.graph.increment_version(out)
    return out
