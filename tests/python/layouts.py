"""Plain scales `[..., R, C]` put into each layout, one index at a time."""

import itertools

import torch
from torch import Tensor

from octad import QTensor
from reference import assert_same_bits


def up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def columns(scales: Tensor, multiple: int) -> Tensor:
    """Column-major, with each column padded to that many rows."""
    *batch, rows, cols = scales.shape
    return scales.new_zeros(*batch, cols, up(rows, multiple)).mT[..., :rows, :].copy_(scales)


def packed(scales: Tensor) -> Tensor:
    words = torch.zeros(*scales.shape[:-1], up(scales.shape[-1], 4) // 4, dtype=torch.int64)
    for j in range(scales.shape[-1]):
        words[..., j // 4] += scales[..., j].long() << 8 * (j % 4)
    return columns(words.to(torch.int32), 4)


def swizzled(scales: Tensor) -> Tensor:
    *batch, rows, cols = scales.shape
    tile_rows, tile_cols = up(rows, 128) // 128, up(cols, 4) // 4
    r, j = torch.arange(rows)[:, None], torch.arange(cols)
    index = (r // 128 * tile_cols + j // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + j % 4
    tiles = torch.full((*batch, tile_rows * tile_cols * 512), 127, dtype=torch.uint8)
    tiles[..., index] = scales
    return tiles.view(*batch, tile_rows, tile_cols, 512)


def per_expert(scales: Tensor, firsts: list[int], counts: list[int], *, into: Tensor) -> Tensor:
    """The places of rows that no expert has keep what `into` holds."""
    cols = scales.shape[1]
    for first, count in zip(firsts, counts, strict=True):
        for r, j in itertools.product(range(count), range(cols)):
            into.view(-1)[first * cols + j * count + r] = scales[first + r, j]
    return into


ARRANGE = {
    "row": lambda scales: scales,
    "column": lambda scales: columns(scales, 1),
    "tma": lambda scales: columns(scales, 16 // scales.element_size()),
    "packed": packed,
    "swizzled": swizzled,
}


def arranged(plain: QTensor, layout: str) -> QTensor:
    """On the CPU."""
    return QTensor.from_codes(plain.codes.cpu(), ARRANGE[layout](plain.scales.cpu()), plain.format, scale_layout=layout)


def assert_arranged(q: QTensor, plain: QTensor, layout: str) -> None:
    """`q` is `plain` in that layout, to its strides and its padding."""
    expected = arranged(plain, layout)
    assert_same_bits(q, expected)
    assert q.scale_layout == layout
    strides = zip(q.scales.shape, q.scales.stride(), expected.scales.stride(), strict=True)
    assert q.scales.numel() == 0 or all(size == 1 or got == wanted for size, got, wanted in strides)
