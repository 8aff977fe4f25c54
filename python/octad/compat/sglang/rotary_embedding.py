"""DeepSeek's YaRN, of `sglang.srt.layers.rotary_embedding`."""

import math

import torch
from torch import Tensor

import octad
from octad.compat.sglang._errors import fail, refuses_with

__all__ = ["DeepseekScalingRotaryEmbedding", "yarn_get_mscale"]


def yarn_get_mscale(scale: float = 1, mscale: float = 1) -> float:
    """YaRN's gain for a context that is `scale` times as long. Models also scale their attention by it."""
    return 1 + mscale * math.log(max(scale, 1)) / 10


class DeepseekScalingRotaryEmbedding(torch.nn.Module):
    """Turns the first `rotary_dim` elements of each head: in place on a GPU, and into new tensors on a CPU."""

    cos_sin_cache: Tensor

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position_embeddings: int,
        base: float,
        is_neox_style: bool,
        scaling_factor: float,
        dtype: torch.dtype,
        *,
        extrapolation_factor: float = 1,
        attn_factor: float = 1,
        beta_fast: float = 32,
        beta_slow: float = 1,
        mscale: float = 1,
        mscale_all_dim: float = 0,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.head_size, self.rotary_dim, self.is_neox_style = head_size, rotary_dim, is_neox_style
        self.max_position_embeddings, self.base, self.scaling_factor = max_position_embeddings, base, scaling_factor
        self.extrapolation_factor, self.attn_factor = extrapolation_factor, attn_factor
        self.beta_fast, self.beta_slow, self.dtype = beta_fast, beta_slow, dtype
        gain = yarn_get_mscale(scaling_factor, mscale) / yarn_get_mscale(scaling_factor, mscale_all_dim)
        self.mscale = gain * attn_factor
        self.device = device if device is not None else "cuda" if torch.cuda.is_available() else "cpu"
        table = octad.rotary_table(
            math.ceil(max_position_embeddings * scaling_factor),
            rotary_dim,
            base=base,
            factor=scaling_factor,
            original_positions=max_position_embeddings,
            extrapolation_factor=extrapolation_factor,
            attention_factor=attn_factor,
            beta_fast=beta_fast,
            beta_slow=beta_slow,
            mscale=mscale,
            mscale_all_dim=mscale_all_dim,
            dtype=torch.float32 if torch.device(self.device).type == "cuda" else dtype,
            device=self.device,
        )
        self.register_buffer("cos_sin_cache", table, persistent=False)

    def forward(
        self, positions: Tensor, query: Tensor, key: Tensor, offsets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return (self.forward_cuda if query.is_cuda else self.forward_native)(positions, query, key, offsets)

    @refuses_with(RuntimeError)
    def forward_cuda(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        offsets: Tensor | None = None,
        fused_set_kv_buffer_arg: object = None,
    ) -> tuple[Tensor, Tensor]:
        """In place, on any device."""
        if fused_set_kv_buffer_arg is not None:
            fail("fused_set_kv_buffer_arg", "None, since octad writes no KV cache", "one")
        pairing = "halves" if self.is_neox_style else "neighbours"
        table = self.cos_sin_cache
        octad.rotary(positions, query, key, table, pairing=pairing, offsets=offsets, head_size=self.head_size)
        return query, key

    def forward_native(
        self, positions: Tensor, query: Tensor, key: Tensor, offsets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Into new tensors. As upstream's, those of `[tokens, heads, size]` gain a leading 1 in the NeoX style."""
        query, key = (heads.clone(memory_format=torch.contiguous_format) for heads in (query, key))
        self.forward_cuda(positions, query, key, offsets)
        return (query[None], key[None]) if self.is_neox_style and query.dim() == 3 else (query, key)

    forward_cpu = forward_native
