"""Each scheme's perplexity and CPU decoding speed on a real model: python benchmarks/real_model.py --help"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from transformers import AutoTokenizer, GenerationConfig

import octad
from octad._scheme import PRESETS
from octad.cli._comparison import Tally, add_window
from octad.cli._eval import WINDOW, split_into_windows
from octad.cli._generate import _decode_greedily
from octad.cli._options import quiet_transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "tests/python/data/alice.txt"
UNQUANTIZED = "none"
PROMPT_TOKENS = 32
NEW_TOKENS = 32
ROUNDS = 5


def perplexity(model: torch.nn.Module, windows: list[list[int]]) -> float:
    """What is not quantized runs in float32, so that the figure shows the scheme's error alone."""
    tally = Tally()
    for window in windows:
        add_window(tally, torch.tensor(window), model.float(), None)
    return tally.perplexity()


def tokens_per_second(model: torch.nn.Module, prompt: list[int]) -> float:
    """As `octad generate` reports it, but with no token that ends the answer early."""
    model.generation_config = GenerationConfig()
    return _decode_greedily(model, prompt, NEW_TOKENS + 1, None)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder or a Hub id")
    parser.add_argument("--schemes", nargs="+", choices=[UNQUANTIZED, *PRESETS], default=[UNQUANTIZED, *PRESETS])
    parser.add_argument("--only", choices=["speed", "perplexity"], help="leave the other out")
    parser.add_argument("--tokens", type=int, default=2048, help="of the text, for the perplexity")
    parser.add_argument("--json", type=Path, help="where to write every figure")
    options = parser.parse_args()

    quiet_transformers()
    ids = AutoTokenizer.from_pretrained(options.model)(TEXT.read_text(), add_special_tokens=False)["input_ids"]
    windows = split_into_windows(ids[: options.tokens], WINDOW, [])
    print(f"{options.model}: {sum(map(len, windows))} tokens, {torch.get_num_threads()} threads")
    models = {name: octad.load(options.model, None if name == UNQUANTIZED else name, "cpu") for name in options.schemes}
    figures: dict[str, dict[str, float]] = {name: {} for name in models}

    if options.only != "perplexity":
        # In turns, so that a drifting clock treats all alike. The first round warms up.
        rounds = [
            [tokens_per_second(model, ids[:PROMPT_TOKENS]) for model in models.values()] for _ in range(ROUNDS + 1)
        ]
        for name, rates in zip(models, zip(*rounds[1:], strict=True), strict=True):
            figures[name] |= {"tokens/s": statistics.median(rates), "slowest": min(rates), "fastest": max(rates)}
    for name in options.schemes:
        if options.only != "speed":
            figures[name]["perplexity"] = perplexity(models.pop(name), windows)
        print(f"{name:14}", *(f"{key} {value:7.2f}" for key, value in figures[name].items()), sep="  ", flush=True)
    if options.json is not None:
        options.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
