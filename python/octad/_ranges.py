"""The checks of values, which wait for a GPU and so are made only where weights enter a layer or leave for a file."""

from typing import TYPE_CHECKING

import torch

from octad import _ops
from octad._checks import refuse
from octad._format import code_dtype

if TYPE_CHECKING:
    from octad._qtensor import QTensor


def check_ranges(operation: str, argument: str, q: "QTensor") -> None:
    """Refuses the first code, zero point or group index that is out of range."""
    if q.codes.is_meta or (q.format.bits == 8 and q.group_index is None):
        return
    if q.group_index is not None and q.group_index.dim() == 2:
        for index in range(q.shape[0]):
            check_ranges(operation, f"{argument}[{index}]", q._matrix(index))
        return
    findings = q.codes.new_empty(3, dtype=torch.int64)
    _ops.find_out_of_range(*q._weight_arguments(), findings)
    levels = 1 << q.format.bits
    least = -levels // 2 if code_dtype(q.format) == torch.int8 else 0
    parts = (
        ("codes", q.codes, least, levels),
        ("zeros", q.zeros, 0, levels),
        ("group_index", q.group_index, 0, q.scales.shape[-1]),
    )
    for (name, tensor, first, count), found in zip(parts, findings.tolist(), strict=True):
        if tensor is not None and found >= 0:
            place = [int(index) for index in torch.unravel_index(torch.tensor(found), tensor.shape)]
            expected = f"values from {first} to {first + count - 1}"
            refuse(operation, f"{argument}.{name}", expected, f"{tensor[tuple(place)].item()} at {place}")
