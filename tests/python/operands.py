"""Inputs for tests. The fixtures seed torch, so random ones repeat."""

import torch
from torch import Tensor

import reference
from octad import QTensor
from reference import BLOCKS

UNWRITTEN = 0x55


def floats(*shape: int, device: torch.device | str, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Normal values whose size varies by row and by group of 128, so that a misplaced scale shows."""
    groups = torch.rand(*shape[:-1], -(-shape[-1] // 128), device=device) * 1.5 + 0.5
    return (torch.randn(shape, device=device) * groups.repeat_interleave(128, -1)[..., : shape[-1]]).to(dtype)


def weights(n: int, k: int, *, device: torch.device | str, format: str = BLOCKS) -> QTensor:
    """Codes of normal values, under scales that differ from block to block."""
    q = reference.quantize(torch.randn(n, k, device=device), format)
    if q.scales.dtype == torch.uint8:
        return QTensor.from_codes(q.codes, q.scales + torch.randint_like(q.scales, 2), format)
    return QTensor.from_codes(q.codes, q.scales * (torch.rand_like(q.scales) * 1.5 + 0.5), format)


def from_numbers(codes: Tensor, scales: Tensor | float, format: str = BLOCKS) -> QTensor:
    """`codes` are floats that the format's element holds exactly; one number may stand for all the scales."""
    if not isinstance(scales, Tensor):
        scales = torch.full_like(reference.quantize(codes, format).scales, scales, dtype=torch.float32)
    return QTensor.from_codes(codes.to(reference.ELEMENTS[reference.parts(format)[0]][0]), scales, format)


def unwritten(*shape: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Every byte is `UNWRITTEN`."""
    *outer, last = shape
    return torch.full((*outer, last * dtype.itemsize), UNWRITTEN, dtype=torch.uint8, device=device).view(dtype)


def is_unwritten(tensor: Tensor) -> bool:
    return bool(
        (tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) == UNWRITTEN).all()
    )


def embedded(tensor: Tensor, *, offset: int, row_gap: int, step: int = 1) -> Tensor:
    """The same matrix as a view into a larger buffer, in which every other byte is 0xFF: a NaN in any float type."""
    rows, cols = tensor.shape
    row_stride = cols * step + row_gap
    size_bytes = (offset + (rows + 1) * row_stride) * tensor.element_size()
    buffer = torch.full((size_bytes,), 0xFF, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    return buffer.as_strided((rows, cols), (row_stride, step), offset).copy_(tensor)


def embedded_quantized(q: QTensor, **layout: int) -> QTensor:
    return QTensor.from_codes(embedded(q.codes, **layout), embedded(q.scales, **layout), q.format)
