"""Copies of one random weight matrix, in each form that a contender reads."""

from collections.abc import Callable
from itertools import cycle, islice
from typing import TypeVar

import torch
from torch import Tensor

import octad

T = TypeVar("T")

# Beyond this much of codes, later copies are earlier ones again.
DISTINCT_BYTES = 2_000_000_000


class Weights:
    def __init__(self, n: int, k: int, device: str, copies: int, scheme: str = "fp8-block") -> None:
        self.scheme = octad.Scheme(scheme)
        torch.manual_seed(0)
        first = octad.quantize(torch.randn(n, k, device=device, dtype=torch.bfloat16) / k**0.5, self.scheme.weights)
        self.exact = first.dequantize(torch.float32)

        def repeat(make: Callable[[], T]) -> list[T]:
            distinct = [make() for _ in range(min(copies, max(DISTINCT_BYTES // (n * k), 2)))]
            return list(islice(cycle(distinct), copies))

        self.plain = repeat(lambda: octad.QTensor.from_codes(first.codes.clone(), first.scales.clone(), first.format))
        self.layers = repeat(lambda: octad.nn.Linear(first, activations=self.scheme.activations))
        self.bf16 = repeat(self.exact.bfloat16)

    def invariant_layer(self, copy: int, x: Tensor) -> Tensor:
        octad.set_batch_invariant(True)
        y: Tensor = self.layers[copy](x)
        octad.set_batch_invariant(False)
        return y
