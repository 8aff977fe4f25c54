"""Times Qwen3-30B-A3B's layer of experts on the CPU: python benchmarks/experts_cpu.py --help"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

import octad
from linear_cpu import add_read_loop_option, read_loops, stored_bytes
from report import hardware
from timing import Contender, copies_for, keep_fastest, measure

HIDDEN, INTERMEDIATE, TOP_K = 2048, 768, 8
SHAPES = ((2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE))
# Four roundings to bfloat16, and for int8 activations their codes, which the check leaves out.
TOLERANCES = {False: 8e-3, True: 4e-2}


class Layer:
    """Just enough experts that no cache holds them. They are copies of one, which is quicker to make."""

    def __init__(self, scheme: str) -> None:
        floats = [torch.randn(n, k).mul_(k**-0.5).bfloat16() for n, k in SHAPES]
        if scheme == "bf16":
            self.exact, self.token_bytes = [w.float() for w in floats], TOP_K * sum(w.nbytes for w in floats)
        else:
            quantized = [octad.quantize(w, octad.Scheme(scheme).weights) for w in floats]
            self.exact = [w.dequantize(torch.float32) for w in quantized]
            self.token_bytes = TOP_K * sum(map(stored_bytes, quantized))
        self.experts = TOP_K * copies_for(self.token_bytes)
        gate_up, down = (w.expand(self.experts, -1, -1) for w in floats)
        if scheme == "bf16":
            self.module = octad.nn.Experts(gate_up.contiguous(), down.contiguous())
        else:
            self.module = octad.nn.Experts.from_float(gate_up, down, scheme)
        self.tolerance = TOLERANCES[scheme in ("int8", "int8-block")]

    def routings(self, tokens: int) -> list[Tensor]:
        """Single tokens go through all experts in turn. More tokens draw theirs evenly."""
        if tokens == 1:
            return list(torch.randperm(self.experts).view(-1, 1, TOP_K))
        return [torch.rand(tokens, self.experts).topk(TOP_K).indices]

    def contender(self, tokens: int) -> Contender:
        ids = self.routings(tokens)
        x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16)
        weights = torch.rand(tokens, TOP_K).softmax(1)
        gate, up = linear(x.float(), self.exact[0]).chunk(2, 1)
        expected = linear(silu(gate) * up, self.exact[1])
        return Contender(lambda i: self.module(x, ids[i], weights), len(ids), expected, self.tolerance)


def time_layer(layer: Layer, tokens: int, read_loop: Path) -> str:
    ours = layer.contender(tokens)
    peers = read_loops(read_loop, layer.token_bytes, ours.copies) if tokens == 1 else {}
    timings = keep_fastest(measure({"octad": ours, **peers}, "cpu"), "read loop")
    us = timings["octad"].us
    if peers:
        rate = f"{layer.token_bytes / us / 1e3:.1f} GB/s, {timings['read loop'].us / us:.0%} of the read loop"
    else:
        rate = f"{2 * tokens * TOP_K * sum(n * k for n, k in SHAPES) / us / 1e3:.0f} GFLOP/s"
    return f"{us:.0f} us (spread {timings['octad'].spread:.0%}), {rate}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=["fp8-block", "int8", "int4", "mxfp4", "bf16"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 64])
    add_read_loop_option(parser)
    options = parser.parse_args()
    print(hardware("cpu"), "| torch", torch.__version__)
    torch.manual_seed(0)
    for scheme in options.schemes:
        layer = Layer(scheme)
        for tokens in options.tokens:
            print(f"{scheme}, {layer.experts} experts, M = {tokens}: {time_layer(layer, tokens, options.read_loop)}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
