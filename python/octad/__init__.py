"""Quantized LLM inference kernels for CPUs and NVIDIA GPUs."""

from octad import checkpoint, nn
from octad._experts import grouped_matmul
from octad._format import Format
from octad._load import load
from octad._matmul import matmul
from octad._mode import set_batch_invariant
from octad._norm import rms_norm
from octad._qtensor import QTensor
from octad._quantize import quantize, rms_norm_quantize, silu_mul_quantize
from octad._quantize_model import quantize_model
from octad._rotary import rotary, rotary_table
from octad._scheme import Scheme
from octad.nn._explain import explain

__all__ = [
    "Format",
    "QTensor",
    "Scheme",
    "checkpoint",
    "explain",
    "grouped_matmul",
    "load",
    "matmul",
    "nn",
    "quantize",
    "quantize_model",
    "rms_norm",
    "rms_norm_quantize",
    "rotary",
    "rotary_table",
    "set_batch_invariant",
    "silu_mul_quantize",
]
