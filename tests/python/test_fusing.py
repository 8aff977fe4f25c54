"""Fused projections, against the same layers apart."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers

import octad
import reference
import stored_models
from octad.integrations.transformers import fuse
from stored_models import assert_like, logits

CASES = ["fp8-block", "fp8-static", "gptq-act-order", "ct-nvfp4"]
BIASED = {"num_hidden_layers": 1, "head_dim": 64, "intermediate_size": 256}


def products(model):
    """How many a forward pass runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits(model)
    return sum(event.name == "octad::linear" for event in profile.events())


def assert_same_state(model, expected):
    state, expected = model.state_dict(), expected.state_dict()
    assert list(state) == list(expected)
    for name in state:
        assert (state[name].dtype, state[name].shape) == (expected[name].dtype, expected[name].shape)
        assert torch.equal(state[name].flatten().view(torch.uint8), expected[name].flatten().view(torch.uint8)), name


def other_weights(model):
    """Its state with the rows of all codes reversed, twice the scales, and the opposite biases."""
    state = model.state_dict()
    for name, tensor in state.items():
        if name.endswith(("proj.weight", "weight_packed")):
            state[name] = tensor.view(torch.uint8).flip(0).view(tensor.dtype)
        elif name.endswith(("weight_g_idx", "bias")):
            state[name] = tensor.flip(0)
        elif name.endswith(("k_proj.weight_scale", "k_proj.weight_scale_inv", "input_scale")):
            state[name] = (2 * tensor.float()).to(tensor.dtype)
    return state


@pytest.mark.parametrize("case", CASES)
def test_state_and_results_are_those_of_the_layers_apart(tmp_path, device, case):
    folder, _ = stored_models.save(tmp_path, "llama", case, **BIASED)
    model, apart = (octad.load(folder, device=device, fuse=fuses) for fuses in (True, False))
    assert (products(model), products(apart)) == (4, 7)
    assert_same_state(model, apart)
    x = torch.randn(5, 192, dtype=torch.bfloat16, device=device)
    for name in (f"model.layers.0.{name}_proj" for name in ("self_attn.k", "self_attn.v", "mlp.up")):
        assert reference.relative_l2(model.get_submodule(name)(x), apart.get_submodule(name)(x).double()) <= 2**-8
    state = other_weights(apart)
    for each in (model, apart):
        each.load_state_dict(state)
    assert_same_state(model, apart)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert products(copied) == 4
        assert_like(logits(copied.cpu()), logits(apart.cpu()))


def test_each_part_keeps_its_own_scale():
    model = octad.quantize_model(stored_models.float_model("qwen3", num_hidden_layers=1), "fp8-tensor")
    fuse(model)
    attention = model.model.layers[0].self_attn
    parts = {attention.q_proj: 1, attention.k_proj: 2**-6, attention.v_proj: 2**-12}
    for part, scale in parts.items():
        codes = torch.ones(part.out_features, 128).to(torch.float8_e4m3fn)
        part.load(octad.QTensor.from_codes(codes, torch.tensor(float(scale)), "e4m3:tensor"))
    assert [part(torch.ones(1, 128)).unique().item() for part in parts] == [128, 2, 0.03125]
    assert products(model) == 4


def test_parts_that_end_inside_a_block_stay_apart(tmp_path):
    folder, twin = stored_models.save(tmp_path, "llama", "fp8-block", num_hidden_layers=1)
    model = octad.load(folder, device="cpu")
    assert products(model) == 7
    assert_like(logits(model), logits(twin))


def test_a_part_called_alone_sees_a_changed_input():
    model = octad.quantize_model(stored_models.float_model("qwen3", num_hidden_layers=1), "int4")
    fuse(model)
    mlp, x = model.model.layers[0].mlp, torch.randn(3, 128)
    mlp(x)
    mlp.gate_proj(x)
    assert not mlp.up_proj(x.zero_()).any()


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "olmo2"])
def test_norms_and_rotary_embeddings_give_transformers_results(device, architecture):
    stock = stored_models.float_model(architecture).to(device)
    model = copy.deepcopy(stock)
    fuse(model)
    ids = stored_models.ids().to(device)
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        steps = model.generate(ids, attention_mask=mask, **options).logits
    assert_like(torch.stack(steps), torch.stack(stock.generate(ids, attention_mask=mask, **options).logits))
    kernels = {event.name.removeprefix("octad::") for event in profile.events() if event.name.startswith("octad::")}
    assert kernels == {"gemma2": set(), "olmo2": {"rms_norm"}}.get(architecture, {"rms_norm", "rotary"})


def test_dropping_a_model_frees_it_at_once(tmp_path):
    folder, _ = stored_models.save(tmp_path, "qwen3", "gptq", num_hidden_layers=1)
    gc.disable()
    try:
        model = octad.load(folder, device="cpu")
        logits(model)
        parts = [weakref.ref(model.model.layers[0].self_attn.q_proj._packed), weakref.ref(model.lm_head.weight)]
        del model
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_fused_model_compiles_as_one_graph(tmp_path, device):
    folder, twin = stored_models.save(tmp_path, "qwen3", "gptq", num_hidden_layers=1)
    model = octad.load(folder, device=device)
    logits(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_like(logits(model), logits(twin))
    assert products(model) == 4


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_captured_step_sees_reloaded_weights(tmp_path, gpu, case):
    model = octad.load(stored_models.save(tmp_path, "llama", case, **BIASED)[0], device=gpu).bfloat16()
    cache, token = transformers.StaticCache(model.config, max_cache_len=8), stored_models.ids()[:, :1].to(gpu)
    before = model(token, past_key_values=cache).logits
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = model(token, past_key_values=cache).logits
    model.load_state_dict(other_weights(model))
    cache.reset()
    expected = model(token, past_key_values=cache).logits
    cache.reset()
    graph.replay()
    assert torch.equal(captured, expected)
    assert not torch.equal(captured, before)
