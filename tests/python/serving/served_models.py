"""Quantized checkpoints of one small block, with the weights that they stand for.

The sizes make two ranks cut blocks and groups of 128 in half, and four ranks share each key-value head.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

import octad
import reference
from octad.checkpoint._writers import writer_for

HIDDEN, INNER, EXPERTS, HEADS, KV_HEADS, HEAD, VOCABULARY = 256, 384, 4, 4, 2, 64, 128
BLOCK = "model.layers.0"

# It saturates int8 at 1.27, so a layer that ignored it would be seen.
INPUT_SCALE = 0.01

_COMMON = {
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "max_position_embeddings": 64,
    "moe_intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 1,
    "tie_word_embeddings": False,
    "vocab_size": VOCABULARY,
}
_CONFIGS = {
    "qwen2_moe": {
        "architectures": ["Qwen2MoeForCausalLM"],
        "num_experts": EXPERTS,
        "num_key_value_heads": KV_HEADS,
        "shared_expert_intermediate_size": INNER,
    },
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": HEAD,
        "num_experts": EXPERTS,
        "num_key_value_heads": KV_HEADS,
    },
    "deepseek_v3": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "first_k_dense_replace": 0,
        "kv_lora_rank": 512,
        "moe_layer_freq": 1,
        "n_group": 1,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "num_key_value_heads": HEADS,
        "q_lora_rank": 128,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32},
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "v_head_dim": 128,
    },
    "phi3": {"architectures": ["Phi3ForCausalLM"], "num_key_value_heads": KV_HEADS, "pad_token_id": 0},
}


class Kind(NamedTuple):
    weights: str
    activations: str | None = None
    # "gptq", "awq" or "compressed-tensors", unless it is the writers' own choice; "fp8" for a scale per tensor.
    method: str | None = None
    is_static: bool = False
    has_act_order: bool = False


KINDS = {
    "fp8-block": Kind("e4m3:128x128", "e4m3:1x128"),
    "fp8-ue8m0": Kind("e4m3:128x128:e8m0", "e4m3:1x128:e8m0"),
    "fp8-static": Kind("e4m3:tensor", "e4m3:tensor", "fp8", is_static=True),
    "ct-fp8": Kind("e4m3:row", "e4m3:row"),
    "ct-fp8-block": Kind("e4m3:128x128", "e4m3:1x128", "compressed-tensors"),
    "ct-int8": Kind("int8:row", "int8:row"),
    "ct-int8-static": Kind("int8:tensor", "int8:tensor", is_static=True),
    "ct-int8-weights": Kind("int8:row"),
    "ct-int4": Kind("int4:1x32"),
    "ct-uint4": Kind("uint4:1x128"),
    "ct-mxfp4": Kind("mxfp4"),
    "ct-mxfp8": Kind("mxfp8", "mxfp8", "compressed-tensors"),
    "ct-nvfp4": Kind("nvfp4", "nvfp4", is_static=True),
    "gptq": Kind("int4:1x128", method="gptq"),
    "gptq-rows": Kind("int8:row", method="gptq"),
    "gptq-3-bit": Kind("uint3:1x64", method="gptq"),
    "gptq-act-order": Kind("uint4:1x128", method="gptq", has_act_order=True),
    "awq": Kind("uint4:1x128", method="awq"),
}
SGLANG_KINDS = {"int8-block": Kind("int8:128x128", "int8:1x128"), "mxfp8": Kind("mxfp8", "mxfp8")}


class Saved(NamedTuple):
    folder: Path
    kind: Kind
    tensors: dict[str, torch.Tensor]
    # Those of the same model without quantization, in float32.
    floats: dict[str, torch.Tensor]

    def weight(self, name):
        return self.floats[f"{BLOCK}.{name}.weight"]


def _mlp(name):
    shapes = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
    return {f"{name}.{part}": shape for part, shape in shapes.items()}


def _shapes(model_type):
    """Those of the linear layers that may be quantized, and of all other tensors of the block."""
    queries, keys = HEADS * HEAD, KV_HEADS * HEAD
    others = {"input_layernorm.weight": (HIDDEN,), "post_attention_layernorm.weight": (HIDDEN,)}
    if model_type == "phi3":
        fused = {"self_attn.qkv_proj": (queries + 2 * keys, HIDDEN), "mlp.gate_up_proj": (2 * INNER, HIDDEN)}
        return fused | {"self_attn.o_proj": (HIDDEN, queries), "mlp.down_proj": (HIDDEN, INNER)}, others
    others["mlp.gate.weight"] = (EXPERTS, HIDDEN)
    attention = {"q_proj": (queries, HIDDEN), "k_proj": (keys, HIDDEN), "v_proj": (keys, HIDDEN)}
    if model_type == "qwen2_moe":
        others |= {f"self_attn.{name}.bias": shape[:1] for name, shape in attention.items()}
        others["mlp.shared_expert_gate.weight"] = (1, HIDDEN)
        attention["o_proj"], shared = (HIDDEN, queries), _mlp("mlp.shared_expert")
    elif model_type == "qwen3_moe":
        others |= {"self_attn.q_norm.weight": (HEAD,), "self_attn.k_norm.weight": (HEAD,)}
        attention["o_proj"], shared = (HIDDEN, queries), {}
    else:
        attention = {"q_a_proj": (128, HIDDEN), "q_b_proj": (HEADS * 192, 128), "kv_a_proj_with_mqa": (576, HIDDEN)}
        attention |= {"kv_b_proj": (HEADS * 256, 512), "o_proj": (HIDDEN, HEADS * 128)}
        others |= {"self_attn.q_a_layernorm.weight": (128,), "self_attn.kv_a_layernorm.weight": (512,)}
        others["mlp.gate.e_score_correction_bias"], shared = (EXPERTS,), _mlp("mlp.shared_experts")
    linears = {f"self_attn.{name}": shape for name, shape in attention.items()} | shared
    for expert in range(EXPERTS):
        linears |= _mlp(f"mlp.experts.{expert}")
    return linears, others


def _uneven(shape):
    """Magnitudes differ between layers and between blocks, so that a scale in the wrong place shows."""
    steps = torch.randint(-1, 2, (-(-shape[0] // 128), shape[1] // 128)) + torch.rand(())
    sizes = (2.0**steps).repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0]]
    return (torch.randn(shape) * sizes * 0.5 / shape[1] ** 0.5).bfloat16()


def _in_act_order(q, seed):
    """Layers with one input share the order."""
    order = torch.randperm(q.shape[1], generator=torch.Generator().manual_seed(seed))
    index = (order // q.format.block[1]).int()
    return octad.QTensor.from_codes(q.codes[:, order], q.scales, q.format, q.zeros, group_index=index)


def save(folder, kind, *, model_type="qwen2_moe", seed=0, plain=(), without=None):
    """Layers whose names contain one of `plain` are not quantized. The tensor `without` is left out."""
    kind = (KINDS | SGLANG_KINDS)[kind]
    torch.manual_seed(seed)
    linears, others = _shapes(model_type)
    shapes = {f"{BLOCK}.{name}": shape for name, shape in others.items()} | {"model.norm.weight": (HIDDEN,)}
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, HIDDEN))
    tensors = {name: (torch.randn(shape) / 8 + ("norm" in name)).bfloat16() for name, shape in shapes.items()}
    floats = {name: tensor.float() for name, tensor in tensors.items()}

    scheme = octad.Scheme(kind.weights, kind.activations)
    writer = writer_for([scheme], None if kind.method == "fp8" else kind.method)
    skipped = ["lm_head", *(name.removesuffix(".weight") for name in shapes if name.endswith("gate.weight"))]
    for name, shape in linears.items():
        name, weight = f"{BLOCK}.{name}", _uneven(shape)
        if any(part in name for part in plain):
            skipped.append(name)
            tensors[f"{name}.weight"], floats[f"{name}.weight"] = weight, weight.float()
            continue
        q = writer.quantize(weight, scheme.weights)
        if kind.has_act_order:
            q = _in_act_order(q, sum(name.rpartition(".")[0].encode()))
        tensors |= writer.layer(name, q, scheme.activations, torch.tensor(INPUT_SCALE) if kind.is_static else None)
        floats[f"{name}.weight"] = q.dequantize()
    settings = writer.config(skipped)
    if kind.method == "fp8":
        settings = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": skipped}

    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if name != f"{BLOCK}.{without}"}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {"model_type": model_type, **_COMMON, **_CONFIGS[model_type], "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return Saved(folder, kind, tensors, floats)


def _product(saved, x, weight):
    """A CPU quantizes only int8 activations."""
    if saved.kind.activations == "int8:tensor":
        x = (x.float() / INPUT_SCALE).round().clamp(-128, 127) * INPUT_SCALE
    return x.double() @ weight.double().T


def _assert_close(saved, y, exact, products=1):
    """Rounding x to int8 costs up to 1% in each product, and rounding weights or results to bfloat16 0.3%."""
    step = 0.012 if (saved.kind.activations or "").startswith("int8") else 0.004
    assert y.shape == exact.shape
    assert reference.relative_l2(y, exact) < step * products


def assert_linear(saved, layer, weight, bias=None):
    x = torch.randn(5, weight.shape[1]).bfloat16()
    y = layer.quant_method.apply(layer, x, layer.bias)
    assert type(layer.quant_method).__name__ == "OctadLinearMethod"
    _assert_close(saved, y, _product(saved, x, weight) + (0 if bias is None else bias))


def assert_experts(saved, run, *, experts=range(EXPERTS), inner=slice(None)):
    """`run(x, ids, weights)` gives the part of the sum that `experts` have, and `inner` of each."""
    x, ids, weights = torch.randn(12, HIDDEN).bfloat16(), torch.rand(12, EXPERTS).topk(2).indices, torch.rand(12, 2)
    exact = torch.zeros(x.shape, dtype=torch.float64)
    for expert in experts:
        gate, up, down = (saved.weight(f"mlp.experts.{expert}.{part}_proj") for part in ("gate", "up", "down"))
        hidden = torch.nn.functional.silu(_product(saved, x, gate[inner])) * _product(saved, x, up[inner])
        exact += (weights * (ids == expert)).sum(1, keepdim=True) * _product(saved, hidden, down[:, inner])
    _assert_close(saved, run(x, ids.int(), weights), exact, products=3)


def assert_block(engine, model, saved, rank=0, ranks=1, *, expert_parallel=False):
    """Every quantized layer of `qwen2_moe` computes this rank's share."""

    def share(size, place=rank, places=ranks):
        return slice(place * size // places, (place + 1) * size // places)

    block = model.get_submodule(BLOCK)
    queries, inner = share(HEADS * HEAD), share(INNER)
    keys = share(KV_HEADS * HEAD, rank * min(ranks, KV_HEADS) // ranks, min(ranks, KV_HEADS))
    cuts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    weight, bias = (
        torch.cat([saved.floats[f"{BLOCK}.self_attn.{name}.{key}"][cut] for name, cut in cuts.items()])
        for key in ("weight", "bias")
    )
    assert_linear(saved, block.self_attn.qkv_proj, weight, bias)
    assert_linear(saved, block.self_attn.o_proj, saved.weight("self_attn.o_proj")[:, queries])
    gate, up, down = (saved.weight(f"mlp.shared_expert.{part}_proj") for part in ("gate", "up", "down"))
    assert_linear(saved, block.mlp.shared_expert.gate_up_proj, torch.cat([gate[inner], up[inner]]))
    assert_linear(saved, block.mlp.shared_expert.down_proj, down[:, inner])
    cut = {"experts": range(EXPERTS)[share(EXPERTS)]} if expert_parallel else {"inner": inner}
    assert_experts(saved, engine.experts_of(block), **cut)
