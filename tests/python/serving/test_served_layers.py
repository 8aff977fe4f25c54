"""Each engine's loader builds its own model from a quantized checkpoint, and octad runs the layers."""

import pytest
import torch
from served_models import BLOCK, KINDS, SGLANG_KINDS, assert_block, assert_experts, assert_linear

import reference


def packed_buffers(model):
    modules = [layer._octad.module for layer in model.modules() if hasattr(layer, "_octad")]
    buffers = [[each._packed] if hasattr(each, "_packed") else [s.buffer for s in each._stacks] for each in modules]
    return [buffer for own in buffers for buffer in own]


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (1, 2), (2, 4)])
@pytest.mark.parametrize("kind", [*KINDS, *SGLANG_KINDS])
def test_a_rank_computes_its_share(engine, checkpoint, kind, rank, ranks):
    if kind in SGLANG_KINDS and engine.name != "sglang":
        pytest.skip("only SGLang has this method")
    saved = checkpoint(kind)
    with engine.load(saved.folder, rank, ranks) as model:
        assert_block(engine, model, saved, rank, ranks)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("kind", ["fp8-block", "fp8-static", "awq"])
def test_expert_parallelism(engine, checkpoint, kind, rank):
    saved = checkpoint(kind)
    with engine.load(saved.folder, rank, 2, expert_parallel=True) as model:
        assert_block(engine, model, saved, rank, 2, expert_parallel=True)


@pytest.mark.parametrize("kind", ["fp8-block", "fp8-static", "ct-uint4", "awq"])
def test_layers_that_are_stored_fused(engine, checkpoint, kind):
    saved = checkpoint(kind, model_type="phi3")
    with engine.load(saved.folder, 1, 2) as model:
        block = model.get_submodule(BLOCK)
        qkv, gate_up = saved.weight("self_attn.qkv_proj"), saved.weight("mlp.gate_up_proj")
        assert_linear(saved, block.self_attn.qkv_proj, torch.cat([qkv[128:256], qkv[320:384], qkv[448:]]))
        if engine.name == "sglang":  # vLLM does not shard this layer of Phi-3 by its parts.
            assert_linear(saved, block.mlp.gate_up_proj, torch.cat([gate_up[192:384], gate_up[576:]]))


@pytest.mark.parametrize("kind", ["fp8-block", "ct-fp8"])
def test_deepseek_derives_its_matrices_from_kv_b_proj(engine, checkpoint, kind):
    first, second = (checkpoint(kind, model_type="deepseek_v3", seed=seed) for seed in (0, 1))
    with engine.load(first.folder, 1, 2) as model:
        for saved in (first, second):
            if saved is second:
                engine.reload(model, saved)
            block = model.get_submodule(BLOCK)
            attention, weight = block.self_attn, saved.weight("self_attn.kv_b_proj")[512:]
            assert_linear(saved, attention.kv_b_proj, weight)
            fused = getattr(attention, "fused_qkv_a_proj", None) or attention.fused_qkv_a_proj_with_mqa
            parts = [saved.weight(f"self_attn.{name}") for name in ("q_a_proj", "kv_a_proj_with_mqa")]
            assert_linear(saved, fused, torch.cat(parts))
            assert_experts(saved, engine.experts_of(block), inner=slice(192, None))

            # Away from a GPU, SGLang rounds these to FP8 again under one scale.
            keys = weight.view(2, 256, 512)[:, :128]
            assert reference.relative_l2(engine.absorbed_keys(attention), keys.double()) < 0.04


def test_blocks_that_no_rank_cuts_stay_whole(engine, checkpoint, log):
    with engine.load(checkpoint("fp8-block", model_type="deepseek_v3").folder):
        lines = {record.message for record in log.records if record.name == "octad.plugins"}
    assert len(lines) == 7
    assert all(line.endswith("weights e4m3:128x128, activations e4m3:1x128") for line in lines)


@pytest.mark.parametrize("kind", ["fp8-block", "gptq", "ct-uint4"])
def test_one_copy_of_the_weights_stays(engine, checkpoint, kind):
    saved = checkpoint(kind)
    with engine.load(saved.folder) as model:
        held = sum(tensor.nbytes for tensor in (*model.parameters(), *packed_buffers(model)))
        assert held < 1.1 * sum(tensor.nbytes for tensor in saved.tensors.values())
        with pytest.raises(RuntimeError, match="_proj is packed"):
            model.state_dict()


@pytest.mark.parametrize("kind", KINDS)
def test_new_weights_go_into_the_same_memory(engine, checkpoint, kind):
    first, second = (checkpoint(kind, seed=seed) for seed in (0, 1))
    with engine.load(first.folder, 1, 2) as model:
        buffers = [buffer.data_ptr() for buffer in packed_buffers(model)]
        for saved in (second, first):
            engine.reload(model, saved)
            assert_block(engine, model, saved, 1, 2)
        assert buffers == [buffer.data_ptr() for buffer in packed_buffers(model)]


def test_weights_that_would_never_be_packed_are_refused(engine, checkpoint):
    saved = checkpoint("fp8-block")
    name = f"{BLOCK}.self_attn.o_proj.weight"
    with engine.load(saved.folder) as model, pytest.raises(RuntimeError, match="o_proj is packed"):
        model.load_weights([(name, saved.tensors[name])])


@pytest.mark.parametrize("kind", ["fp8-static", "gptq", "ct-uint4"])
def test_dummy_weights_give_way_to_real_ones(engine, checkpoint, kind):
    saved = checkpoint(kind)
    with engine.load(saved.folder, load_format="dummy") as model:
        engine.reload(model, saved)
        assert_block(engine, model, saved)


@pytest.mark.parametrize("kind", ["fp8-block", "ct-fp8", "gptq", "awq"])
def test_skipped_layers_stay_unquantized(engine, checkpoint, kind):
    with engine.load(checkpoint(kind, plain=("o_proj",)).folder) as model:
        attention = model.get_submodule(BLOCK).self_attn
        assert type(attention.o_proj.quant_method).__name__ == "UnquantizedLinearMethod"
        assert type(attention.qkv_proj.quant_method).__name__ == "OctadLinearMethod"


@pytest.mark.parametrize(
    ("kind", "tensor", "message"),
    [
        ("fp8-block", "self_attn.k_proj.weight_scale_inv", "qkv_proj: weight_scale_inv is missing"),
        ("fp8-static", "mlp.experts.2.up_proj.weight_scale", "experts: w13_weight_scale is missing"),
        ("awq", "self_attn.o_proj.qzeros", "o_proj: qzeros is missing"),
    ],
)
def test_a_missing_tensor_is_named(engine, checkpoint, kind, tensor, message):
    with pytest.raises(ValueError, match=message), engine.load(checkpoint(kind, without=tensor).folder):
        pass


def test_the_user_can_leave_layers_to_the_engine(engine, checkpoint, log, monkeypatch):
    with engine.load(checkpoint("fp8-block").folder) as model:
        layer = model.get_submodule(BLOCK).self_attn.o_proj
        monkeypatch.setenv("OCTAD_PLUGIN_SKIP", "self_attn.o_proj, gate")
        names = ("self_attn.o_proj", "self_attn.wo_a", "mlp.gate_up_proj")
        methods = [type(layer.quant_config.get_quant_method(layer, f"{BLOCK}.{name}")).__name__ for name in names]
    assert methods == ["Fp8LinearMethod", "Fp8LinearMethod", "OctadLinearMethod"]
    assert f"model.layers.*.self_attn.o_proj: left to {engine.plugin.name}: OCTAD_PLUGIN_SKIP names it" in log.messages


def test_a_row_parallel_layer_writes_into_its_callers_buffer(sglang, checkpoint):
    with sglang.load(checkpoint("ct-fp8").folder) as model:
        layer, x = model.get_submodule(BLOCK).self_attn.o_proj, torch.randn(3, 256).bfloat16()
        output = torch.empty_like(x)
        assert layer(x, output_tensor=output)[0] is output
        assert torch.equal(output, layer(x)[0])
        with pytest.raises(ValueError, match=r"output: expected shape \[1, 256\], got \[3, 256\]"):
            layer(x[:1], output_tensor=output)


def test_rms_norm_takes_an_empty_batch_and_a_residual_that_is_its_input(sglang):
    from sglang.srt.layers.layernorm import RMSNorm

    norm, empty, x = RMSNorm(256).bfloat16(), torch.empty(0).bfloat16(), torch.randn(3, 256).bfloat16()
    assert norm.forward_cuda(empty) is empty
    expected = norm.forward_native(x, x)
    torch.testing.assert_close(norm.forward_cpu(x, x), expected)


@pytest.mark.parametrize("kind", ["fp8-static", "awq"])
def test_updates_refill_memory_that_sglang_had_released(sglang, checkpoint, kind):
    saved = checkpoint(kind)
    with sglang.load(saved.folder, enable_memory_saver=True) as model:
        for tensor in (*packed_buffers(model), *model.parameters()):
            tensor.data.view(-1).view(torch.uint8).fill_(255)
        for named in saved.tensors.items():
            assert sglang.updater(model).update_weights_from_tensor([named])[0]
        assert_block(sglang, model, saved)


def test_act_order_is_left_to_sglang_if_it_may_release_the_weights(sglang, checkpoint, log):
    from octad.integrations.sglang import _configs

    with sglang.load(checkpoint("gptq-act-order").folder) as model:
        layer = model.get_submodule(BLOCK).self_attn.o_proj
    with sglang.load(checkpoint("awq").folder, enable_memory_saver=True):
        assert _configs.choose_method(_configs._gptq, lambda *_: "own", layer.quant_config, layer, "o_proj") == "own"
    assert "o_proj: left to SGLang: it has act-order, and --enable-memory-saver is set" in log.messages
