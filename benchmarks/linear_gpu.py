"""Times a scheme's layer and product on a GPU, beside their peers: python benchmarks/linear_gpu.py --help"""

import argparse
import functools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import octad
from gpu_peers import SGLANG_TOLERANCE, Call, cublas_block_product, cublas_tensor_product, deep_gemm_calls
from report import Report
from shapes import GPU_MODELS, GPU_TOKENS, MODELS, shapes_of
from timing import Contender, Timing, copies_for, host_time, keep_fastest, measure
from weights import Weights

# An H100 SXM's attainable rates: bytes, and operations, in a microsecond.
MEMORY_RATE = 3.1e6
FP8_RATE = 1580e6
BF16_RATE = 800e6

# Up to here, layers are also timed with an ordinary kernel before each, which rewrites their input.
DECODE_TOKENS = 128
SPACED = "spaced "

RATIOS = [
    ("octad layer", "DeepGEMM layer"),
    (SPACED + "octad layer", SPACED + "DeepGEMM layer"),
    ("octad layer", "cuBLASLt layer"),
    ("octad layer", "bf16"),
    ("octad layer", "limit"),
    ("octad layer", "octad layer, batch-invariant"),
    ("octad product", "DeepGEMM product"),
    ("octad product", "cuBLASLt product"),
    ("octad product", "cuBLASLt per-tensor product"),
    ("octad product", "bf16"),
    ("octad layer, mma.sync", "bf16"),
]


def after(first: Callable[[], object], call: Call) -> Call:
    return lambda i: (first(), call(i))[1]


def on_sm80(call: Call, copy: int) -> Tensor:
    os.environ["OCTAD_CUDA_ARCH"] = "sm80"
    y = call(copy)
    del os.environ["OCTAD_CUDA_ARCH"]
    return y


def block_fp8_peers(
    x: Tensor, a: octad.QTensor, weights: Weights, expected: Tensor, copies: int
) -> dict[str, Contender]:
    calls = deep_gemm_calls(x, a, weights.plain)
    if cublas := cublas_block_product(a, weights.plain):
        calls["cuBLASLt product"] = cublas
        calls["cuBLASLt layer"] = after(lambda: octad.quantize(x, a.format), cublas)
    peers = {name: Contender(call, copies, expected) for name, call in calls.items()}
    return peers | {
        name: replace(each, tolerance=SGLANG_TOLERANCE) for name, each in peers.items() if "DeepGEMM layer" in name
    }


def is_weight_only(scheme: octad.Scheme) -> bool:
    """No GPU here has arithmetic for the MX formats."""
    return scheme.activations in (None, "mxfp8")


def weight_bytes(n: int, k: int, scheme: octad.Scheme) -> int:
    return n * k * scheme.weights.bits // 8


def contenders_for(x: Tensor, weights: Weights) -> dict[str, Contender]:
    m = x.shape[0]
    copies = copies_for(weight_bytes(*weights.exact.shape, weights.scheme), at_least=32 if m < 2048 else 8)
    a = None if weights.scheme.activations is None else octad.quantize(x, weights.scheme.activations)
    unquantized = x.float() @ weights.exact.t()
    expected = unquantized if a is None else a.dequantize(torch.float32) @ weights.exact.t()
    layer = Contender(
        lambda i: weights.layers[i](x), copies, unquantized if is_weight_only(weights.scheme) else expected
    )
    contenders = {
        "octad layer": layer,
        "octad layer, batch-invariant": replace(layer, call=lambda i: weights.invariant_layer(i, x)),
        "bf16": Contender(lambda i: x @ weights.bf16[i].t(), copies, unquantized),
    }
    # For FP8 activations that family has no arithmetic.
    if is_weight_only(weights.scheme) or a.format.element == "int8":
        contenders["octad layer, mma.sync"] = replace(layer, call=functools.partial(on_sm80, layer.call))
    if a is None:
        return contenders

    contenders["octad product"] = Contender(
        lambda i: octad.matmul(a, weights.plain[i], out_dtype=torch.bfloat16), copies, expected
    )
    if is_weight_only(weights.scheme):
        return contenders
    if weights.scheme != octad.Scheme("fp8-block"):
        cublas, result = cublas_tensor_product(x, weights.exact, copies)
        return contenders | {"cuBLASLt per-tensor product": Contender(cublas, copies, result)}

    contenders |= block_fp8_peers(x, a, weights, expected, copies)
    if m <= DECODE_TOKENS:
        for name, each in list(contenders.items()):
            if name == "octad layer" or name.startswith("DeepGEMM layer"):
                contenders[SPACED + name] = replace(each, call=after(lambda: x.mul_(1), each.call))
        contenders["the spacing kernel alone"] = Contender(lambda _: x.mul_(1), copies)
    return contenders


def time_shape(m: int, weights: Weights) -> dict[str, Timing]:
    n, k = weights.exact.shape
    timings = measure(contenders_for(torch.randn(m, k, device="cuda", dtype=torch.bfloat16), weights), "cuda")
    timings = keep_fastest(timings, "DeepGEMM layer", SPACED + "DeepGEMM layer")
    moved = weight_bytes(n, k, weights.scheme) + m * k + 2 * m * n
    rate = BF16_RATE if is_weight_only(weights.scheme) else FP8_RATE
    timings["limit"] = Timing(max(moved / MEMORY_RATE, 2 * m * n * k / rate), 0)
    return timings


def print_host_times(scheme: str, tokens: list[int]) -> None:
    layer = octad.nn.Linear.from_float(torch.nn.Linear(4096, 4096, bias=False, device="cuda"), scheme)
    print("\nHost time of an eager layer(x), 4096x4096")
    for m in tokens:
        x = torch.randn(m, 4096, device="cuda", dtype=torch.bfloat16)
        print(f"M = {m}: {host_time(functools.partial(layer, x)).us:.1f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheme", default="fp8-block", help="the layers' scheme")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=GPU_MODELS, help="whose layer shapes to time")
    parser.add_argument("--tokens", nargs="+", type=int, default=GPU_TOKENS, help="the values of M")
    parser.add_argument("--json", type=Path, help="where to write every timing")
    options = parser.parse_args()

    report = Report("cuda", options.json)
    for n, k in shapes_of(options.models):
        copies = copies_for(weight_bytes(n, k, octad.Scheme(options.scheme)), at_least=32)
        weights = Weights(n, k, "cuda", copies, options.scheme)
        for m in options.tokens:
            report.add(m, n, k, time_shape(m, weights), plan=octad.explain(weights.layers[0], m))
        del weights
        torch.cuda.empty_cache()
    report.print_times()
    report.print_ratios(RATIOS)
    print_host_times(options.scheme, options.tokens)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
