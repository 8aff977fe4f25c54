"""LoRA stacking, of `sglang.srt.lora.lora`."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octad.compat.sglang._errors import fail

__all__ = ["LoRAAdapter"]


def _stack(
    names: Sequence[str], weights: dict[str, Tensor], fused: str, parts: Sequence[str], shares: Sequence[int]
) -> None:
    """Replaces the matrices of `parts` by one of `fused`. Their outputs are in the proportion of their `shares`."""
    # The later parts must be whole words: `v_proj` also ends `kv_proj`.
    patterns = (parts[0], rf"(?<!\w)(?:{'|'.join(parts[1:])})")
    for name in list(names):
        if fused in name:
            if "lora_A" in name:
                weights[name] = torch.cat([weights[name]] * len(parts), -2)
            continue
        found = re.search(patterns[0], name) or re.search(patterns[1], name)
        if found is None or name not in weights:
            continue
        before, after = name[: found.start()], name[found.end() :]
        keys = [before + part + after for part in parts]
        given = {i: weights[key] for i, key in enumerate(keys) if key in weights and weights[key].numel() != 0}
        if not given:
            continue
        # k and v have one size, so the last part that is there is the best guide to one that is not.
        last, model = next(reversed(given.items()))
        rows = [model.shape[-2] * share // shares[last] if "lora_B" in name else model.shape[-2] for share in shares]
        stacked = [
            given[i] if i in given else model.new_zeros((*model.shape[:-2], rows[i], model.shape[-1]))
            for i in range(len(parts))
        ]
        weights[before + fused + after] = torch.cat(stacked, -2)
        for key in keys:
            weights.pop(key, None)


class LoRAAdapter:
    """Stacks the matrices of an adapter as a model's fused layers need them, with zeros for parts that it leaves out.

    `config` has `r` and `lora_alpha`. The heads in `base_hf_config` give the size of a missing q, or k and v.
    """

    def __init__(
        self,
        uid: str,
        config: Any,
        base_hf_config: Any,
        load_config: object,
        lora_backend: object,
        base_model: torch.nn.Module | None = None,
    ) -> None:
        if config.r <= 0:
            fail("config.r", "a positive rank", config.r)
        self.uid, self.config, self.base_hf_config = uid, config, base_hf_config
        self.load_config, self.lora_backend, self.base_model = load_config, lora_backend, base_model
        self.scaling = config.lora_alpha / config.r

    def normalize_qkv_proj(self, weight_names: Sequence[str], weights: dict[str, Tensor]) -> None:
        """Stacks q, k and v of one layer's `weights` in place. A `lora_A` that is fused already is repeated."""
        model = getattr(self, "base_hf_config", None)
        heads = getattr(model, "num_attention_heads", 1)
        kv_heads = getattr(model, "num_key_value_heads", None) or heads
        _stack(weight_names, weights, "qkv_proj", ("q_proj", "k_proj", "v_proj"), (heads, kv_heads, kv_heads))

    def normalize_gate_up_proj(self, weight_names: Sequence[str], weights: dict[str, Tensor]) -> None:
        """The same for gate and up."""
        _stack(weight_names, weights, "gate_up_proj", ("gate_proj", "up_proj"), (1, 1))
