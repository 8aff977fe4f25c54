"""Times the quantizer of groups of 128, beside eager torch and SGLang: python benchmarks/quantize.py --help"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import octad
from gpu_peers import SGLANG_TOLERANCE, sglang_quantizers
from report import Report
from timing import Contender, Timing, copies_for, keep_fastest, measure

WIDTH = 7168
TOKENS = {"cpu": [4096], "cuda": [1, 16, 128, 1024, 4096, 16384]}
# Few tokens stay in cache, as they do in a model.
MOST_COPIES = 32


def quantize_in_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(-1, (-1, 128))
    # Dividing by a number would multiply by its reciprocal.
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / groups.new_full((1,), 448)
    return (groups * (1 / scales)).to(torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1)


def time_rows(m: int, device: str) -> dict[str, Timing]:
    copies = min(copies_for(2 * m * WIDTH, at_least=8 if device == "cuda" else 2), MOST_COPIES)
    xs = [torch.randn(m, WIDTH, device=device, dtype=torch.bfloat16) for _ in range(copies)]
    expected = quantize_in_torch(xs[-1])[0].float()
    contenders = {
        "octad": Contender(lambda i: octad.quantize(xs[i], "e4m3:1x128").codes, copies, expected),
        "eager torch": Contender(lambda i: quantize_in_torch(xs[i])[0], copies, expected),
    }
    if device == "cuda":
        for version, quantize in sglang_quantizers(xs[0]).items():
            contenders[f"SGLang {version}"] = Contender(
                lambda i, quantize=quantize: quantize(xs[i])[0], copies, expected, SGLANG_TOLERANCE
            )
    return keep_fastest(measure(contenders, device), "SGLang")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=TOKENS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="where to write every timing")
    options = parser.parse_args()

    report = Report(options.device, options.json)
    for m in TOKENS[options.device]:
        report.add(m, 0, WIDTH, time_rows(m, options.device))
    report.print_times()
    report.print_ratios([("octad", "eager torch"), ("octad", "SGLang")])


if __name__ == "__main__":
    main()
