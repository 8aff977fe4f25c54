"""Plots what linear_gpu.py measured: python benchmarks/plot.py RESULTS.json OUT.svg"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

from report import ratios_of

LINES = {
    "octad layer": "octad",
    "DeepGEMM layer": "SGLang's quantizer, then DeepGEMM",
    "cuBLASLt layer": "octad's quantizer, then cuBLASLt",
    "bf16": "bf16 (cuBLAS)",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())

    plt.rcParams["svg.fonttype"] = "none"
    figure, (speed, share) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    for name, label in LINES.items():
        for axes, against, factor in ((speed, "bf16", 1), (share, "limit", 100)):
            by_m = ratios_of(results["records"], against, name)
            tokens = sorted(by_m)
            axes.plot(tokens, [factor / geometric_mean(by_m[m]) for m in tokens], marker="o", label=label)
    tokens = sorted({record["m"] for record in results["records"]})
    for axes, title in ((speed, "Speed over bf16"), (share, "Share of the FP8 hardware limit, %")):
        axes.set_xscale("log", base=2)
        axes.set_xticks(tokens, labels=map(str, tokens))
        axes.set(title=title, xlabel="M (tokens)", ylim=(0, None))
        axes.grid(alpha=0.3)
    speed.legend(loc="lower left", fontsize="small")
    figure.suptitle(f"A block-FP8 layer on {results['hardware']}")
    figure.savefig(options.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
