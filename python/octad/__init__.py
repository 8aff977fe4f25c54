"""Quantized LLM inference kernels for CPUs and NVIDIA GPUs."""

from octad import nn
from octad._format import Format
from octad._load import load
from octad._matmul import matmul
from octad._mode import set_batch_invariant
from octad._qtensor import QTensor, quantize
from octad._quantize_model import quantize_model
from octad._scheme import Scheme
from octad.nn._linear import explain

__all__ = [
    "Format",
    "QTensor",
    "Scheme",
    "explain",
    "load",
    "matmul",
    "nn",
    "quantize",
    "quantize_model",
    "set_batch_invariant",
]
