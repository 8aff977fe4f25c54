"""`octad inspect`."""

import json
import os

import pytest
import torch

import float_models
from octad.checkpoint._files import Reader
from stored_layers import BLOCK_FP8, CASES, named, save

MODEL = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 64,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
SHAPES = {
    "mlp.down_proj": (256, 512),
    "mlp.gate_proj": (512, 256),
    "mlp.up_proj": (512, 256),
    "self_attn.k_proj": (128, 256),
    "self_attn.o_proj": (256, 256),
    "self_attn.q_proj": (256, 256),
    "self_attn.v_proj": (128, 256),
}
UP = "model.layers.1.mlp.up_proj"


def llama(case):
    tensors = {"model.embed_tokens.weight": torch.ones(64, 256), "model.norm.weight": torch.ones(256)}
    for layer in ("model.layers.0", "model.layers.1"):
        tensors |= {f"{layer}.{norm}_layernorm.weight": torch.ones(256) for norm in ("input", "post_attention")}
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    for layer in range(2):
        for name, shape in SHAPES.items():
            tensors |= named(f"model.layers.{layer}.{name}", CASES[case].make(*shape)[0])
    return tensors


def report_of(command, source):
    status, out, err = command("inspect", source, "--json")
    assert (status, err) == (0, "")
    return json.loads(out)


@pytest.mark.parametrize("case", ["fp8-block", "awq", "ct-uint4-act-order", "modelopt-nvfp4"])
def test_a_folder_is_inspected_without_reading_a_tensor(case, command, tmp_path, monkeypatch):
    tensors = llama(case)
    save(tmp_path, CASES[case].settings, tensors, files=2, **MODEL)
    monkeypatch.delattr(Reader, "read")
    report = report_of(command, tmp_path)
    layers = [(layer["path"], tuple(layer["shape"]), layer["weights"]) for layer in report["layers"]]
    assert layers == [
        ("model.embed_tokens", (64, 256), "bfloat16"),
        *((f"model.layers.{n}.{name}", shape, CASES[case].weights) for n in (0, 1) for name, shape in SHAPES.items()),
    ]
    assert report["bytes"] == sum(tensor.nbytes for name, tensor in tensors.items() if name not in report["set_aside"])
    assert report["missing"] == report["unused"] == report["notes"] == []
    # Two ranks cut the one block of k's rows, and any cut goes through act-order's groups.
    sizes = ([1], [2, 4]) if case in ("fp8-block", "ct-uint4-act-order") else ([1, 2, 4], [])
    assert (report["tensor_parallel"]["aligned"], report["tensor_parallel"]["cuts_blocks"]) == sizes
    assert {3, 8} < set(report["tensor_parallel"]["padded"])

    # The config alone tells the same, but for tensors that hold no weights.
    alone = report_of(command, tmp_path / "config.json")
    assert [(layer["path"], tuple(layer["shape"]), layer["weights"]) for layer in alone["layers"]] == layers
    assert alone["tensor_parallel"] == report["tensor_parallel"]
    assert alone["bytes"] == pytest.approx(report["bytes"], rel=0.03 if "act-order" in case else 0.001)


@pytest.mark.parametrize("architecture", float_models.ARCHITECTURES)
def test_the_tensors_of_each_architecture_are_all_accounted_for(architecture, command, tmp_path):
    source, scheme = (
        float_models.save(tmp_path / "float", architecture),
        "mxfp4" if architecture == "gpt_oss" else "fp8",
    )
    assert command("quantize", source, tmp_path / "quantized", "--scheme", scheme)[0] == 0
    for folder in (source, tmp_path / "quantized"):
        report, alone = report_of(command, folder), report_of(command, folder / "config.json")
        assert report["missing"] == report["unused"] == report["notes"] == []
        assert alone["bytes"] == pytest.approx(report["bytes"], rel=0.01)
        assert alone["tensor_parallel"] == report["tensor_parallel"]


def test_a_float_model_that_lacks_an_expert(command, tmp_path):
    float_models.save(tmp_path, "mixtral")
    float_models.edit_tensors(tmp_path, lambda own: own.pop("model.layers.0.block_sparse_moe.experts.1.w2.weight"))
    status, _, err = command("inspect", tmp_path)
    assert (status, "experts.down_proj: expected this weight of the model, got 65536 of its 98304" in err) == (1, True)


def test_the_table_has_a_row_for_each_kind_of_layer(command, tmp_path):
    extra = {"mtp.[bold]\x1b[2J.weight": torch.ones(2, 2), "model.layers.0.self_attn.k_scale": torch.ones(())}
    status, out, _ = command("inspect", save(tmp_path, BLOCK_FP8, llama("fp8-block") | extra, **MODEL))
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert "model.layers.*.mlp.up_proj [512, 256] e4m3:128x128, e4m3:1x128 activations 2 262.2 kB" in lines
    assert {"missing none", r"unused mtp.[bold]\x1b[2J.weight", "set aside model.layers.0.self_attn.k_scale"} < set(
        lines
    )
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("name", "tensor", "finding"),
    [
        (f"{UP}.weight_scale_inv", None, "missing"),
        ("model.norm.weight", None, "missing"),
        ("model.embed_tokens.weight", None, "missing"),
        ("model.norm.weight", torch.ones(255), "misshapen"),
        (f"{UP}.weight", torch.ones(500, 256).to(torch.float8_e4m3fn), "misshapen"),
        (f"{UP}.weight_scale_inv", torch.ones(2, 4), "misshapen"),
        ("model.norm.weight_scale", torch.ones(1), "unused"),
    ],
)
def test_a_fault_is_listed_and_fails_the_command(name, tensor, finding, command, tmp_path):
    tensors = {own: value for own, value in (llama("fp8-block") | {name: tensor}).items() if value is not None}
    status, out, err = command("inspect", save(tmp_path, BLOCK_FP8, tensors, **MODEL), "--json")
    assert (status, json.loads(out)[finding], len(json.loads(out)["faults"])) == (1, [name], 1)
    assert (err.count("\n"), str(tmp_path) in err, f": {name}: " in err) == (1, True, True)


def test_what_cannot_be_read_is_one_line(command, tmp_path):
    file = save(tmp_path / "cut", BLOCK_FP8, {"a": torch.ones(8)}) / "model.safetensors"
    os.truncate(file, file.stat().st_size - 1)
    save(tmp_path / "method", {"quant_method": "hqq"}, {})
    save(tmp_path / "deep", BLOCK_FP8, {}, **MODEL | {"num_hidden_layers": 10**9})
    for source, message in [
        ("cut", "model.safetensors: a: truncated"),
        ("method", "config.json: quantization_config.quant_method: expected fp8"),
        ("deep", "config.json: num_hidden_layers: expected at most 1024"),
        ("absent.json", "absent.json: no such file"),
        ("absent", "absent"),
    ]:
        status, out, err = command("inspect", tmp_path / source)
        assert (status, out, err.count("\n"), message in err) == (1, "", 1, True), err


def test_a_model_s_own_code_is_not_run(command, tmp_path):
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    save(tmp_path, BLOCK_FP8, llama("fp8-block"), **MODEL | own)
    (tmp_path / "own.py").write_text("raise SystemExit")
    report = report_of(command, tmp_path)
    assert (len(report["layers"]), report["notes"]) == (
        15,
        ["transformers lacks the model own, so only quantized layers are checked"],
    )


def test_a_model_on_the_hub_needs_no_weights(command, tmp_path, monkeypatch):
    repository, revision = tmp_path / "models--someone--model", "0" * 40
    snapshot = save(repository / "snapshots" / revision, BLOCK_FP8, llama("fp8-block"), **MODEL)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert report_of(command, "someone/model")["has_weights"]
    (snapshot / "model.safetensors").unlink()
    for source in ("someone/model", snapshot):
        report = report_of(command, source)
        assert (report["has_weights"], len(report["layers"])) == (False, 15)


@pytest.mark.parametrize(
    ("name", "weights", "gigabytes", "aligned"),
    [
        # 20.9e9 parameters, of which 19.1e9 take 4.25 bits. The experts' 90 groups divide by 2, but not by 4.
        ("gpt-oss-20b.json", "mxfp4", 13.76, [1, 2]),
        # 30.5e9 parameters of one byte, but for 0.62e9 in the embedding and the head. An expert has 6 blocks.
        ("Qwen3-30B-A3B-FP8.json", "e4m3:128x128", 31.17, [1, 2]),
        ("Wizard-Vicuna-30B-Uncensored-GPTQ.quantize_config.json", "int4:row", None, []),
    ],
)
def test_a_real_config_alone(name, weights, gigabytes, aligned, command, real_configs):
    report = report_of(command, real_configs / name)
    assert [scheme["weights"] for scheme in report["schemes"]] == [weights]
    assert report["bytes"] == (gigabytes and pytest.approx(gigabytes * 1e9, rel=0.002))
    assert report["tensor_parallel"]["aligned"] == aligned


@pytest.mark.parametrize(("hidden", "status"), [(256, 0), (255, 1)])
def test_columns_may_end_inside_a_packed_word(command, tmp_path, hidden, status):
    tensors, case = llama("ct-int4"), CASES["ct-int4"]
    for layer in ("model.layers.0.mlp", "model.layers.1.mlp"):
        for name, shape in (("gate_proj", (100, hidden)), ("up_proj", (100, 256)), ("down_proj", (256, 100))):
            tensors |= named(f"{layer}.{name}", case.make(*shape)[0])
    save(tmp_path, case.settings, tensors, **MODEL | {"intermediate_size": 100})
    got, out, _ = command("inspect", tmp_path, "--json")
    report = json.loads(out)
    assert (got, len(report["misshapen"])) == (status, 2 * status)
    assert [layer["shape"] for layer in report["layers"] if "down_proj" in layer["path"]] == [[256, 100]] * 2
