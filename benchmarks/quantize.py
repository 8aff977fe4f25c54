"""Times the quantizers, that of groups beside eager torch and SGLang: python benchmarks/quantize.py --help"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

import octad
from gpu_peers import SGLANG_TOLERANCE, sglang_quantizers
from report import Report, times_of
from timing import Contender, Timing, copies_for, keep_fastest, measure

WIDTH = 7168
# Of an expert's activations. Its gate and up values are twice as wide.
EXPERT_WIDTH = 2048
EPS = 1e-6
TOKENS = {"cpu": [4096], "cuda": [1, 16, 128, 1024, 4096, 16384]}
# Few tokens stay in cache, as they do in a model.
MOST_COPIES = 32
# In relative L2: as much as 1% of the codes give if they are one step off.
FUSED_TOLERANCE = 1e-2

GROUPS = "groups of 128"
SILU = "SiLU-multiply, groups"
NORM = "RMSNorm, groups"


def codes_in_torch(x: Tensor, block_elements: int = 128, *, reciprocal: bool = False) -> Tensor:
    blocks = x.float().reshape(-1, block_elements)
    # On a GPU, dividing by a number multiplies by its reciprocal.
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / (448 if reciprocal else blocks.new_full((1,), 448))
    return (blocks * (1 / scales)).to(torch.float8_e4m3fn).view(x.shape)


def random_inputs(m: int, width: int, device: str) -> list[Tensor]:
    copies = min(copies_for(2 * m * width, at_least=8 if device == "cuda" else 2), MOST_COPIES)
    return [torch.randn(m, width, device=device, dtype=torch.bfloat16) for _ in range(copies)]


def time_wide_rows(m: int, device: str) -> dict[str, Timing]:
    xs = random_inputs(m, WIDTH, device)
    weight = torch.randn_like(xs[0][0])
    normed = rms_norm(xs[-1].float(), [WIDTH], weight.float(), EPS).bfloat16()

    def quantizer(format: str, block_elements: int) -> Contender:
        expected = codes_in_torch(xs[-1], block_elements).float()
        return Contender(lambda i: octad.quantize(xs[i], format).codes, len(xs), expected)

    groups = quantizer("e4m3:1x128", 128)
    contenders = {
        GROUPS: groups,
        "per token": quantizer("e4m3:row", WIDTH),
        "per tensor": quantizer("e4m3:tensor", m * WIDTH),
        NORM: Contender(
            lambda i: octad.rms_norm_quantize(xs[i], weight, "e4m3:1x128", eps=EPS).codes,
            len(xs),
            codes_in_torch(normed).float(),
            FUSED_TOLERANCE,
        ),
        "eager torch": Contender(lambda i: codes_in_torch(xs[i]), len(xs), groups.expected),
    }
    if device == "cuda":
        for version, quantize in sglang_quantizers(xs[0]).items():
            contenders[f"SGLang {version}"] = Contender(
                lambda i, quantize=quantize: quantize(xs[i])[0], len(xs), groups.expected, SGLANG_TOLERANCE
            )
    return keep_fastest(measure(contenders, device), "SGLang")


def time_silu(m: int, device: str) -> dict[str, Timing]:
    xs = random_inputs(m, 2 * EXPERT_WIDTH, device)
    gate, up = xs[-1].chunk(2, dim=-1)
    expected = codes_in_torch(silu(gate) * up).float()
    fused = Contender(lambda i: octad.silu_mul_quantize(xs[i], "e4m3:1x128").codes, len(xs), expected, FUSED_TOLERANCE)
    return measure({SILU: fused}, device)


def print_rate(report: Report, name: str, bytes_per_code: int) -> None:
    """Counts each input, code and scale once."""
    m, times = max(times_of(report.records, name).items())
    ((_, k), us) = times.popitem()
    print(f"{name} moves {m * k * (bytes_per_code + 4 / 128) / us / 1e6:.3g} TB/s at M = {m}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=TOKENS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="where to write every timing")
    options = parser.parse_args()

    report = Report(options.device, options.json)
    for m in TOKENS[options.device]:
        report.add(m, 0, WIDTH, time_wide_rows(m, options.device))
        report.add(m, 0, EXPERT_WIDTH, time_silu(m, options.device))
    report.print_times()
    report.print_ratios([(GROUPS, "eager torch"), (GROUPS, "SGLang")])
    print()
    for name, bytes_per_code in [(GROUPS, 3), (SILU, 5), (NORM, 3)]:
        print_rate(report, name, bytes_per_code)


if __name__ == "__main__":
    main()
