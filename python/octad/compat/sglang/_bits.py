"""Codes of up to 8 bits in words, with the first code in the lowest bits."""

import torch
from torch import Tensor

from octad import _ops


def pack(codes: Tensor, bits: int, word: torch.dtype, *, along_rows: bool = False, offset: int = 0) -> Tensor:
    """A field is its code plus `offset`. The codes must fill whole words."""
    shape = list(codes.shape)
    shape[-2 if along_rows else -1] //= 8 * word.itemsize // bits
    words = codes.new_empty(shape, dtype=word)
    _ops.pack_bits(codes, words, bits, along_rows, False, offset, False)
    return words


def unpack(words: Tensor, bits: int, dtype: torch.dtype = torch.uint8, *, offset: int = 0) -> Tensor:
    """The reverse, along the last dimension."""
    codes = words.new_empty((*words.shape[:-1], words.shape[-1] * 8 * words.dtype.itemsize // bits), dtype=dtype)
    _ops.unpack_bits(words, codes, bits, False, False, offset, False)
    return codes
