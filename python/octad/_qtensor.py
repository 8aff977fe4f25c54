"""Quantized tensors, and the conversions that round nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octad import _layout, _ops
from octad._checks import check_device, check_dtype, check_int, check_shape, check_tensor, refuse
from octad._format import Format, as_format, code_dtype, handle_of, has_e8m0_scales
from octad._layout import ceil_div

_WHOLE = (-1, -1)


class QTensor:
    """Codes, and one scale per block of them. Made by `octad.quantize` or `QTensor.from_codes`."""

    # Also for a pickle that has none of these.
    _scale_layout = "row"
    _offsets: Tensor | None = None
    _row_counts: Tensor | None = None

    def __init__(
        self,
        _codes: Tensor,
        _scales: Tensor,
        _format: Format,
        _scale_layout: str = "row",
        _offsets: Tensor | None = None,
        _row_counts: Tensor | None = None,
        /,
    ) -> None:
        self._codes = _codes
        self._scales = _scales
        self._format = _format
        self._scale_layout = _scale_layout
        self._offsets = _offsets
        self._row_counts = _row_counts

    @staticmethod
    def from_codes(
        codes: Tensor,
        scales: Tensor,
        format: Format | str,
        *,
        scale_layout: str = "row",
        offsets: Tensor | None = None,
        row_counts: Tensor | None = None,
    ) -> "QTensor":
        """Wraps one code per element, and `scales` of shape `[..., row blocks, column blocks]`. Copies nothing.

        With the block `tensor`, a single scale of any shape serves all matrices. `offsets` and `row_counts` say which
        rows each expert has, in the scale layout `expert`.
        """
        operation = "from_codes"
        format = as_format(operation, "format", format)
        rank = codes.dim() if isinstance(codes, Tensor) else 2
        _layout.check_layout(operation, format, scale_layout, rank)
        check_tensor(operation, "codes", codes, (code_dtype(format),))
        if rank == 0:
            refuse(operation, "codes", "at least 1 dimension", "shape []")
        if has_e8m0_scales(format) and isinstance(scales, Tensor) and scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        check_tensor(operation, "scales", scales, _layout.stored_dtypes(format, scale_layout))
        shape = _layout.scales_shape(codes.shape, format, scale_layout)
        if format.block == _WHOLE and scales.numel() == 1 and scales.dim() != len(shape):
            scales = scales.view([1] * rank)
        q = QTensor(codes, scales, format, scale_layout, offsets, row_counts)
        if q._shares_scale():
            shape = _layout.scales_shape(_one_matrix(codes.shape), format, scale_layout)
        check_shape(operation, "scales", scales.shape, shape)
        _layout.check_strides(operation, scales, scale_layout)
        _layout.check_experts(operation, scale_layout, offsets, row_counts)
        for argument, tensor in (("scales", scales), ("offsets", offsets), ("row_counts", row_counts)):
            if tensor is not None:
                check_device(operation, argument, tensor.device, codes.device)
        return q

    @property
    def codes(self) -> Tensor:
        return self._codes

    @property
    def scales(self) -> Tensor:
        return self._scales

    @property
    def zeros(self) -> Tensor | None:
        """The zero points, which only formats of unsigned integers have."""
        return None

    @property
    def format(self) -> Format:
        return self._format

    @property
    def scale_layout(self) -> str:
        return self._scale_layout

    @property
    def shape(self) -> torch.Size:
        return self._codes.shape

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each code times its block's scale: a float32 product, rounded to `dtype`."""
        check_dtype("dequantize", "dtype", dtype)
        return _ops.dequantize(*self._arguments(), dtype)

    def to(
        self,
        device: torch.device | str | int | None = None,
        *,
        format: Format | str | None = None,
        scale_layout: str | None = None,
        scale_dtype: torch.dtype | None = None,
        offsets: Tensor | None = None,
        row_counts: Tensor | None = None,
    ) -> "QTensor":
        """The same values on another device or in another form. Whatever would round is refused.

        `format` may have blocks that divide these, float scales for E8M0 ones, and e4m3fnuz for e4m3. The result
        shares the codes if they stay as they are.
        """
        if device is not None and not isinstance(device, (torch.device, str, int)):
            refuse("to", "device", "a device", repr(device))
        moved = self if device is None else self._moved(device)
        if format is None and scale_layout is None and scale_dtype is None and offsets is None and row_counts is None:
            return moved
        format = self._format if format is None else as_format("to", "format", format)
        layout = self._scale_layout if scale_layout is None else scale_layout
        if layout == "expert" and offsets is None and row_counts is None:
            offsets, row_counts = moved._offsets, moved._row_counts
        return moved._converted(format, layout, scale_dtype, offsets, row_counts)

    def narrow(self, dim: int, start: int, length: int) -> "QTensor":
        """A view of `length` indices along `dim`. It must `start` where a block does, and may end anywhere."""
        rank = len(self.shape)
        check_int("narrow", "dim", dim, -rank, rank - 1)
        size = self.shape[dim]
        check_int("narrow", "start", start, -size, size)
        start = start + size if start < 0 else start
        check_int("narrow", "length", length, 0, size - start)

        dim %= rank
        codes = self._codes.narrow(dim, start, length)
        extent = self._format.block[dim - rank] if dim >= rank - 2 else -1 if self._shares_scale() else 1
        if extent < 0:
            return QTensor(codes, self._scales, self._format, self._scale_layout, self._offsets, self._row_counts)
        if start % extent != 0 and length != 0:
            refuse("narrow", "start", f"a multiple of {extent}, where a block of {self._format} begins", start)
        first, count = start // extent, ceil_div(length, extent)
        unit = self._blocks_stored_together(dim - rank)
        whole_units = f"a multiple of {unit * extent} in the scale layout {self._scale_layout}"
        if first % unit != 0 and length != 0:
            refuse("narrow", "start", whole_units, start)
        # Writing to a view that ended inside a word or a tile would pad over the scales that follow.
        if count % unit != 0 and first + count != ceil_div(size, extent):
            refuse("narrow", "length", f"the rest or {whole_units}", length)
        scales = self._scales.narrow(dim, first // unit, ceil_div(count, unit))
        is_shifted = dim == rank - 2 and first * scales.dtype.itemsize % _layout.TMA_ALIGNMENT_BYTES != 0
        return QTensor(
            codes, scales, self._format, "column" if self._scale_layout == "tma" and is_shifted else self._scale_layout
        )

    def __repr__(self) -> str:
        layout = "" if self._scale_layout == "row" else f", scale_layout='{self._scale_layout}'"
        return f"QTensor(shape={list(self.shape)}, format='{self._format}'{layout}, device='{self._codes.device}')"

    def _arguments(self) -> tuple[Tensor, Tensor, int, int, Tensor | None, Tensor | None]:
        """As the operators take it."""
        layout = _layout.LAYOUTS[self._scale_layout]
        return self._codes, self._scales, handle_of(self._format), layout, self._offsets, self._row_counts

    def _shares_scale(self) -> bool:
        batch_rank = self._codes.dim() - 2
        return self._format.block == _WHOLE and batch_rank > 0 and all(n == 1 for n in self._scales.shape[:batch_rank])

    def _blocks_stored_together(self, dim_from_end: int) -> int:
        """Refuses a dimension along which no view of the scales has their layout."""
        if self._scale_layout == "expert" or (self._scale_layout == "swizzled" and dim_from_end == -1):
            expected = f"one along which the scale layout {self._scale_layout} can be cut"
            refuse("narrow", "dim", expected, dim_from_end + len(self.shape))
        if self._scale_layout == "swizzled" and dim_from_end == -2:
            return _layout.TILE_ROWS
        return _layout.WORD_COLS if self._scale_layout == "packed" and dim_from_end == -1 else 1

    def _moved(self, device: torch.device | str | int) -> "QTensor":
        codes = self._codes.to(device=device)
        scales = self._scales
        if scales.device != codes.device:
            # torch would close the gaps between aligned columns.
            multiple = _layout.column_multiple(self._scale_layout, scales.dtype)
            scales = _layout.empty_scales(scales.shape, multiple, scales.dtype, codes.device).copy_(scales)
        offsets, row_counts = (None if t is None else t.to(codes.device) for t in (self._offsets, self._row_counts))
        return QTensor(codes, scales, self._format, self._scale_layout, offsets, row_counts)

    def _converted(
        self, format: Format, layout: str, dtype: torch.dtype | None, offsets: Tensor | None, row_counts: Tensor | None
    ) -> "QTensor":
        _layout.check_layout("to", format, layout, len(self.shape))
        _layout.check_experts("to", layout, offsets, row_counts)
        recodes = format.element != self._format.element
        dtypes = _layout.stored_dtypes(format, layout)
        if dtype is None:
            # Doubled 16-bit scales could overflow.
            keeps = self._scales.dtype in dtypes and not (recodes and self._scales.dtype.itemsize == 2)
            dtype = self._scales.dtype if keeps else dtypes[0]
        check_dtype("to", "scale_dtype", dtype, dtypes)
        shape = _one_matrix(self.shape) if self._shares_scale() and format.block == _WHOLE else self.shape
        device, multiple = self._codes.device, _layout.column_multiple(layout, dtype)
        scales = _layout.empty_scales(_layout.scales_shape(shape, format, layout), multiple, dtype, device)
        codes = torch.empty(self.shape, dtype=code_dtype(format), device=device) if recodes else self._codes
        result = QTensor(codes, scales, format, layout, offsets, row_counts)
        _ops.convert(*self._arguments(), codes if recodes else None, *result._arguments()[1:])
        return result


def _one_matrix(shape: Sequence[int]) -> list[int]:
    return [*[1] * (len(shape) - 2), *shape[-2:]]
