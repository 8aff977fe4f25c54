"""`sglang.srt.layers.quantization.quant_utils` of 0.4.9, which later became part of `utils`."""

from octad.compat.sglang.utils import get_pack_factor, pack_cols, quantize_weights, unpack_cols

__all__ = ["get_pack_factor", "pack_cols", "quantize_weights", "unpack_cols"]
