"""The product of plain or quantized activations and quantized weights."""

import torch
from torch import Tensor

from octad import _mode, _native, _ops
from octad._checks import check_dtype, check_tensor, check_type
from octad._format import handle_of
from octad._layout import LAYOUTS
from octad._qtensor import QTensor


def matmul(
    a: Tensor | QTensor,
    w: QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ w.T + bias` for `a` of shape `[..., K]` and `w` of `[N, K]`, summed in float32 or int32 and rounded once.

    The result has `out_dtype`, or else the dtype of `out`, or else that of `a`: bfloat16 if `a` is quantized.
    """
    if isinstance(a, QTensor):
        left: tuple[object, ...] = _as_factor(a)
        default_dtype = torch.bfloat16
    else:
        check_tensor("matmul", "a", a)
        left, default_dtype = (a, None, _native.NO_FORMAT, 0), a.dtype
    check_type("matmul", "w", w, QTensor, "a QTensor")
    if bias is not None:
        check_tensor("matmul", "bias", bias)
    if out_dtype is not None:
        check_dtype("matmul", "out_dtype", out_dtype)

    operands = (*left, *_as_factor(w), bias, _mode.batch_invariant)
    if out is None:
        return _ops.matmul(*operands, default_dtype if out_dtype is None else out_dtype)
    check_tensor("matmul", "out", out)
    if out_dtype is not None:
        check_dtype("matmul", "out", out.dtype, (out_dtype,))
    _ops.matmul_out(*operands, out)
    _ops.note_writes(out)
    return out


def _as_factor(q: QTensor) -> tuple[object, ...]:
    """The operators take no offsets of experts, and the core would convert such scales too."""
    if q._offsets is not None:
        q = q.to(scale_layout="row")
    return q._codes, q._scales, handle_of(q._format), LAYOUTS[q._scale_layout]
