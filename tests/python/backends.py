"""The kernel families, and the three ways to ask any of them for a product."""

from dataclasses import dataclass

import torch
from torch import Tensor

import octad
import reference
from octad import QTensor
from reference import GROUPS

# `matmul` on floats, `matmul` on quantized activations, and a layer.
WAYS = ("floats", "codes", "layer")


@dataclass(frozen=True)
class Backend:
    name: str
    device: torch.device

    @property
    def has_fp8_arithmetic(self) -> bool:
        return self.name == "sm90"

    def activations(self, way: str, x: Tensor) -> Tensor | QTensor:
        """What `multiply(way, x, ...)` multiplies the weights by."""
        is_quantized = way == "codes" or (way == "layer" and self.has_fp8_arithmetic)
        return reference.quantize(x, GROUPS) if is_quantized else x

    def assert_product(self, y: Tensor, a: Tensor | QTensor, w: QTensor, bias: Tensor | None = None) -> None:
        """Checks the result of `matmul(a, w, bias)`."""
        on_fp8_cores = self.has_fp8_arithmetic and isinstance(a, QTensor)
        c = reference.FP8_TENSOR_CORES if on_fp8_cores else reference.FLOAT32_SUMS
        assert y.device == self.device
        reference.assert_within_bound(y, a, w, bias, c=c)

    def assert_result(self, way: str, y: Tensor, x: Tensor, w: QTensor, bias: Tensor | None = None) -> None:
        """Checks the result of `multiply(way, x, w, bias)`."""
        assert y.dtype == x.dtype
        self.assert_product(y, self.activations(way, x), w, bias)


def multiply(way: str, x: Tensor, w: QTensor, bias: Tensor | None = None) -> Tensor:
    if way == "layer":
        return octad.nn.Linear(w, bias, GROUPS)(x)
    return octad.matmul(octad.quantize(x, GROUPS) if way == "codes" else x, w, bias, out_dtype=x.dtype)
