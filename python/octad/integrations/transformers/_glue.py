"""Gives the steps between a model's products to octad's kernels: one launch each, where torch takes eight or ten."""

import inspect
from functools import cache, wraps
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from octad._norm import rms_norm
from octad._rotary import rotary
from octad.integrations.transformers._overriding import override

# These turn whole heads by halves, and use the queries and keys for nothing else, so they may be turned in place.
_PLAIN_ROTARY = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


class RmsNorm(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, variance_epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.variance_epsilon = variance_epsilon

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, eps=self.variance_epsilon)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.variance_epsilon}"


def use_own_norms(model: Any) -> None:
    for name, module in list(model.named_modules()):
        # Hooks, accelerate's too, would be lost with the module.
        is_hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        # A norm that is kept in a wider type than the model also gives its result in that type.
        if _is_plain_norm(module.__class__) and not is_hooked and module.weight.dtype == model.dtype:
            model.set_submodule(name, RmsNorm(module.weight, module.variance_epsilon).train(module.training))


@cache
def _is_plain_norm(kind: Any) -> bool:
    """transformers has a class for each model, and some add 1 to the weight or take a gate: so it is tried."""
    if not kind.__name__.endswith("RMSNorm") or not kind.__module__.startswith("transformers.models."):
        return False
    arguments = [list(inspect.signature(method).parameters)[1:] for method in (kind.__init__, kind.forward)]
    if arguments != [["hidden_size", "eps"], ["hidden_states"]]:
        return False
    x, weight = torch.linspace(-1, 2, 32, dtype=torch.float32, device="cpu").view(2, 16)
    norm = kind(16, eps=0.25)
    norm.weight = torch.nn.Parameter(weight)
    is_same = torch.allclose(norm(x[None]), rms_norm(x[None], weight, eps=0.25))
    return is_same and getattr(norm, "variance_epsilon", None) == 0.25


def use_own_rotary(model: Any) -> None:
    if model.config.model_type not in _PLAIN_ROTARY or model.is_custom_code():
        return
    embedding = model.base_model.rotary_emb
    if _attach_table not in embedding._forward_hooks.values():
        embedding.register_forward_hook(_attach_table)
        for layer in model.base_model.layers:
            override(layer.self_attn, _turning_methods)


def _attach_table(_embedding: object, inputs: tuple[Tensor, ...], angles: tuple[Tensor, Tensor]) -> None:
    """The table has a row for each token of this call, and travels to every layer with the cosines."""
    if not torch.compiler.is_compiling():
        cos, sin = angles
        half = cos.shape[-1] // 2
        table = torch.cat((cos[..., :half], sin[..., :half]), dim=-1).expand(len(inputs[0]), -1, -1).flatten(0, 1)
        vars(cos)["_octad_table"] = (torch.arange(len(table), device=table.device), table)


def _turning_methods(attention: Any) -> dict[str, Any]:
    """Its own code, but with `turn` for the global function that it calls."""
    code = inspect.unwrap(attention.forward)
    original = code.__globals__["apply_rotary_pos_emb"]

    def turn(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        if not hasattr(cos, "_octad_table"):
            return original(q, k, cos, sin)
        positions, table = cos._octad_table
        query, key = (heads.detach().transpose(1, 2).view(-1, heads.shape[1], heads.shape[3]) for heads in (q, k))
        rotary(positions, query, key, table)
        return q, k

    own = FunctionType(code.__code__, {**code.__globals__, "apply_rotary_pos_emb": turn}, argdefs=code.__defaults__)
    # Newer releases have a wrapper that gives this argument its new name.
    renamed = {"past_key_values"}.difference(inspect.signature(code).parameters)

    @wraps(attention.forward)
    def forward(*arguments: Any, **options: Any) -> Any:
        # The compiler makes one kernel of torch's steps too.
        if torch.compiler.is_compiling() or not renamed.isdisjoint(options):
            return attention.forward(*arguments, **options)
        return own(*arguments, **options)

    return {"forward": forward}
