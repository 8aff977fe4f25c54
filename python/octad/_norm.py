"""RMSNorm."""

import torch
from torch import Tensor

from octad import _ops
from octad._checks import check_number, check_tensor


def rms_norm(
    x: Tensor, weight: Tensor, *, eps: float = 1e-6, residual: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """`t * rsqrt(mean(t * t) + eps) * weight` along the last dimension, in float32, rounded once to the dtype of `x`.

    `t` is `x`, or its unrounded sum with `residual`, which is then also written to `residual`. `out` may be `x`.
    """
    check_norm("rms_norm", x, weight, eps, residual)
    if out is not None:
        check_tensor("rms_norm", "out", out)
    result = torch.empty_like(x, memory_format=torch.contiguous_format) if out is None else out
    _ops.rms_norm(x, weight, eps, residual, result)
    _ops.note_writes(residual, out)
    return result


def check_norm(operation: str, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> None:
    check_tensor(operation, "x", x)
    check_tensor(operation, "weight", weight)
    check_number(operation, "eps", eps)
    if residual is not None:
        check_tensor(operation, "residual", residual)
