"""What only the plugin for SGLang does: quantizers, RMSNorm, DeepGEMM, partial updates, and its refusals."""

import importlib
import inspect
import json

import pytest
import torch
from served_models import BLOCK, assert_block

import _octad_plugins
import octad
import reference


def test_an_unsupported_version_is_refused_by_name(sglang, monkeypatch):
    monkeypatch.setattr("sglang.version.__version__", "0.5.17")
    with pytest.raises(SystemExit, match=r"SGLang 0\.5\.17 is not among the supported versions \(0\.5\.18, "):
        _octad_plugins.sglang()


def test_a_missing_target_stops_the_engine_before_anything_is_replaced(sglang, monkeypatch):
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    first = Fp8Config.get_quant_method
    monkeypatch.delattr("sglang.kernels.ops.quantization.int8_kernel.per_token_quant_int8")
    with pytest.raises(SystemExit, match="per_token_quant_int8"):
        _octad_plugins.sglang()
    assert Fp8Config.get_quant_method is first


def test_a_hook_that_does_not_take_stops_the_engine(sglang, monkeypatch):
    monkeypatch.setattr("sglang.srt.plugins.hook_registry.HookRegistry._apply_target", lambda *_: None)
    with pytest.raises(SystemExit, match=r"Fp8Config\.get_quant_method did not take"):
        _octad_plugins.sglang()


def test_quantizers_take_the_same_positional_arguments(sglang):
    from octad.integrations.sglang._hooks import _QUANTIZERS

    for module, names in _QUANTIZERS.items():
        upstream = importlib.import_module(f"sglang.kernels.ops.quantization.{module.__name__.rpartition('.')[2]}")
        for name in names:
            theirs, ours = (inspect.signature(getattr(each, name)).parameters.values() for each in (upstream, module))
            positional = [each for each in theirs if each.kind != each.KEYWORD_ONLY]
            for their, our in zip(positional, list(ours)[: len(positional)], strict=True):
                assert their.name == our.name, name
                assert their.default in (their.empty, our.default), name


def test_modules_that_had_imported_a_quantizer_get_octads(sglang):
    from sglang.srt.layers.quantization import fp8_utils, w8a8_int8

    x = torch.randn(3, 256).bfloat16()
    calls = {
        "e4m3:1x128": fp8_utils.sglang_per_token_group_quant_fp8(x, 128, column_major_scales=True),
        "int8:row": w8a8_int8.per_token_quant_int8(x),
    }
    for format, (codes, scales) in calls.items():
        q, expected = octad.QTensor.from_codes(codes, scales, format), reference.quantize(x, format)
        # SGLang's functions multiply by 1/Q, which can change a scale's last bit.
        reference.assert_nearly_same_codes(q, expected, x.dtype)


@pytest.mark.parametrize("method", ["forward_cuda", "forward_cpu"])
def test_rms_norm(sglang, method):
    from sglang.srt.layers.layernorm import RMSNorm

    norm = RMSNorm(256, eps=1e-5).bfloat16()
    norm.weight.data.normal_()
    x, residual = torch.randn(2, 3, 256).bfloat16()
    with torch.profiler.profile() as profile:
        y = getattr(norm, method)(x)
        fused, total = getattr(norm, method)(x.clone(), residual.clone())
    assert [event.name for event in profile.events()].count("octad::rms_norm") == 2
    expected = [norm.forward_native(x), *norm.forward_native(x, residual)]
    torch.testing.assert_close([y, fused, total], expected)


def test_the_replacements_trace_as_one_graph(sglang, checkpoint):
    from sglang.kernels.ops.quantization import fp8_kernel

    def run(x, residual):
        x, residual = block.input_layernorm.forward_cuda(x.clone(), residual.clone())
        x = block.self_attn.o_proj.quant_method.apply(block.self_attn.o_proj, x)
        codes, scales = fp8_kernel.sglang_per_token_group_quant_fp8(x, group_size=128)
        return codes.view(torch.uint8), scales, residual

    with sglang.load(checkpoint("fp8-block").folder) as model:
        block, inputs = model.get_submodule(BLOCK), torch.randn(2, 3, 256).bfloat16()
        compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(*inputs), run(*inputs), rtol=0, atol=0)


def test_a_variant_of_rms_norm_stays_with_sglang(sglang):
    from sglang.srt.layers.layernorm import RMSNorm

    norm, x = RMSNorm(256, var_hidden_size=64).bfloat16(), torch.randn(3, 256).bfloat16()
    assert torch.equal(norm.forward_cuda(x), norm.forward_native(x))


def test_deepgemm_warms_up_only_for_layers_left_to_sglang(sglang, log, monkeypatch):
    from sglang.srt.layers.deep_gemm_wrapper import compile_utils

    class AskedError(Exception):
        pass

    class Switch:
        def __bool__(self):
            raise AskedError

    def multiply():
        with compile_utils.deep_gemm_execution_hook(1, 128, 128, 1, compile_utils.DeepGemmKernelType.GEMM_NT_F8F8BF16):
            pass

    monkeypatch.setattr(compile_utils, "_ENABLE_JIT_DEEPGEMM_PRECOMPILE", Switch())
    multiply()
    sglang.plugin.has_left_layers = True
    with pytest.raises(AskedError):
        multiply()


@pytest.mark.parametrize(
    "kind", ["fp8-block", "ct-int8-static", "ct-int8-weights", "ct-uint4", "ct-nvfp4", "gptq", "gptq-act-order", "awq"]
)
def test_an_update_of_some_tensors_keeps_the_others(sglang, checkpoint, kind):
    first, second = checkpoint(kind), checkpoint(kind, seed=1)

    def changed(tensors):
        return {name: tensor for name, tensor in tensors.items() if ".k_proj." in name or ".1.up_proj." in name}

    with sglang.load(first.folder, 1, 2) as model:
        for named in changed(second.tensors).items():
            assert sglang.updater(model).update_weights_from_tensor([named])[0]
        assert_block(sglang, model, first._replace(floats=first.floats | changed(second.floats)), 1, 2)


def test_floats_are_no_update_for_a_quantized_layer(sglang, checkpoint):
    saved, name = checkpoint("fp8-block"), f"{BLOCK}.self_attn.o_proj.weight"
    with sglang.load(saved.folder) as model:
        with pytest.raises(ValueError, match=r"o_proj: weight: expected torch\.float8_e4m3fn"):
            sglang.updater(model).update_weights_from_tensor([(name, saved.floats[name])])
        assert_block(sglang, model, saved)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gptq", {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}),
        (
            "awq",
            {
                "quant_method": "auto-round",
                "bits": 4,
                "group_size": 128,
                "sym": False,
                "packing_format": "auto_round:auto_awq",
            },
        ),
        ("ct-int8", {"quant_method": "w8a8_int8"}),
        ("ct-fp8", {"quant_method": "w8a8_fp8"}),
    ],
)
def test_other_methods_with_the_same_tensors(sglang, checkpoint, tmp_path, monkeypatch, kind, settings):
    # SGLang 0.5.18 asks the GPU about Marlin even for auto-round's embedding.
    monkeypatch.setattr("sglang.srt.layers.quantization.marlin_utils.get_device_capability", lambda: (9, 0))
    saved = checkpoint(kind)
    config = json.loads((saved.folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    (tmp_path / "model.safetensors").symlink_to(saved.folder / "model.safetensors")
    with sglang.load(tmp_path, 1, 2) as model:
        assert_block(sglang, model, saved, 1, 2)


def test_experts_with_another_activation_are_left_to_sglang(sglang, checkpoint, log):
    with sglang.load(checkpoint("fp8-block").folder) as model:
        layer = model.get_submodule(BLOCK).mlp.experts
        layer.moe_runner_config.activation = "gelu"
        assert type(layer.quant_config.get_quant_method(layer, f"{BLOCK}.mlp.experts")).__name__ == "Fp8MoEMethod"
    assert "model.layers.*.mlp.experts: left to SGLang: its activation is gelu" in log.messages


def test_deterministic_inference_makes_octad_batch_invariant(sglang, checkpoint, monkeypatch):
    from sglang.srt.runtime_context import get_exec

    monkeypatch.setattr("octad._mode.batch_invariant", False)
    with sglang.load(checkpoint("fp8-block").folder) as model:
        layer = model.get_submodule(BLOCK).self_attn.o_proj
        assert not octad._mode.batch_invariant
        with get_exec().deterministic.override(enable_deterministic_inference=True):
            layer.quant_config.get_quant_method(layer, "o_proj")
    assert octad._mode.batch_invariant
