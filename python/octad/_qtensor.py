"""Quantized tensors, and the quantizer that makes them."""

import torch
from torch import Tensor

from octad import _native, _ops
from octad._checks import check_device, check_dtype, check_int, check_shape, check_tensor, refuse
from octad._format import Format, as_format, handle_of, scales_shape


class QTensor:
    """Codes, and one scale per block of them. Made by `octad.quantize` or `QTensor.from_codes`."""

    def __init__(self, _codes: Tensor, _scales: Tensor, _format: Format, /) -> None:
        self._codes = _codes
        self._scales = _scales
        self._format = _format

    @staticmethod
    def from_codes(codes: Tensor, scales: Tensor, format: Format | str) -> "QTensor":
        """Wraps float8 `codes` and float32 `scales` of shape `[..., row blocks, column blocks]`. Copies nothing."""
        format = as_format("from_codes", "format", format)
        _native.check_format_has_kernels("from_codes", str(format))
        check_tensor("from_codes", "codes", codes, (torch.float8_e4m3fn,))
        check_tensor("from_codes", "scales", scales, (torch.float32,))
        if codes.dim() == 0:
            refuse("from_codes", "codes", "at least 1 dimension", "shape []")
        check_shape("from_codes", "scales", scales.shape, scales_shape(codes.shape, format.block))
        check_device("from_codes", "scales", scales.device, codes.device)
        return QTensor(codes, scales, format)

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
    def shape(self) -> torch.Size:
        return self._codes.shape

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each code times its block's scale: a float32 product, rounded to `dtype`."""
        check_dtype("dequantize", "dtype", dtype)
        return _ops.dequantize(self._codes, self._scales, handle_of(self._format), dtype)

    def to(self, device: torch.device | str | int) -> "QTensor":
        """The same codes and scales on `device`."""
        if not isinstance(device, (torch.device, str, int)):
            refuse("to", "device", "a device", repr(device))
        return QTensor(self._codes.to(device=device), self._scales.to(device=device), self._format)

    def narrow(self, dim: int, start: int, length: int) -> "QTensor":
        """A view of `length` indices along `dim`. It must `start` where a block does, and may end anywhere."""
        rank = len(self.shape)
        check_int("narrow", "dim", dim, -rank, rank - 1)
        size = self.shape[dim]
        check_int("narrow", "start", start, -size, size)
        start = start + size if start < 0 else start
        check_int("narrow", "length", length, 0, size - start)

        from_end = dim - rank if dim >= 0 else dim
        extent = self._format.block[from_end] if from_end >= -2 else 1
        if start % extent != 0 and length != 0:
            refuse("narrow", "start", f"a multiple of {extent}, where a block of {self._format} begins", start)
        scales = self._scales.narrow(dim, start // extent, (length + extent - 1) // extent)
        return QTensor(self._codes.narrow(dim, start, length), scales, self._format)

    def __repr__(self) -> str:
        return f"QTensor(shape={list(self.shape)}, format='{self._format}', device='{self._codes.device}')"


def quantize(x: Tensor, format: Format | str) -> QTensor:
    """Quantizes float32, float16 or bfloat16 `x`, with a scale for each block from its largest magnitude."""
    check_tensor("quantize", "x", x)
    format = as_format("quantize", "format", format)
    codes, scales = _ops.quantize(x, handle_of(format))
    return QTensor(codes, scales, format)
