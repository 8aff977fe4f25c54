"""A model's distinct layers, filled with random weights, each beside the same layer in bfloat16."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

import octad
from octad import _bit_layouts
from octad._format import holds_integers
from octad._timing import Contender, copies_for
from octad.checkpoint._joining import stack_matrices

_DTYPE = torch.bfloat16
# Only layers of a few kilobytes reach this, and a model of those lives in the cache anyway.
MOST_CALLS = 4096


@dataclass(frozen=True)
class Recipe:
    """What decides a layer's kernel, besides its shape."""

    scheme: octad.Scheme
    is_static: bool = False
    has_act_order: bool = False

    @property
    def tolerance(self) -> float:
        """Against a product of activations that are not quantized. A wrong kernel misses it by far."""
        return 0.02 if self.scheme.activations is None else 0.1

    def random_weight(self, rows: int, cols: int, device: torch.device) -> octad.QTensor:
        format = self.scheme.weights
        values = torch.randn(rows, cols, dtype=_DTYPE, device=device).mul_(cols**-0.5)
        # Checkpoints have 16-bit scales for groups of integers, and kernels read them as they are.
        is_narrow = holds_integers(format) and format.block[0] == 1 and self.scheme.activations is None
        q = octad.quantize(values, format, scale_dtype=_DTYPE if is_narrow else None)
        if not self.has_act_order:
            return q
        index = _bit_layouts.index_by_position(cols, format, device)[torch.randperm(cols, device=device)]
        return octad.QTensor.from_codes(q.codes, q.scales, format, q.zeros, group_index=index)


@dataclass(frozen=True)
class Shape:
    """A matrix of `[rows, cols]`, or experts with that down projection of which each token takes `top_k`."""

    rows: int
    cols: int
    experts: int = 0
    top_k: int = 0

    @property
    def elements(self) -> int:
        return self.rows * self.cols * (3 * self.experts or 1)

    def __str__(self) -> str:
        matrix = f"{self.rows}x{self.cols}"
        return f"{self.top_k} of {self.experts} x {matrix}" if self.experts else matrix


def _calls(distinct: int, tokens: int, device: torch.device) -> int:
    """A graph holds enough calls to hide its own start and end."""
    fewest = 1 if device.type == "cpu" else 32 if tokens < 2048 else 8
    return max(distinct, fewest)


def _copies(weight_bytes: int) -> int:
    return min(copies_for(weight_bytes), MOST_CALLS)


class DenseCase:
    def __init__(self, shape: Shape, recipe: Recipe, device: torch.device) -> None:
        self._recipe, self._device = recipe, device
        weight = recipe.random_weight(shape.rows, shape.cols, device)
        options = {"input_scale": 0.05} if recipe.is_static else {}
        make = functools.partial(octad.nn.Linear, weight, None, recipe.scheme.activations, **options)
        self.layers = [make() for _ in range(_copies(shape.elements * weight.format.bits // 8))]
        values = weight.dequantize(_DTYPE)
        self._plain = [values.clone() for _ in range(_copies(values.nbytes))]

    def contenders(self, tokens: int) -> dict[str, Contender]:
        layers, plain = self.layers, self._plain
        x = torch.randn(tokens, plain[0].shape[1], dtype=_DTYPE, device=self._device)
        expected = linear(x, plain[0]).float()
        calls = [_calls(len(each), tokens, self._device) for each in (layers, plain)]
        return {
            "octad": Contender(lambda i: layers[i % len(layers)](x), calls[0], expected, self._recipe.tolerance),
            "bf16": Contender(lambda i: linear(x, plain[i % len(plain)]), calls[1]),
        }


class ExpertsCase:
    """Each call has its own routing, drawn evenly, so that successive calls read different experts."""

    def __init__(self, shape: Shape, recipe: Recipe, device: torch.device) -> None:
        self._shape, self._recipe, self._device = shape, recipe, device
        hidden, inner = shape.rows, shape.cols
        matrices = [recipe.random_weight(2 * inner, hidden, device), recipe.random_weight(hidden, inner, device)]
        stacks = [stack_matrices([matrix] * shape.experts) for matrix in matrices]
        self._expert_bytes = 3 * hidden * inner * recipe.scheme.weights.bits // 8
        count = self._layer_count(self._expert_bytes)
        self.layers = [octad.nn.Experts(stacks[0], stacks[1], recipe.scheme.activations) for _ in range(count)]
        del stacks
        values = [matrix.dequantize(_DTYPE) for matrix in matrices]
        count = self._layer_count(3 * hidden * inner * _DTYPE.itemsize)
        self._plain = [[each.repeat(shape.experts, 1, 1) for each in values] for _ in range(count)]

    def _layer_count(self, expert_bytes: int) -> int:
        return min(copies_for(expert_bytes * self._shape.experts, at_least=1), MOST_CALLS)

    def contenders(self, tokens: int) -> dict[str, Contender]:
        shape, layers, plain = self._shape, self.layers, self._plain
        x = torch.randn(tokens, shape.rows, dtype=_DTYPE, device=self._device)
        read_bytes = self._expert_bytes * min(shape.experts, tokens * shape.top_k)
        calls = _calls(max(min(copies_for(read_bytes, at_least=1), MOST_CALLS), len(plain)), tokens, self._device)
        routings = [_Routing(tokens, shape, self._device) for _ in range(calls)]

        def quantized(i: int) -> Any:
            return layers[i % len(layers)](x, routings[i].ids, routings[i].weights)

        def unquantized(i: int) -> Tensor:
            return routings[i].apply(x, *plain[i % len(plain)])

        expected = unquantized(calls - 1).float()
        return {
            "octad": Contender(quantized, calls, expected, self._recipe.tolerance),
            "bf16": Contender(unquantized, calls),
        }


class _Routing:
    """Is sorted beforehand, which spares the bfloat16 layer work that the quantized one is timed with."""

    def __init__(self, tokens: int, shape: Shape, device: torch.device) -> None:
        scores, self.ids = torch.rand(tokens, shape.experts, device=device).topk(shape.top_k)
        self.weights = scores.softmax(-1)
        self._narrow_weights = self.weights.to(_DTYPE)[:, None]
        order = self.ids.flatten().argsort(stable=True)
        self._tokens, self._places = order // shape.top_k, order.argsort().view_as(self.ids)
        counts = self.ids.flatten().bincount(minlength=shape.experts)
        self._ends = counts.cumsum(0).int()
        self._counts = {expert: count for expert, count in enumerate(counts.tolist()) if count != 0}
        # Elsewhere torch's grouped product reads its offsets on the host, or wants whole runs of 16 bytes.
        is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
        self._product: Callable[[Tensor, Tensor], Tensor] = (
            self._grouped if is_hopper and shape.rows % 8 == shape.cols % 8 == 0 else self._one_by_one
        )

    def apply(self, x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = self._product(x[self._tokens], gate_up).chunk(2, dim=-1)
        return (self._narrow_weights @ self._product(silu(gate) * up, down)[self._places])[:, 0]

    def _grouped(self, rows: Tensor, weights: Tensor) -> Tensor:
        return torch._grouped_mm(rows, weights.mT, self._ends)

    def _one_by_one(self, rows: Tensor, weights: Tensor) -> Tensor:
        parts = zip(self._counts, rows.split(list(self._counts.values())), strict=True)
        return torch.cat([linear(part, weights[expert]) for expert, part in parts])
