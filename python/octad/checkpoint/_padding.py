"""Rows and columns of zeros, for a shard that reaches past the end of a layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octad import _layout
from octad._qtensor import QTensor

_E8M0_ONE = 127


def padded_tensor(tensor: Tensor, shape: Sequence[int], value: int = 0) -> Tensor:
    if tuple(tensor.shape) == tuple(shape):
        return tensor
    result = tensor.new_full(tuple(shape), value)
    result[tuple(map(slice, tensor.shape))] = tensor
    return result


def block_of_each(count: int, origin: int, extent: int, device: torch.device) -> Tensor:
    """The block in which each of `count` rows or columns lies."""
    places = torch.arange(origin, origin + count, device=device)
    return places // extent if extent > 0 else torch.zeros_like(places)


def padded(q: QTensor, rows: int, cols: int) -> QTensor:
    """A matrix of that shape, which has `q` in its first rows and columns and decodes to 0 elsewhere."""
    (own_rows, own_cols), device = q.shape, q.codes.device
    if (own_rows, own_cols) == (rows, cols):
        return q
    blocks = _layout.scales_shape(_layout.reach((rows, cols), q.origin), q.format)
    index = q.group_index
    if index is not None:
        blocks[1] = q.scales.shape[1]
        index = padded_tensor(index, [cols])
    codes = padded_tensor(q.codes, (rows, cols))
    scales = padded_tensor(q.scales, blocks, _E8M0_ONE if q.scales.dtype == torch.uint8 else 1)
    zeros = None if q.zeros is None else padded_tensor(q.zeros, blocks)
    if zeros is not None:
        # The code for 0 is the zero point of the block in which it falls.
        row_blocks = block_of_each(rows, q.origin[0], q.format.block[0], device)
        col_blocks = block_of_each(cols, q.origin[1], q.format.block[1], device) if index is None else index
        codes[own_rows:] = zeros[row_blocks[own_rows:]][:, col_blocks]
        codes[:, own_cols:] = zeros[:, col_blocks[own_cols:]][row_blocks]
    global_scale = q.global_scale
    if global_scale is not None and global_scale.numel() != 1:
        global_scale = padded_tensor(global_scale, (rows, 1), 1)
    return QTensor.from_codes(
        codes, scales, q.format, zeros, group_index=index, global_scale=global_scale, origin=q.origin
    )
