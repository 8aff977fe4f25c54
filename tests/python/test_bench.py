"""`octad bench`: which layers it times, and that it checks them. No time is asserted."""

import json

import pytest

import float_models
import octad
from octad import _timing


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(_timing, "ROTATED_BYTES", 300_000)
    monkeypatch.setattr(_timing, "REPEATS", {"cpu": 2, "cuda": 2})


@pytest.fixture
def model(tmp_path):
    """A folder with nothing but a config."""

    def make(architecture, **settings):
        sizes = float_models.SIZES | float_models.ARCHITECTURES[architecture] | {"num_hidden_layers": 3}
        (tmp_path / "config.json").write_text(json.dumps({"model_type": architecture, **sizes, **settings}))
        return tmp_path

    return make


def report_of(command, *arguments):
    status, out, err = command("bench", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def shapes_in(report):
    return {
        each["layer"]: (each["count"], each["n"], each["k"], each["experts"], each["top_k"])
        for each in report["layers"]
    }


def test_a_float_model_is_timed_in_the_usual_schemes(command, model, device):
    report = report_of(command, model("llama", num_key_value_heads=1), "--device", device, "--tokens", 1, "--tokens", 5)
    assert shapes_in(report) == {
        "qkv_proj": (3, 256, 128, None, None),
        "o_proj": (3, 128, 128, None, None),
        "gate_up_proj": (3, 512, 128, None, None),
        "down_proj": (3, 128, 256, None, None),
    }
    assert [(each["scheme"], each["tokens"]) for each in report["totals"]] == [
        (scheme, tokens) for scheme in ("fp8-block", "int8", "int4") for tokens in (1, 5)
    ]
    own = [each for each in report["layers"] if (each["scheme"], each["tokens"]) == ("int4", 5)]
    ratio = sum(each["bf16_us"] for each in own) / sum(each["us"] for each in own)
    assert report["totals"][-1]["speedup"] == pytest.approx(ratio)
    assert {each["weights"] for each in own} == {"uint4:1x128"}


@pytest.mark.parametrize(("architecture", "inner"), [("qwen3_moe", 256), ("gpt_oss", 128)])
@pytest.mark.parametrize("scheme", ["fp8-block", "int8", "mxfp4"])
def test_experts(command, model, device, architecture, inner, scheme):
    report = report_of(
        command, model(architecture), "--scheme", scheme, "--device", device, "--tokens", 1, "--tokens", 9
    )
    assert shapes_in(report).keys() == {"qkv_proj", "o_proj", "experts"}
    assert shapes_in(report)["experts"] == (3, 128, inner, 3, 2)


@pytest.mark.parametrize(
    ("settings", "weights", "counts"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": True}, "int4:1x32", 3),
        ({"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["layers.0"]}, "e4m3:tensor", 2),
    ],
)
def test_a_checkpoint_is_timed_as_it_is_quantized(command, model, device, settings, weights, counts):
    report = report_of(command, model("mixtral", quantization_config=settings), "--device", device, "--tokens", 2)
    assert {(each["scheme"], each["weights"], each["count"]) for each in report["layers"]} == {
        (settings["quant_method"], weights, counts)
    }


def test_the_table(command, model):
    status, out, _ = command("bench", model("gpt2"), "--scheme", "int8", "--device", "cpu")
    assert status == 0
    assert all(fact in out for fact in ("int8, 1 token\n", "int8, 16 tokens", "c_attn", "384x128", "speedup", "all"))


def test_a_wrong_result_is_not_timed(command, model, monkeypatch):
    forward = octad.nn.Linear.forward
    monkeypatch.setattr(octad.nn.Linear, "forward", lambda layer, x: forward(layer, x) * 1.2)
    status, out, err = command("bench", model("llama"), "--device", "cpu")
    assert (status, out) == (1, "")
    assert "octad is wrong" in err


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, ["--scheme", "int5"], "got 'int5'"),
        ({}, ["--tokens", 0], "--tokens"),
        ({}, ["--device", "abacus"], "abacus"),
        ({"model_type": "unheard_of"}, [], "model_type: expected one that transformers knows"),
        ({"num_hidden_layers": 0}, [], "linear layers to time"),
        ({"intermediate_size": 2**36}, [], "GB free, for gate_up_proj"),
    ],
)
def test_bad_input_gets_one_line(command, model, settings, options, message):
    status, out, err = command("bench", model("llama", **settings), *options)
    assert (status != 0, out, err.count("\n")) == (True, "", 1)
    assert message in err
