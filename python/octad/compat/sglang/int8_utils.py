"""`sglang.srt.layers.quantization.int8_utils`."""

from octad.compat.sglang._conversions import block_dequant, input_to_int8
from octad.compat.sglang._linears import triton_w8a8_block_fp8_linear

__all__ = ["apply_w8a8_block_int8_linear", "block_dequant", "input_to_int8"]

# It quantizes the input to the type of the weights.
apply_w8a8_block_int8_linear = triton_w8a8_block_fp8_linear
