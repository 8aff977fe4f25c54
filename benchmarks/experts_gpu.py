"""Times grouped products and expert layers on a GPU: python benchmarks/experts_gpu.py --help"""

import argparse
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

import octad
from timing import Contender, host_time, measure

# An H100 SXM's attainable bytes in a microsecond.
MEMORY_RATE = 3.1e6
# Two or three roundings of the intermediate values, and for 8-bit activations their codes, which the check leaves out.
LAYER_TOLERANCES = {False: 8e-3, True: 6e-2}


@dataclass(frozen=True)
class Model:
    experts: int
    hidden: int
    intermediate: int
    top_k: int
    tokens: tuple[int, ...]


MODELS = {
    # One of eight ranks' experts, with every token routed to them.
    "deepseek-v3": Model(32, 7168, 2048, 8, (32, 768)),
    "qwen3-30b": Model(128, 2048, 768, 8, (1, 64, 1024, 4096)),
    "gpt-oss-20b": Model(32, 2880, 2880, 4, (1, 64, 1024)),
}
GROUPED_SHAPES = ((4096, 7168), (7168, 2048))
# Experts, rows of each, and the rows of a masked part or None for contiguous ones.
GROUPINGS = ((32, 8, 256), (32, 192, 256), (8, 4096, None))


def random_weights(experts: int, n: int, k: int) -> Tensor:
    return torch.randn(experts, n, k, device="cuda", dtype=torch.bfloat16).mul_(k**-0.5)


def grouped_contenders(
    product: Callable[..., object], w: octad.QTensor, rows: int, part: int | None
) -> dict[str, Contender]:
    experts, n, k = w.shape
    shape = (experts * rows,) if part is None else (experts, part)
    a = octad.quantize(torch.randn(*shape, k, device="cuda", dtype=torch.bfloat16), "e4m3:1x128", scale_layout="tma")
    out = torch.empty(*shape, n, device="cuda", dtype=torch.bfloat16)
    counts = torch.full((experts,), rows, device="cuda", dtype=torch.int32)
    ids = torch.arange(experts, device="cuda", dtype=torch.int32).repeat_interleave(rows)
    grouping = {"expert_ids": ids} if part is None else {"row_counts": counts, "expected_rows": rows}
    expected = a.dequantize().view(experts, -1, k)[-1, :rows] @ w.narrow(0, experts - 1, 1).dequantize()[0].T

    def ours() -> None:
        product(a, w, out=out, **grouping)

    calls = {"octad": ours}
    if find_spec("deep_gemm") is not None:
        peer, operands = import_module("deep_gemm"), ((a.codes, a.scales), (w.codes, w.scales), out)
        if part is None:
            calls["DeepGEMM"] = lambda: peer.m_grouped_fp8_gemm_nt_contiguous(*operands, ids)
        else:
            calls["DeepGEMM"] = lambda: peer.m_grouped_fp8_gemm_nt_masked(*operands, counts, rows)
    last_rows = out.view(experts, -1, n)[-1, :rows]
    return {name: Contender(lambda _, call=call: (call(), last_rows)[1], 4, expected) for name, call in calls.items()}


def time_grouped_products(product: Callable[..., object] = octad.grouped_matmul) -> None:
    for experts, rows, part in GROUPINGS:
        for n, k in GROUPED_SHAPES:
            w = octad.quantize(random_weights(experts, n, k), "e4m3:128x128")
            timings = measure(grouped_contenders(product, w, rows, part), "cuda")
            times = ", ".join(f"{name} {timing.us:.1f} us" for name, timing in timings.items())
            print(f"{experts} x {rows} {'contiguous' if part is None else 'masked'}, {n}x{k}: {times}")


def routings(model: Model, tokens: int, kind: str, count: int) -> list[Tensor]:
    """`even` routing draws each token's experts alike; `skewed` draws the i-th most popular with a weight of 1 / i."""
    ranks = torch.arange(1, model.experts + 1, device="cuda")
    weights = torch.ones_like(ranks, dtype=torch.float32) if kind == "even" else 1 / ranks
    draws = (torch.multinomial(weights.expand(tokens, -1), model.top_k) for _ in range(count))
    return [torch.randperm(model.experts, device="cuda")[ids].int() for ids in draws]


class Layer:
    def __init__(self, model: Model, scheme: str) -> None:
        self.model = model
        shapes = ((2 * model.intermediate, model.hidden), (model.hidden, model.intermediate))
        self.stacks = [random_weights(model.experts, *shape) for shape in shapes]
        self.activations = None if scheme == "bf16" else octad.Scheme(scheme).activations
        tensors = self.stacks
        if scheme != "bf16":
            self.stacks = [octad.quantize(w, octad.Scheme(scheme).weights) for w in self.stacks]
            tensors = [each for w in self.stacks for each in (w.scales, w.zeros) if each is not None]
        code_bytes = 0 if scheme == "bf16" else sum(w.shape.numel() * w.format.bits // 8 for w in self.stacks)
        self.expert_bytes = (code_bytes + sum(each.nbytes for each in tensors)) / model.experts
        self.module = octad.nn.Experts(*self.stacks, self.activations)

    def first_token(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        def matrices(expert: int) -> Iterator[Tensor]:
            for w in self.stacks:
                own = w.narrow(0, expert, 1)
                yield (own if isinstance(own, Tensor) else own.dequantize())[0].float()

        total = torch.zeros_like(x[0], dtype=torch.float32)
        for expert, weight in zip(ids[0].tolist(), weights[0], strict=True):
            gate_up, down = matrices(expert)
            gate, up = (gate_up @ x[0].float()).chunk(2)
            total += weight * (down @ (torch.nn.functional.silu(gate) * up))
        return total

    def contender(self, tokens: int, kind: str) -> tuple[Contender, float]:
        """And the mean bytes of the experts that a call touches. Each call has its own routing, so they are cold."""
        model = self.model
        few_experts = tokens * model.top_k < model.experts
        ids = routings(model, tokens, kind, 64 if few_experts else 8)
        x = torch.randn(tokens, model.hidden, device="cuda", dtype=torch.bfloat16)
        weights = torch.rand(tokens, model.top_k, device="cuda").softmax(1)
        touched = sum(each.unique().numel() for each in ids) / len(ids)
        expected = self.first_token(x, ids[-1], weights)
        tolerance = LAYER_TOLERANCES[self.activations is not None]
        call = Contender(lambda i: self.module(x, ids[i], weights)[0], len(ids), expected, tolerance)
        return call, touched * self.expert_bytes


def time_layers(name: str, scheme: str, tokens: list[int] | None, families: list[str]) -> None:
    layer = Layer(MODELS[name], scheme)
    for count in tokens or layer.model.tokens:
        for kind in ("even", "skewed") if count > 1 else ("even",):
            contender, touched_bytes = layer.contender(count, kind)
            cells = []
            for family in families:
                os.environ["OCTAD_CUDA_ARCH"] = family
                us = measure({family: contender}, "cuda")[family].us
                cells.append(f"{family} {us:.1f} us ({touched_bytes / us / MEMORY_RATE:.0%} of the memory rate)")
                if count == 1:
                    cells.append(f"host {host_time(lambda c=contender: c.call(0), 50).us:.0f} us")
            del os.environ["OCTAD_CUDA_ARCH"]
            print(f"{name} {scheme}, {count} tokens, {kind}: {', '.join(cells)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grouped", action="store_true", help="time grouped_matmul, beside DeepGEMM if it is there")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=["deepseek-v3", "qwen3-30b"])
    parser.add_argument("--schemes", nargs="+", default=["fp8-block"], help="or bf16")
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--families", nargs="+", choices=["sm90", "sm80"], default=["sm90", "sm80"])
    options = parser.parse_args()
    print(torch.cuda.get_device_name(), "| torch", torch.__version__)
    torch.manual_seed(0)
    if options.grouped:
        time_grouped_products()
    for name in options.models:
        for scheme in options.schemes:
            time_layers(name, scheme, options.tokens, options.families)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
