"""Times a quantized layer and product on the CPU, beside torch: python benchmarks/linear_cpu.py --help"""

import argparse
import ctypes
import itertools
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

import octad
from report import Report
from shapes import CPU_SHAPES, CPU_TOKENS
from timing import Contender, Timing, copies_for, keep_fastest, measure
from weights import Weights

PEERS = ["read loop", "torch bf16", "torch fp32", "torch._int_mm", "oneDNN qlinear", "torch int4"]
RATIOS = [*itertools.product(["octad layer", "octad product"], PEERS), ("octad layer", "octad layer, batch-invariant")]


def stored_bytes(w: octad.QTensor) -> int:
    """Of the codes at their own width, the scales and the zero points."""
    return w.codes.numel() * w.format.bits // 8 + w.scales.nbytes + (0 if w.zeros is None else w.zeros.nbytes)


def add_read_loop_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--read-loop",
        type=Path,
        default=Path(__file__).parents[1] / "build/venv/benchmarks/libread_loop.so",
        help="the library made of read_loop.cpp; scripts/test builds it",
    )


def read_loops(library: Path, size: int, copies: int) -> dict[str, Contender]:
    read_bytes = ctypes.CDLL(str(library)).read_bytes
    read_bytes.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int]
    buffers = [torch.ones(size, dtype=torch.uint8) for _ in range(copies)]

    def variant(streams: int, ahead: int) -> Contender:
        return Contender(lambda i: read_bytes(buffers[i].data_ptr(), size, streams, ahead), copies)

    return {f"read loop {each}": variant(*each) for each in itertools.product((1, 4, 8), (0, 512, 2048))}


def int8_peers(a: octad.QTensor, weights: Weights, expected: Tensor) -> dict[str, Contender]:
    """Both are spared the quantizing of the activations, and the scales that they do not take."""
    codes = [w.codes for w in weights.plain]
    scales = weights.plain[0].scales.flatten()
    sums = expected / a.scales / scales
    packed = [torch.ops.onednn.qlinear_prepack(each, a.codes.shape) for each in codes]
    zeros = torch.zeros(len(scales), dtype=torch.int64)
    # Unsigned activations are several times faster there than signed ones.
    unsigned = (a.codes.int() + 128).to(torch.uint8)

    def qlinear(i: int) -> Tensor:
        y: Tensor = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, packed[i], scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return y

    # Without VNNI its sums of pairs saturate at 16 bits, so its error is reported and not checked.
    error = (qlinear(0) * a.scales - expected).norm() / expected.norm()
    print(f"oneDNN's relative error at M = {len(expected)}, N = {len(scales)}: {error:.1e}")
    peers = {"oneDNN qlinear": Contender(qlinear, len(packed))}
    # Without VNNI this is a scalar loop, which takes seconds for a prompt.
    if len(expected) == 1 or torch.cpu._is_vnni_supported():
        peers["torch._int_mm"] = Contender(lambda i: torch._int_mm(a.codes, codes[i].t()), len(codes), sums)
    return peers


def int4_peer(x: Tensor, weights: Weights, expected: Tensor) -> Contender:
    """It takes a weight as `(code - 8) * scale + offset`, and both of those in the type of the activations."""
    w = weights.plain[0]
    assert w.zeros is not None
    scales = w.scales.float()
    groups = torch.stack([scales, (8 - w.zeros.float()) * scales], -1).transpose(0, 1).contiguous().to(x.dtype)
    codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(w.codes.int(), 1)
    copies = [(codes.clone(), groups.clone()) for _ in weights.plain]

    def call(i: int) -> Tensor:
        y: Tensor = torch.ops.aten._weight_int4pack_mm_for_cpu(x, copies[i][0], w.format.block[1], copies[i][1])
        return y

    return Contender(call, len(copies), expected, 5e-3)


def time_shape(m: int, weights: Weights, read_loop: Path) -> dict[str, Timing]:
    n, k = weights.exact.shape
    x = torch.randn(m, k, dtype=torch.bfloat16)
    # Only int8 layers quantize their activations on a CPU.
    activations = weights.scheme.activations
    a = octad.quantize(x, activations) if activations is not None and activations.element == "int8" else x
    wide = a.float() if isinstance(a, Tensor) else a.dequantize(torch.float32)
    expected = wide @ weights.exact.t()
    copies = len(weights.plain)
    contenders = {
        "octad layer": Contender(lambda i: weights.layers[i](x), copies, expected),
        "octad layer, batch-invariant": Contender(lambda i: weights.invariant_layer(i, x), copies, expected),
        "octad product": Contender(lambda i: octad.matmul(a, weights.plain[i], out_dtype=x.dtype), copies, expected),
    }
    if isinstance(a, octad.QTensor) and a.format.block == weights.scheme.weights.block == (1, -1):
        contenders |= int8_peers(a, weights, expected)
    else:
        fp32 = [weights.exact.clone() for _ in range(copies_for(4 * n * k))]
        contenders["torch fp32"] = Contender(lambda i: linear(wide, fp32[i]), len(fp32), expected)
    if weights.scheme.weights.element == "uint4":
        contenders["torch int4"] = int4_peer(x, weights, expected)
    if m == 1:
        narrow = wide.bfloat16()
        contenders["torch bf16"] = Contender(lambda i: linear(narrow, weights.bf16[i]), copies, expected, 4e-3)
        contenders |= read_loops(read_loop, stored_bytes(weights.plain[0]), copies)
    return keep_fastest(measure(contenders, "cpu"), "read loop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheme", default="fp8-block", help="such as fp8, int8, int4, mxfp4 or fp8-weights")
    parser.add_argument("--tokens", nargs="+", type=int, default=CPU_TOKENS, help="the values of M")
    parser.add_argument("--json", type=Path, help="where to write every timing")
    add_read_loop_option(parser)
    options = parser.parse_args()

    report = Report("cpu", options.json)
    bits = octad.Scheme(options.scheme).weights.bits
    for n, k in CPU_SHAPES:
        weights = Weights(n, k, "cpu", copies_for(n * k * bits // 8), options.scheme)
        for m in options.tokens:
            report.add(m, n, k, time_shape(m, weights, options.read_loop), plan=octad.explain(weights.layers[0], m))
    report.print_times()
    report.print_ratios(RATIOS)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
