"""What only the plugin for vLLM has to see to."""

import gc
import pickle
import weakref

import pytest
import torch
from served_models import BLOCK, HIDDEN, save

import _octad_plugins
import reference


def test_an_unsupported_version_is_refused_by_name(vllm, monkeypatch):
    monkeypatch.setattr("vllm.version.__version__", "0.11.0")
    with pytest.raises(SystemExit, match=r"vLLM 0\.11\.0 is not among the supported versions"):
        _octad_plugins.vllm()


def test_the_user_may_accept_any_version(vllm, log, monkeypatch):
    monkeypatch.setattr("vllm.version.__version__", "9.0.0")
    monkeypatch.setenv("OCTAD_VLLM", "any-version")
    _octad_plugins.vllm()
    assert "vLLM 9.0.0 is not among the supported versions" in log.text


def test_direct_reloading_is_refused(vllm, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    with pytest.raises(SystemExit, match="VLLM_RELOAD_MODE must be layerwise"):
        _octad_plugins.vllm()


def test_the_config_reaches_worker_processes(vllm, checkpoint):
    with vllm.load(checkpoint("gptq-act-order").folder):
        config = pickle.loads(pickle.dumps(vllm.config.quant_config))
    assert type(config).__name__ == "OctadGPTQConfig"
    assert config.full_config["desc_act"]


def test_compiled_graphs_are_cached_apart_from_vllms_own(vllm, checkpoint):
    with vllm.load(checkpoint("fp8-block").folder):
        key = getattr(vllm.config, "compile_factors", None) or vllm.config.compute_hash
        ours = repr(key())
        vllm.config.additional_config.clear()
        assert repr(key()) != ours


def test_a_layer_traces_as_one_graph_and_sees_new_weights(vllm, checkpoint):
    x = torch.randn(3, HIDDEN).bfloat16()
    with vllm.load(checkpoint("awq").folder) as model:
        layer = model.get_submodule(BLOCK).self_attn.qkv_proj
        compiled = torch.compile(
            lambda x: layer.quant_method.apply(layer, x, layer.bias), fullgraph=True, backend="eager"
        )
        before = compiled(x)
        vllm.reload(model, checkpoint("awq", seed=1))
        assert torch.equal(compiled(x), layer.quant_method.apply(layer, x, layer.bias))
        assert not torch.equal(compiled(x), before)


def test_a_layer_that_neither_runs_is_refused(vllm, checkpoint, monkeypatch):
    with vllm.load(checkpoint("gptq-act-order").folder) as model:
        layer = model.get_submodule(BLOCK).self_attn.o_proj
        monkeypatch.setenv("OCTAD_PLUGIN_SKIP", "o_proj")
        with pytest.raises(ValueError, match="neither octad nor vLLM runs this layer"):
            layer.quant_config.get_quant_method(layer, f"{BLOCK}.self_attn.o_proj")


def test_a_model_that_is_let_go_frees_its_weights(vllm, checkpoint):
    with vllm.load(checkpoint("fp8-block").folder) as model:
        packed = weakref.ref(model.get_submodule(BLOCK).self_attn.o_proj._octad.module)
    del model, vllm.config
    gc.collect()
    assert packed() is None


def test_a_static_scale_does_not_reach_the_matrices_of_latent_attention(vllm, tmp_path, monkeypatch):
    # Under this scale the ones of an identity saturate at 0.127.
    monkeypatch.setattr("served_models.INPUT_SCALE", 0.001)
    saved = save(tmp_path, "ct-int8-static", model_type="deepseek_v3")
    with vllm.load(saved.folder) as model:
        keys = vllm.absorbed_keys(model.get_submodule(BLOCK).self_attn)
    assert reference.relative_l2(keys, saved.weight("self_attn.kv_b_proj").view(4, 256, 512)[:, :128].double()) < 0.004


def test_a_layer_that_its_model_dequantizes_is_left_to_vllm(vllm, checkpoint, log, monkeypatch):
    with vllm.load(checkpoint("fp8-block").folder) as model:
        layer = model.get_submodule(BLOCK).self_attn.o_proj
        # Its own method would look for a kernel, of which it has none for a CPU.
        monkeypatch.setattr("vllm.model_executor.layers.quantization.fp8.Fp8Config.get_quant_method", lambda *_: "own")
        assert layer.quant_config.get_quant_method(layer, f"{BLOCK}.self_attn.indexer.wk") == "own"
    assert "model.layers.*.self_attn.indexer.wk: left to vLLM: the model dequantizes its weights" in log.messages
