"""Whole models from the Hugging Face Hub, on the CPU."""

import copy
import json
import math
from importlib.util import find_spec

import pytest
import torch

import octad
import real_model
from octad.cli import main
from reference import SCHEMES, WEIGHT_SCHEMES

pytestmark = pytest.mark.slow

# Of 512 tokens. The other schemes take only the first few, for time.
WINDOWS = 10
FEW_WINDOWS = 4
# A scale that spans a row or more lets an outlier cost many values their precision.
MOST_CHANGE = {"fp8-block": 0.03, "int8-block": 0.03, "fp8": 0.05, "fp8-tensor": 0.05, "int8": 0.05}


@torch.inference_mode()
def losses(model, windows):
    return [model(window, labels=window).loss.item() for window in windows]


def perplexity(window_losses):
    return math.exp(sum(window_losses) / len(window_losses))


def quantized_as_on_hopper(model, scheme):
    """A CPU leaves FP8 activations as they are, so they are rounded here first."""
    model = octad.quantize_model(copy.deepcopy(model), scheme)
    format = octad.Scheme(scheme).activations
    for layer in model.modules():
        if isinstance(layer, octad.nn.Linear) and format.element == "e4m3":
            layer.register_forward_pre_hook(lambda _, inputs: octad.quantize(inputs[0], format).dequantize())
    return model


@pytest.fixture(scope="module")
def original():
    windows = real_model.text_ids(WINDOWS * 512).view(WINDOWS, 1, 512)
    model = octad.load(real_model.NAME, device="cpu").float()
    return model, windows, losses(model, windows)


@pytest.mark.parametrize(("scheme", "most"), MOST_CHANGE.items())
def test_perplexity_stays_close(original, scheme, most):
    model, windows, original_losses = original
    count = WINDOWS if scheme == "fp8-block" else FEW_WINDOWS
    before = perplexity(original_losses[:count])
    after = perplexity(losses(quantized_as_on_hopper(model, scheme), windows[:count]))
    print(f"perplexity {before:.2f}; with {scheme} {after:.2f}, {after / before - 1:+.1%}")
    assert after != before
    assert after == pytest.approx(before, rel=most)


@pytest.mark.parametrize(
    ("model", "scheme", "prompt", "layers"),
    [
        *((real_model.NAME, scheme, "What is the capital of France?", 210) for scheme in SCHEMES | WEIGHT_SCHEMES),
        ("openai-community/gpt2", "fp8-block", "The capital of Italy is Rome. The capital of France is", 48),
    ],
)
def test_the_answer_names_paris(capsys, model, scheme, prompt, layers):
    options = ["--scheme", scheme, "--device", "cpu", "--max-tokens", "12", "--json"]
    assert main(["generate", model, prompt, *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "Paris" in report["text"]
    assert report["quantized_layers"] == layers


_EXPORT = """
import sys, auto_round
options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "enable_torch_compile": False}
maker = auto_round.AutoRound(sys.argv[1], scheme="W4A16", group_size=32, sym=True, **options)
maker.quantize_and_save("export", format=sys.argv[2])
"""


@pytest.mark.parametrize("packing", ["auto_round:auto_gptq", "auto_round:auto_awq"])
def test_auto_rounds_own_export_names_paris(python, command, tmp_path, packing):
    if find_spec("auto_round") is None:
        pytest.skip("auto-round is not installed")
    process = python("-c", _EXPORT, real_model.NAME, packing)
    assert process.returncode == 0, process.stderr
    folder = next(tmp_path.rglob("config.json")).parent
    assert octad.checkpoint.read_config(folder).settings["packing_format"] == packing
    options = ["--device", "cpu", "--max-tokens", 12, "--json"]
    report = json.loads(command("generate", folder, "What is the capital of France?", *options)[1])
    assert "Paris" in report["text"]
    assert (report["scheme"], report["quantized_layers"]) == ("auto-round", 210)
