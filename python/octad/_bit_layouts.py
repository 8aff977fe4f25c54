"""One layer's weights as GPTQ, AWQ and compressed-tensors checkpoints store them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from octad import _ops
from octad._checks import check_choice, check_shape, check_tensor, check_type, refuse
from octad._format import Format, code_dtype, has_e8m0_scales, has_zeros, holds_integers
from octad._layout import INDEX_DTYPES, ceil_div
from octad._native import FLOAT_DTYPES

if TYPE_CHECKING:
    from octad._qtensor import QTensor

COMPRESSED_TENSORS = "compressed-tensors"
LAYOUTS = ("gptq", "gptq_v2", "awq", COMPRESSED_TENSORS)

_READING = "from_checkpoint"
_SCALE_DTYPES = (*FLOAT_DTYPES, torch.uint8, torch.float8_e8m0fnu, torch.float8_e4m3fn)


class Fields(NamedTuple):
    """The core's `BitLayout`."""

    bits: int
    is_along_rows: bool = False
    is_even_first: bool = False
    offset: int = 0
    stores_one_less: bool = False


class Words(NamedTuple):
    """Where a layout keeps codes or zero points, which are `[N, columns]` when unpacked."""

    key: str
    fields: Fields
    is_transposed: bool = False
    dtype: torch.dtype = torch.int32

    def stored_shape(self, shape: Sequence[int]) -> list[int]:
        extents, dim = list(shape), 0 if self.fields.is_along_rows else 1
        extents[dim] = ceil_div(extents[dim] * self.fields.bits, 8 * self.dtype.itemsize)
        return extents[::-1] if self.is_transposed else extents

    def write(self, codes: Tensor) -> dict[str, Tensor]:
        words = codes.new_empty(self.stored_shape(codes.shape), dtype=self.dtype)
        _ops.pack_bits(codes, words.T if self.is_transposed else words, *self.fields)
        return {self.key: words}

    def read(self, tensors: Mapping[str, Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        words = _matrix(tensors, self.key, (self.dtype,))
        check_shape(_READING, self.key, words.shape, self.stored_shape(shape))
        codes = words.new_empty(shape, dtype=dtype)
        _ops.unpack_bits(words.T if self.is_transposed else words, codes, *self.fields)
        return codes

    def count_cols(self, tensors: Mapping[str, Tensor]) -> int:
        """As many as the words have room for."""
        cols = _matrix(tensors, self.key, (self.dtype,)).shape[0 if self.is_transposed else 1]
        return cols if self.fields.is_along_rows else cols * 8 * self.dtype.itemsize // self.fields.bits


def middle_of(format: Format) -> int:
    """The zero point that checkpoints give symmetric integers."""
    return 1 << (format.bits - 1)


def words_of(operation: str, format: Format, layout: str) -> tuple[Words, Words]:
    """Those of the codes and of the zero points."""
    check_choice(operation, "layout", layout, LAYOUTS)
    bits = format.bits
    offset = middle_of(format) if code_dtype(format) == torch.int8 else 0
    if layout == COMPRESSED_TENSORS:
        word = torch.int32 if holds_integers(format) else torch.uint8
        codes = Words("weight_packed", Fields(bits, offset=offset), dtype=word)
        return codes, Words("weight_zero_point", Fields(bits, is_along_rows=True))
    is_awq = layout == "awq"
    if not holds_integers(format) or format.block[0] != 1 or has_e8m0_scales(format) or (is_awq and bits != 4):
        integers = "4-bit integers" if is_awq else "integers"
        refuse(operation, "format", f"{integers} with float scales in blocks of one row, for {layout}", format)
    return (
        Words("qweight", Fields(bits, is_awq, is_awq, offset), is_transposed=True),
        Words("qzeros", Fields(bits, True, is_awq, stores_one_less=layout == "gptq"), is_transposed=True),
    )


def _tensor(tensors: Mapping[str, Tensor], key: str, dtypes: Sequence[torch.dtype]) -> Tensor:
    check_tensor(_READING, key, tensors.get(key), dtypes)
    return tensors[key]


def _matrix(tensors: Mapping[str, Tensor], key: str, dtypes: Sequence[torch.dtype]) -> Tensor:
    tensor = _tensor(tensors, key, dtypes)
    if tensor.dim() != 2:
        refuse(_READING, key, "2 dimensions", f"shape {list(tensor.shape)}")
    return tensor


def index_by_position(cols: int, format: Format, device: torch.device) -> Tensor:
    """The group index that changes nothing."""
    width = format.block[1]
    return torch.arange(cols, dtype=torch.int32, device=device) // (width if width > 0 else max(cols, 1))


def packed_codes(q: "QTensor") -> dict[str, Tensor]:
    """As compressed-tensors stores them. It packs even int8 if activations are not quantized."""
    tensors = words_of("to_checkpoint", q.format, COMPRESSED_TENSORS)[0].write(q.codes)
    if holds_integers(q.format):
        tensors["weight_shape"] = torch.tensor(q.shape, device=q.codes.device)
    return tensors


def write(q: "QTensor", layout: str) -> dict[str, Tensor]:
    """For a matrix with strided scales. Its origin is not stored."""
    format, index, device = q.format, q.group_index, q.codes.device
    codes, zeros = words_of("to_checkpoint", format, layout)
    if layout != COMPRESSED_TENSORS:
        if layout == "awq" and index is not None:
            refuse("to_checkpoint", "group_index", "none for awq", "a tensor")
        points = torch.full_like(q.scales, middle_of(format), dtype=torch.uint8) if q.zeros is None else q.zeros
        tensors = codes.write(q.codes) | zeros.write(points) | {"scales": q.scales.T.contiguous()}
        if layout != "awq":
            tensors["g_idx"] = index_by_position(q.shape[1], format, device) if index is None else index.int()
        return tensors

    is_packed = format.bits < 8 or has_zeros(format)
    tensors = packed_codes(q) if is_packed else {"weight": q.codes}
    scales = q.to(scale_dtype=torch.uint8).scales if has_e8m0_scales(format) else q.scales
    tensors["weight_scale"] = scales.reshape(1) if format.block[0] < 0 else scales.contiguous()
    if q.zeros is not None:
        tensors |= zeros.write(q.zeros)
    if index is not None:
        tensors["weight_g_idx"] = index.int()
    if q.global_scale is not None:
        tensors["weight_global_scale"] = q.global_scale.reciprocal()
    return tensors


def read(tensors: Mapping[str, Tensor], format: Format, layout: str, shape: Sequence[int] | None) -> dict[str, Any]:
    """The keywords for `from_codes`."""
    check_type(_READING, "tensors", tensors, Mapping, "a mapping from names to tensors")
    codes, zeros = words_of(_READING, format, layout)
    is_compressed = layout == COMPRESSED_TENSORS
    index_key = "weight_g_idx" if is_compressed else "g_idx"
    index = _tensor(tensors, index_key, INDEX_DTYPES) if index_key in tensors else None
    parts: dict[str, Any] = {}
    if is_compressed:
        scales = _tensor(tensors, "weight_scale", _SCALE_DTYPES)
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        if "weight_global_scale" in tensors or format == "nvfp4":
            divisor = _tensor(tensors, "weight_global_scale", (*FLOAT_DTYPES, torch.float64))
            parts["global_scale"] = divisor.double().reciprocal().float()
    else:
        scales = _matrix(tensors, "scales", FLOAT_DTYPES).T

    if is_compressed and format.bits == 8 and (not holds_integers(format) or codes.key not in tensors):
        parts["codes"] = _matrix(tensors, "weight", (code_dtype(format),))
    else:
        if "weight_shape" in tensors and not tensors["weight_shape"].is_meta:
            stored = _tensor(tensors, "weight_shape", INDEX_DTYPES).tolist()
            check_shape(_READING, "weight_shape", stored, shape or stored)
            shape = stored
        if shape is None:
            rows = (_matrix(tensors, codes.key, (codes.dtype,)) if is_compressed else scales).shape[0]
            shape = rows, codes.count_cols(tensors) if index is None else index.numel()
        if not isinstance(shape, Sequence) or len(shape) != 2 or not all(isinstance(n, int) and n >= 0 for n in shape):
            refuse(_READING, "shape", "N and K", shape)
        parts["codes"] = codes.read(tensors, shape, code_dtype(format))
    check_shape(_READING, "weight", parts["codes"].shape, shape or parts["codes"].shape)

    if has_zeros(format):
        parts["zeros"] = zeros.read(tensors, scales.shape, torch.uint8)
    elif zeros.key in tensors and bool((zeros.read(tensors, scales.shape, torch.uint8) != middle_of(format)).any()):
        refuse(_READING, zeros.key, f"zero points of {middle_of(format)} for {format} in the layout {layout}", "others")
    return {**parts, "scales": scales, "group_index": index}
