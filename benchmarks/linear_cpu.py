"""Times the block-FP8 layer and product on the CPU, beside torch: python benchmarks/linear_cpu.py --help"""

import argparse
import ctypes
import itertools
from pathlib import Path

import torch
from torch.nn.functional import linear

import octad
from report import Report
from shapes import CPU_SHAPES, CPU_TOKENS
from timing import Contender, Timing, copies_for, keep_fastest, measure
from weights import Weights

RATIOS = [
    (ours, peer) for ours in ("octad layer", "octad product") for peer in ("read loop", "torch bf16", "torch fp32")
] + [("octad layer", "octad layer, batch-invariant")]


def read_loops(library: Path, weights: Weights) -> dict[str, Contender]:
    read_bytes = ctypes.CDLL(str(library)).read_bytes
    read_bytes.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int]
    codes = [w.codes for w in weights.plain]

    def variant(streams: int, ahead: int) -> Contender:
        return Contender(lambda i: read_bytes(codes[i].data_ptr(), codes[i].numel(), streams, ahead), len(codes))

    return {f"read loop {each}": variant(*each) for each in itertools.product((1, 4, 8), (0, 512, 2048))}


def time_shape(m: int, weights: Weights, read_loop: Path) -> dict[str, Timing]:
    n, k = weights.exact.shape
    x = torch.randn(m, k, dtype=torch.bfloat16)
    wide = x.float()
    expected = wide @ weights.exact.t()
    copies = len(weights.plain)
    fp32 = [weights.exact.clone() for _ in range(copies_for(4 * n * k))]
    contenders = {
        "octad layer": Contender(lambda i: weights.layers[i](x), copies, expected),
        "octad layer, batch-invariant": Contender(lambda i: weights.invariant_layer(i, x), copies, expected),
        "octad product": Contender(lambda i: octad.matmul(x, weights.plain[i]), copies, expected),
        "torch fp32": Contender(lambda i: linear(wide, fp32[i]), len(fp32), expected),
    }
    if m == 1:
        contenders["torch bf16"] = Contender(lambda i: linear(x, weights.bf16[i]), copies, expected)
        contenders |= read_loops(read_loop, weights)
    return keep_fastest(measure(contenders, "cpu"), "read loop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=CPU_TOKENS, help="the values of M")
    parser.add_argument("--json", type=Path, help="where to write every timing")
    parser.add_argument(
        "--read-loop",
        type=Path,
        default=Path(__file__).parents[1] / "build/venv/benchmarks/libread_loop.so",
        help="the library made of read_loop.cpp; scripts/test builds it",
    )
    options = parser.parse_args()

    report = Report("cpu", options.json)
    for n, k in CPU_SHAPES:
        weights = Weights(n, k, "cpu", copies_for(n * k))
        for m in options.tokens:
            report.add(m, n, k, time_shape(m, weights, options.read_loop), plan=octad.explain(weights.layers[0], m))
    report.print_times()
    report.print_ratios(RATIOS)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
