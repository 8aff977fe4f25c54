"""Copies of one random weight matrix, in each form that a contender reads."""

import torch
from torch import Tensor

import octad


class Weights:
    def __init__(self, n: int, k: int, device: str, copies: int) -> None:
        torch.manual_seed(0)
        first = octad.quantize(torch.randn(n, k, device=device, dtype=torch.bfloat16) / k**0.5, "e4m3:128x128")
        self.exact = first.dequantize(torch.float32)
        self.plain = [
            octad.QTensor.from_codes(first.codes.clone(), first.scales.clone(), first.format) for _ in range(copies)
        ]
        self.layers = [octad.nn.Linear(first, activations="e4m3:1x128") for _ in range(copies)]
        self.bf16 = [self.exact.bfloat16() for _ in range(copies)]

    def invariant_layer(self, copy: int, x: Tensor) -> Tensor:
        octad.set_batch_invariant(True)
        y: Tensor = self.layers[copy](x)
        octad.set_batch_invariant(False)
        return y
