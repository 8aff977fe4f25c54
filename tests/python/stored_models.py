"""Tiny transformers models as quantized checkpoints, each with a float twin that transformers alone can run."""

import copy
import functools
import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import reference
import stored_layers

VOCABULARY = 70

# Six heads of 48 share two KV heads. So cuts between heads fall inside groups of 32, and 320 leaves a partial block.
_SIZES = {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 6, "num_key_value_heads": 2}
_HEADS = {"head_dim": 48}
_WIDE_HEADS = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 48}
_ROUTING = {"num_experts_per_tok": 2}
ARCHITECTURES = {
    "llama": _HEADS | {"attention_bias": True, "mlp_bias": True},
    "qwen3": _WIDE_HEADS | {"tie_word_embeddings": True},
    "olmo2": {"num_attention_heads": 4},
    "gemma2": _HEADS,
    "phi3": {"num_attention_heads": 4},
    "qwen3_moe": _HEADS | _ROUTING | {"num_experts": 5, "moe_intermediate_size": 160},
    "mixtral": _HEADS | _ROUTING | {"num_local_experts": 4, "intermediate_size": 256},
    "gpt_oss": _HEADS | _ROUTING | {"num_local_experts": 4, "intermediate_size": 160},
    "deepseek_v3": _LATENT
    | _ROUTING
    | {"num_key_value_heads": 6, "n_routed_experts": 4, "moe_intermediate_size": 128}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}
_PROJECTION = re.compile(r"(.*\.layers\.\d+\..*(?:_proj|_proj_with_mqa|\.w\d))\.weight")


def float_model(architecture: str, **changes) -> transformers.PreTrainedModel:
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    settings = _SIZES | tokens | {"num_hidden_layers": 2, "initializer_range": 0.1} | ARCHITECTURES[architecture]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **settings | changes)
    )
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 10
    return model.eval()


def save(folder: Path, architecture: str, case: str, also: tuple[str, ...] = (), files: int = 1, **changes):
    """Writes `folder / "quantized"`, with all projections and the layers in `also` stored so. Gives it and the twin."""
    model = float_model(architecture, **changes)
    model.save_pretrained(folder / "float")
    config = json.loads((folder / "float" / "config.json").read_text())
    floats, tensors = load_file(folder / "float" / "model.safetensors"), {}
    make, settings = stored_layers.CASES[case].make, stored_layers.CASES[case].settings
    # Random codes stand for large weights, so the norms before them are made small.
    shrink = 1 / (make(128, 128)[1].std() * config["hidden_size"] ** 0.5)
    for name, tensor in floats.items():
        path = name.removesuffix(".weight")
        if architecture == "gpt_oss" and name.endswith("_proj"):
            settings = {"quant_method": "mxfp4"}
            stored, values = zip(*(stored_layers.fp4(*matrix.T.shape, "blocks") for matrix in tensor), strict=True)
            tensors |= {f"{name}_{key}": torch.stack([one[key] for one in stored]) for key in stored[0]}
            floats[name] = torch.stack(values).mT
        elif architecture != "gpt_oss" and (_PROJECTION.fullmatch(name) or (path != name and path in also)):
            stored, floats[name] = make(*tensor.shape)
            tensors |= stored_layers.named(path, stored)
        else:
            floats[name] = tensors[name] = tensor * shrink if "layernorm" in name else tensor.clone()
    stored_layers.save(folder / "twin", None, floats, **config)
    stored_layers.save(folder / "quantized", settings, tensors, files, **config)
    return folder / "quantized", transformers.AutoModelForCausalLM.from_pretrained(folder / "twin", use_kernels=False)


def save_adapter(twin, folder: Path, **settings) -> torch.Tensor:
    """Has PEFT make a random LoRA adapter for a float model. Gives PEFT's logits with it."""
    import peft

    model = peft.get_peft_model(copy.deepcopy(twin), peft.LoraConfig(r=4, lora_alpha=8, **settings)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.5)
    model.save_pretrained(folder, save_embedding_layers=False)
    assert reference.relative_l2(logits(model), logits(twin).double()) > 0.01
    return logits(model)


@functools.cache
def ids() -> torch.Tensor:
    """Two sequences, with the first and the last token of the vocabulary."""
    tokens = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
    tokens[0, :2] = torch.tensor([0, VOCABULARY - 1])
    return tokens


@torch.no_grad()
def logits(model) -> torch.Tensor:
    return model(ids().to(model.device)).logits.cpu()


def assert_like(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Both come from float32 models, which differ only in the order of their sums."""
    assert actual.shape == expected.shape
    assert reference.relative_l2(actual, expected.double()) <= 1e-4
