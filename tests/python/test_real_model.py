"""Whole models from the Hugging Face Hub, on the CPU."""

import json
import math

import pytest
import torch

import octad
import real_model
from octad.cli import main
from reference import GROUPS

pytestmark = pytest.mark.slow


@torch.inference_mode()
def perplexity(model, windows):
    return math.exp(sum(model(window, labels=window).loss.item() for window in windows) / len(windows))


def test_perplexity_is_within_three_percent():
    windows = real_model.text_ids(10 * 512).view(10, 1, 512)
    model = octad.load(real_model.NAME, device="cpu").float()
    original = perplexity(model, windows)
    weights_only = perplexity(octad.quantize_model(model, "fp8-block"), windows)
    # A CPU leaves activations as they are, so they are rounded here as Hopper would round them.
    for layer in model.modules():
        if isinstance(layer, octad.nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: octad.quantize(inputs[0], GROUPS).dequantize())
    with_activations = perplexity(model, windows)
    print(f"perplexity {original:.3f}; FP8 weights {weights_only:.3f}; FP8 activations too {with_activations:.3f}")
    assert len({original, weights_only, with_activations}) == 3
    assert weights_only == pytest.approx(original, rel=0.03)
    assert with_activations == pytest.approx(original, rel=0.03)


@pytest.mark.parametrize(
    ("model", "prompt", "layers"),
    [
        (real_model.NAME, "What is the capital of France?", 210),
        ("openai-community/gpt2", "The capital of Italy is Rome. The capital of France is", 48),
    ],
)
def test_the_answer_names_paris(capsys, model, prompt, layers):
    options = ["--scheme", "fp8-block", "--device", "cpu", "--max-tokens", "12", "--json"]
    assert main(["generate", model, prompt, *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "Paris" in report["text"]
    assert report["quantized_layers"] == layers
