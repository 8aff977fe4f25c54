"""The product of plain or quantized activations and quantized weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from octad import _mode, _native, _ops
from octad._checks import check_dtype, check_tensor, check_type
from octad._format import Format, as_format, handle_of
from octad._qtensor import QTensor


def matmul(
    a: Tensor | QTensor,
    w: QTensor,
    bias: Tensor | None = None,
    *,
    activations: Format | str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ w.T + bias` for `a` of shape `[..., K]` and `w` of `[N, K]`, summed in float32 or int32 and rounded once.

    The result has `out_dtype`, or else the dtype of `out`, or else that of `a`: bfloat16 if `a` is quantized.
    With `activations`, a device that has arithmetic for that format quantizes a float `a` on the way, as a layer does.
    """
    left, default_dtype = activation_arguments("matmul", a)
    check_type("matmul", "w", w, QTensor, "a QTensor")
    if bias is not None:
        check_tensor("matmul", "bias", bias)
    format = handle_of(None if activations is None else as_format("matmul", "activations", activations))
    operands = (*left, *w._weight_arguments(), bias, format, _mode.batch_invariant)
    return multiply("matmul", (_ops.matmul, _ops.matmul_out), operands, default_dtype, out_dtype, out)


def activation_arguments(operation: str, a: Tensor | QTensor) -> tuple[tuple[object, ...], torch.dtype]:
    """As the operators take it, and the result's dtype unless the caller names one."""
    if isinstance(a, QTensor):
        return (a._as_activations(operation) if a._has_parts else a)._arguments(), torch.bfloat16
    check_tensor(operation, "a", a)
    return (a, None, _native.NO_FORMAT, 0, None, None), a.dtype


def multiply(
    operation: str,
    operators: tuple[Callable[..., Tensor], Callable[..., None]],
    operands: tuple[object, ...],
    default_dtype: torch.dtype,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
) -> Tensor:
    """The first operator allocates its result, and the second writes `out`."""
    if out_dtype is not None:
        check_dtype(operation, "out_dtype", out_dtype)
    if out is None:
        return operators[0](*operands, default_dtype if out_dtype is None else out_dtype)
    check_tensor(operation, "out", out)
    if out_dtype is not None:
        check_dtype(operation, "out", out.dtype, (out_dtype,))
    operators[1](*operands, out)
    _ops.note_writes(out)
    return out
