"""Copies of one random weight matrix, in each form that a contender reads."""

import copy
import functools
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
        self._first = octad.quantize(
            torch.randn(n, k, device=device, dtype=torch.bfloat16) / k**0.5, self.scheme.weights
        )
        self._copies = copies
        self.exact = self._first.dequantize(torch.float32)
        self.layers = self._repeat(lambda: octad.nn.Linear(self._first, activations=self.scheme.activations))

    @functools.cached_property
    def plain(self) -> list[octad.QTensor]:
        return self._repeat(lambda: copy.deepcopy(self._first))

    @functools.cached_property
    def bf16(self) -> list[Tensor]:
        return self._repeat(self.exact.bfloat16)

    def _repeat(self, make: Callable[[], T]) -> list[T]:
        distinct = [make() for _ in range(min(self._copies, max(DISTINCT_BYTES // self.exact.numel(), 2)))]
        return list(islice(cycle(distinct), self._copies))

    def invariant_layer(self, index: int, x: Tensor) -> Tensor:
        octad.set_batch_invariant(True)
        y: Tensor = self.layers[index](x)
        octad.set_batch_invariant(False)
        return y
