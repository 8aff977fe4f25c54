"""`quantize_model` on transformers' mixtures of experts."""

import copy
import io

import pytest
import torch
from torch import nn

import octad
import reference
import weight_operands
from octad.nn import Experts, Linear

_SIZES = {
    "vocab_size": 64,
    "hidden_size": 80,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": None,
}
_OWN_SIZES = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 136},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 40,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    "mixtral": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 32, "head_dim": 16},
}
_TOKENS = torch.arange(18).view(2, 9)


def build(architecture, **changes):
    import transformers

    config = transformers.AutoConfig.for_model(architecture, **{**_SIZES, **_OWN_SIZES[architecture], **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            # gpt-oss's gates then pass its limit of 7.
            parameter.normal_(std=0.5 if ".experts.gate_up" in name else 0.1)
    return model


def names_of(model, kind):
    return [name for name, module in model.named_modules() if type(module) is kind]


def dequantized(model, quantized, format):
    """A copy of `model` whose weights are the values of those that `quantized` has."""

    def round_trip(weight):
        weight.copy_(weight_operands.values(octad.quantize(weight, format)))

    twin = copy.deepcopy(model)
    for name in names_of(quantized, Linear):
        round_trip(twin.get_submodule(name).weight)
    for name in names_of(quantized, Experts):
        experts = twin.get_submodule(name)
        for stack in (experts.gate_up_proj, experts.down_proj):
            round_trip(stack.mT if experts.is_transposed else stack)
    return twin


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [
        *((name, scheme) for name in ("qwen3_moe", "deepseek_v3", "gpt_oss") for scheme in reference.WEIGHT_SCHEMES),
        ("mixtral", "int4"),
        ("qwen2_moe", "int4"),
    ],
)
def test_logits_are_those_of_the_dequantized_model(device, architecture, scheme):
    model = build(architecture)
    quantized = octad.quantize_model(copy.deepcopy(model).to(device), scheme)
    assert len(names_of(quantized, Experts)) == (1 if architecture == "deepseek_v3" else 2)
    assert not any(parameter.dim() == 3 for parameter in quantized.parameters())
    expected = dequantized(model, quantized, reference.WEIGHT_SCHEMES[scheme])(_TOKENS).logits
    assert reference.relative_l2(quantized(_TOKENS.to(device)).logits.cpu(), expected.double()) <= 1e-4


@pytest.mark.parametrize("scheme", ["fp8-block", "int8"])
def test_a_bfloat16_model_generates_and_survives_a_pickle(device, scheme):
    model = octad.quantize_model(build("gpt_oss").to(device, torch.bfloat16), scheme)
    answer = model.generate(_TOKENS.to(device), max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert answer.shape == (2, 12)
    file = io.BytesIO()
    torch.save(model.model.layers[0].mlp, file)
    file.seek(0)
    x = torch.randn(1, 3, 80).to(device, torch.bfloat16)
    reference.assert_same_bits(torch.load(file, weights_only=False)(x)[0], model.model.layers[0].mlp(x)[0])


def test_routers_stay_float():
    model = octad.quantize_model(build("qwen2_moe", num_hidden_layers=1), "int4")
    assert names_of(model, nn.Linear) == ["model.layers.0.mlp.shared_expert_gate", "lm_head"]
    block = {"gate": nn.Sequential(nn.Linear(4, 2)), "experts": nn.ModuleDict({"gate": nn.Linear(4, 4)})}
    model = octad.quantize_model(nn.ModuleDict({**block, "gate_proj": nn.Linear(4, 4)}), "int4")
    assert names_of(model, nn.Linear) == ["gate.0"]


@pytest.mark.parametrize(("skip", "layers"), [("experts", []), ("layers.0", [1]), ("down_proj", []), ("gate", [0, 1])])
def test_skip_names_experts_too(skip, layers):
    model = octad.quantize_model(build("mixtral"), "int4", skip=skip)
    assert names_of(model, Experts) == [f"model.layers.{layer}.mlp.experts" for layer in layers]


@pytest.mark.parametrize(
    ("architecture", "changes", "reason"),
    [("mixtral", {"hidden_act": "gelu"}, "their gating is neither"), ("llama4_text", {}, "they are not called with")],
)
def test_other_experts_stay_with_a_warning(architecture, changes, reason):
    model = build(architecture, **changes)
    with pytest.warns(UserWarning, match=rf"the experts model\.layers\.0\.\w+\.experts and 1 more stay .*: {reason}"):
        octad.quantize_model(model, "int4")
    assert names_of(model, Linear)
    assert not names_of(model, Experts)


def test_a_limit_counts_only_before_the_activation():
    def before(gate, up):
        return nn.functional.silu(gate.clamp(max=3)) * up.clamp(-3, 3)

    def after(gate, up):
        return nn.functional.silu(gate).clamp(max=3) * up.clamp(-3, 3)

    model = build("mixtral")
    for layer, gating in zip(model.model.layers, (before, after), strict=True):
        layer.mlp.experts.limit = 3
        layer.mlp.experts._apply_gate = lambda gate_up, gating=gating: gating(*gate_up.chunk(2, -1))
    with pytest.warns(UserWarning, match=r"the experts model\.layers\.1\.mlp\.experts stay"):
        octad.quantize_model(model, "int4")
    assert model.model.layers[0].mlp.experts.limit == 3


def test_a_refusal_names_the_stack_and_changes_nothing():
    model = build("mixtral")
    model.model.layers[1].mlp.experts.double()
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.gate_up_proj: expected dtype .*, got float64"):
        octad.quantize_model(model, "int4")
    assert not names_of(model, Linear) + names_of(model, Experts)
