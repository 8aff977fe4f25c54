"""`octad eval`, against the same statistics from transformers and torch."""

import json
import math
import random
import shutil

import pytest
import torch

import float_models
import octad
import tiny_models
from float_models import convert, edit_tensors

WORDS = random.Random(0).choices(tiny_models.WORDS, k=70)
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(WORDS[:40]) + "\n" + " ".join(WORDS[40:]))
    return tmp_path / "text.txt"


@pytest.fixture
def report(command, text):
    def run(model, *options, device="cpu"):
        status, out, err = command("eval", model, "--text", text, "--device", device, "--json", *options)
        assert (status, err) == (0, "")
        return json.loads(out)

    return run


@torch.no_grad()
def predictions(model, window):
    """Log-probabilities in float64, and the tokens that follow."""
    ids = torch.tensor([tiny_models.VOCABULARY.index(word) for word in WORDS], device=model.device).split(window)
    logits = torch.cat([model(each[None]).logits[0, :-1] for each in ids])
    return logits.double().log_softmax(-1), torch.cat([each[1:] for each in ids])


def test_the_statistics(report, tiny_llama, tmp_path, device):
    quantized = convert("quantize", tiny_llama, tmp_path / "quantized", "--scheme", "int4")
    found = report(quantized, "--against", tiny_llama, "--float32", device=device)
    (ours, targets), (theirs, _) = (
        predictions(octad.load(folder, device=device).float(), tiny_models.POSITIONS)
        for folder in (quantized, tiny_llama)
    )
    functional = torch.nn.functional
    assert (found["tokens"], found["window"], found["first_nan"]) == (70 - 3, tiny_models.POSITIONS, None)
    assert found["perplexity"] == pytest.approx(functional.nll_loss(ours, targets).exp().item(), rel=1e-3)
    assert found["original_perplexity"] == pytest.approx(functional.nll_loss(theirs, targets).exp().item(), rel=1e-3)
    divergence = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()
    assert found["kl_divergence"] == pytest.approx(divergence, rel=1e-2)
    assert found["top1_agreement"] == pytest.approx((ours.argmax(-1) == theirs.argmax(-1)).double().mean().item())
    errors = [layer["error"] for layer in found["layers"]]
    assert (len(errors), errors) == (14, sorted(errors, reverse=True))
    assert 0.03 < errors[-1] < errors[0] < 0.15


def test_only_the_faulty_layer_is_blamed(command, report, text, tiny_llama, tmp_path):
    name = "model.layers.0.mlp.up_proj"
    faulty = edit_tensors(shutil.copytree(tiny_llama, tmp_path / "faulty"), lambda all: all[f"{name}.weight"].mul_(2))
    layers = report(faulty, "--against", tiny_llama)["layers"]
    assert layers[0] == {"name": name, "error": pytest.approx(1)}
    assert [layer["error"] for layer in layers[1:]] == [0] * 13
    out = command("eval", faulty, "--text", text, "--against", tiny_llama)[1]
    assert all(fact in out for fact in ("perplexity", "KL divergence", "top-1 agreement", f"100.00%  {name}"))


def test_experts_and_conv1d_layers_are_compared(report, tiny_gpt2, tmp_path):
    assert len(report(tiny_gpt2, "--scheme", "int8", "--against", tiny_gpt2)["layers"]) == 8
    source = float_models.save(tmp_path / "moe", "mixtral")
    for file in tiny_gpt2.glob("tokenizer*"):
        shutil.copy(file, source)
    quantized = convert("quantize", source, tmp_path / "quantized", "--scheme", "fp8-weights")
    errors = {layer["name"]: layer["error"] for layer in report(quantized, "--against", source)["layers"]}
    assert 0.01 < errors["model.layers.0.mlp.experts"] < 0.1


@pytest.mark.parametrize("is_in_original", [False, True])
def test_the_first_nan_is_found(command, text, tiny_llama, tmp_path, is_in_original):
    broken = shutil.copytree(tiny_llama, tmp_path / "broken")
    edit_tensors(broken, lambda tensors: tensors[f"{DOWN}.weight"][3, 5].fill_(math.nan))
    model, original = (tiny_llama, broken) if is_in_original else (broken, tiny_llama)
    status, out, err = command("eval", model, "--scheme", "int8", "--against", original, "--text", text, "--json")
    assert (status, err.count("\n"), DOWN in err) == (1, 1, True)
    found = json.loads(out, parse_constant=pytest.fail)
    assert (found["first_nan"], found["perplexity"]) == ({"layer": DOWN, "in_original": is_in_original}, None)


def test_windows_and_the_limit(report, tiny_gpt2):
    found = report(tiny_gpt2, "--window", 8, "--max-tokens", 17)
    assert (found["tokens"], found["kl_divergence"], found["layers"]) == (14, None, [])


def test_every_window_opens_with_the_tokenizers_first_token(report, tiny_gpt2, tmp_path):
    import tokenizers
    import transformers

    folder = shutil.copytree(tiny_gpt2, tmp_path / "model")
    words = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    words.post_processor = tokenizers.processors.TemplateProcessing("<user> $A", special_tokens=[("<user>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<user>").save_pretrained(folder)
    assert report(folder)["tokens"] == len(WORDS)


def test_a_byte_order_mark_and_line_ends_change_nothing(report, text, tiny_gpt2):
    plain = report(tiny_gpt2)
    text.write_text(text.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert report(tiny_gpt2) == plain


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "text.txt: No such file"),
        ("[red] [/]".encode("utf-16"), [], "expected a file in UTF-8"),
        (b"[red]", [], "at least 2 tokens"),
        (b"[red] [/]", ["--window", 33], "at most the model's 32 tokens"),
        (b"[red] [/]", ["--against", "./nowhere"], "./nowhere"),
        (b"[red] [/]", ["--against", "LLAMA"], "--against: expected a model with the model_type gpt2"),
    ],
)
def test_bad_input_gets_one_line(command, tiny_gpt2, tiny_llama, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    options = [tiny_llama if option == "LLAMA" else option for option in options]
    status, out, err = command("eval", tiny_gpt2, "--text", tmp_path / "text.txt", *options)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
