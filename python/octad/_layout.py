"""The shapes and strides of scales in each layout. src/formats/scale_grid.h says where each scale lies within them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octad import _native
from octad._checks import check_choice, check_tensor, refuse
from octad._format import Format, scale_dtypes

# Each name's `ScaleLayout` in the core, to which the first three differ only in their strides.
LAYOUTS = {"row": 0, "column": 0, "tma": 0, "packed": 1, "swizzled": 2, "expert": 3}

TMA_ALIGNMENT_BYTES = 16
WORD_COLS = 4
TILE_ROWS = 128

INDEX_DTYPES = (torch.int32, torch.int64)


def ceil_div(size: int, extent: int) -> int:
    return (size + extent - 1) // extent


def check_layout(operation: str, format: Format, layout: str, rank: int) -> None:
    """Refuses a format without kernels, and a layout that its scales cannot have."""
    check_choice(operation, "scale_layout", layout, tuple(LAYOUTS))
    _native.check_format(operation, str(format), LAYOUTS[layout], rank)
    if layout in ("column", "tma") and rank < 2:
        refuse(operation, "scale_layout", f"at least 2 dimensions for the scale layout {layout}", rank)


def check_experts(operation: str, layout: str, offsets: Tensor | None, row_counts: Tensor | None) -> None:
    if layout == "expert" and offsets is None:
        refuse(operation, "offsets", "a tensor, for the scale layout expert", None)
    for argument, value in (("offsets", offsets), ("row_counts", row_counts)):
        if value is not None:
            check_tensor(operation, argument, value, INDEX_DTYPES)
            if layout != "expert":
                refuse(operation, argument, "none, without the scale layout expert", "a tensor")


def stored_dtypes(format: Format, layout: str) -> tuple[torch.dtype, ...]:
    """The types that such scales can have, the usual one first."""
    return (torch.int32,) if layout == "packed" else (torch.uint8,) if layout == "swizzled" else scale_dtypes(format)


def scales_shape(shape: Sequence[int], format: Format, layout: str = "row") -> list[int]:
    """For codes of `shape`. Blocks tile its last two dimensions, or the only one."""
    block_rows, block_cols = format.block
    cols = 1 if block_cols < 0 else ceil_div(shape[-1], block_cols)
    if len(shape) == 1:
        return [cols]
    rows = 1 if block_rows < 0 else ceil_div(shape[-2], block_rows)
    if layout == "swizzled":
        return [*shape[:-2], ceil_div(rows, TILE_ROWS), ceil_div(cols, WORD_COLS), TILE_ROWS * WORD_COLS]
    return [*shape[:-2], rows, ceil_div(cols, WORD_COLS) if layout == "packed" else cols]


def reach(shape: Sequence[int], origin: tuple[int, int]) -> list[int]:
    """The shape that a shard would have if its first blocks were whole."""
    offsets = [*[0] * (len(shape) - 2), *origin[-len(shape) :]]
    return [size + offset if offset != 0 and size != 0 else size for size, offset in zip(shape, offsets, strict=True)]


def column_multiple(layout: str, dtype: torch.dtype) -> int:
    """Each column of scales is padded to a multiple of this many rows; 0 if they are not stored by columns."""
    return TMA_ALIGNMENT_BYTES // dtype.itemsize if layout in ("tma", "packed") else 1 if layout == "column" else 0


def _at_least_one(size: int) -> int:
    # Older compilers cannot trace `sym_max` of plain integers, and make a `sym_max` of `max` themselves.
    return max(size, 1) if torch.compiler.is_dynamo_compiling() else torch.sym_max(size, 1)  # type: ignore[return-value]


def empty_scales(shape: Sequence[int], multiple: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`shape` is that of the scales, and `multiple` their `column_multiple`."""
    if multiple == 0:
        return torch.empty(shape, dtype=dtype, device=device)
    strides = [1, _at_least_one(ceil_div(shape[-2], multiple) * multiple)]
    stride = strides[1] * _at_least_one(shape[-1])
    for size in reversed(shape[:-2]):
        strides = [stride, *strides]
        stride = stride * _at_least_one(size)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def check_strides(operation: str, scales: Tensor, layout: str) -> None:
    """Kernels read any strides, so this only keeps a tensor from claiming a layout that it does not have."""
    if layout not in ("column", "tma") or scales.numel() == 0:
        return
    rows, cols = scales.shape[-2:]
    multiple = column_multiple(layout, scales.dtype)
    if (rows > 1 and scales.stride(-2) != 1) or (cols > 1 and scales.stride(-1) % multiple != 0):
        refuse(operation, "scales", f"the strides of the scale layout {layout}", list(scales.stride()))
