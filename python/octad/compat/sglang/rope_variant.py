"""`sglang.srt.layers.rotary_embedding.rope_variant`, where 0.5.18 has DeepSeek's YaRN."""

from octad.compat.sglang.rotary_embedding import DeepseekScalingRotaryEmbedding, yarn_get_mscale

__all__ = ["DeepseekScalingRotaryEmbedding", "yarn_get_mscale"]
