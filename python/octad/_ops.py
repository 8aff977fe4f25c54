"""The operators of bindings/torch/operators.cpp, and the fake implementations by which torch.compile traces them.

Real results are always contiguous, whatever the inputs' strides, and so are these.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octad import _native
from octad._checks import check_device
from octad._format import scales_shape

_REFUSAL = re.compile(r"([\w.]+: )+expected .*, got ")


def _operator(name: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.octad, name).default

    def call(*arguments: object) -> Any:
        try:
            return operator(*arguments)
        except RuntimeError as error:
            # Older versions of torch turn the core's ArgumentError into ValueError, newer ones into RuntimeError.
            if _REFUSAL.match(str(error)):
                raise ValueError(str(error)) from None
            raise

    return call


quantize: Callable[..., tuple[Tensor, Tensor]] = _operator("quantize")
dequantize: Callable[..., Tensor] = _operator("dequantize")
matmul: Callable[..., Tensor] = _operator("matmul")
matmul_out: Callable[..., None] = _operator("matmul_out")
linear: Callable[..., Tensor] = _operator("linear")
pack: Callable[..., None] = _operator("pack")
unpack: Callable[..., tuple[Tensor, Tensor]] = _operator("unpack")

_library = torch.library.Library("octad", "IMPL")

# Codes have no gradient. The products keep torch's default, which warns when a backward pass reaches them.
_library.impl("quantize", torch.library.fallthrough_kernel, "Autograd")


def _fake(function: Callable[..., object]) -> None:
    torch.library.register_fake(f"octad::{function.__name__.removeprefix('_')}", function, lib=_library)


def _empty_quantized(like: Tensor, shape: list[int], format: int) -> tuple[Tensor, Tensor]:
    scales = like.new_empty(scales_shape(shape, _native.block_of(format)), dtype=torch.float32)
    return like.new_empty(shape, dtype=torch.float8_e4m3fn), scales


def _check_devices(operation: str, weights: Tensor, **others: Tensor | None) -> None:
    """One meta tensor among real ones leads here too, and must not pass for a result."""
    for name, tensor in others.items():
        if tensor is not None:
            check_device(operation, name, tensor.device, weights.device)


@_fake
def _quantize(x: Tensor, format: int) -> tuple[Tensor, Tensor]:
    return _empty_quantized(x, list(x.shape), format)


@_fake
def _dequantize(codes: Tensor, _scales: Tensor, _format: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(codes.shape, dtype=dtype)


@_fake
def _matmul(
    a: Tensor,
    _a_scales: Tensor | None,
    _a_format: int,
    w: Tensor,
    _w_scales: Tensor,
    _w_format: int,
    bias: Tensor | None,
    _batch_invariant: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    _check_devices("matmul", w, a=a, bias=bias)
    return a.new_empty((*a.shape[:-1], w.shape[0]), dtype=out_dtype)


@_fake
def _matmul_out(
    a: Tensor,
    _a_scales: Tensor | None,
    _a_format: int,
    w: Tensor,
    _w_scales: Tensor,
    _w_format: int,
    bias: Tensor | None,
    _batch_invariant: bool,
    out: Tensor,
) -> None:
    _check_devices("matmul", w, a=a, bias=bias, out=out)


@_fake
def _linear(x: Tensor, packed: Tensor, bias: Tensor | None, rows: int, *_: int) -> Tensor:
    _check_devices("Linear", packed, x=x, bias=bias)
    return x.new_empty((*x.shape[:-1], rows))


@_fake
def _pack(codes: Tensor, _scales: Tensor, _format: int, _rows: int, _cols: int, packed: Tensor) -> None:
    _check_devices("pack", packed, w=codes)


@_fake
def _unpack(packed: Tensor, format: int, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    return _empty_quantized(packed, [rows, cols], format)
