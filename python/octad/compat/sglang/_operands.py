"""Upstream's loose codes and scales as QTensors. They are on the way to every kernel, so the core checks them."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from octad import Format, QTensor
from octad._checks import check_dtype
from octad.compat.sglang._errors import Kind, fail

FP8 = torch.float8_e4m3fn

_ELEMENTS = {FP8: "e4m3", torch.float8_e4m3fnuz: "e4m3fnuz", torch.int8: "int8"}
_CODE_DTYPES = tuple(_ELEMENTS)


def element_of(dtype: torch.dtype) -> str:
    if dtype not in _CODE_DTYPES:
        check_dtype("codes", "dtype", dtype, _CODE_DTYPES)
    return _ELEMENTS[dtype]


def _make_format(dtype: torch.dtype, rows: int, cols: int, is_e8m0: bool) -> Format:
    # `index` makes torch.compile settle on an integer that it would keep symbolic.
    return Format(f"{element_of(dtype)}:{operator.index(rows)}x{operator.index(cols)}{':e8m0' if is_e8m0 else ''}")


_remembered_format = functools.lru_cache(maxsize=256)(_make_format)


def block_format(dtype: torch.dtype, rows: int, cols: int, is_e8m0: bool = False) -> Format:
    return (_make_format if torch.compiler.is_compiling() else _remembered_format)(dtype, rows, cols, is_e8m0)


def block_extents(block_size: Sequence[int], kind: Kind = AssertionError) -> tuple[int, int]:
    if block_size is None or len(block_size) != 2 or block_size[0] <= 0 or block_size[1] <= 0:
        fail("block_size", "two positive extents", block_size, kind)
    return block_size[0], block_size[1]


def in_blocks(codes: Tensor, scales: Tensor, rows: int, cols: int, is_e8m0: bool = False) -> QTensor:
    """int32 scales are packed UE8M0 bytes, which upstream repeats for each row of a block. uint8 ones are unpacked."""
    if scales.dtype == torch.int32:
        return QTensor(codes, scales, block_format(codes.dtype, 1, cols, True), "packed")
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    return QTensor(codes, scales, block_format(codes.dtype, rows, cols, is_e8m0 or scales.dtype == torch.uint8))


def in_rows(codes: Tensor, scales: Tensor) -> QTensor:
    """A matrix under one scale, or under one for each row. The scales may have any shape."""
    block = "tensor" if scales.numel() == 1 else "row"
    return QTensor(codes, scales.reshape(scales.numel(), 1), Format(f"{element_of(codes.dtype)}:{block}"))


def under_one_scale(codes: Tensor, scale: Tensor) -> QTensor:
    return QTensor.from_codes(codes, scale.view([1] * codes.dim()), f"{element_of(codes.dtype)}:tensor")


def bare_scales(scales: Tensor) -> QTensor:
    """Float scales without codes, to convert their layout."""
    return QTensor.from_codes(no_codes(scales.shape, scales.device), scales, "e4m3:1x1")


def no_codes(shape: Sequence[int], device: torch.device) -> Tensor:
    """Stands in for codes that nothing reads, and takes one byte."""
    return torch.empty(1, dtype=FP8, device=device).expand(*shape)
