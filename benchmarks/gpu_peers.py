"""What octad is timed against on a GPU. DeepGEMM and SGLang's quantizers join if they are installed."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

import octad

Call = Callable[[int], Tensor]

# SGLang divides with fast math, so it breaks some ties the other way.
SGLANG_TOLERANCE = 2e-2


def _column_major(scales: Tensor) -> Tensor:
    """The layout that cuBLASLt and DeepGEMM want, with room for a multiple of 4 rows."""
    rows, groups = scales.shape
    return scales.new_ones(groups, -(-rows // 4) * 4).t()[:rows].copy_(scales)


def cublas_block_product(a: octad.QTensor, weights: list[octad.QTensor]) -> Call | None:
    """None for partial blocks. cuBLASLt needs M to be a multiple of 4, and gets that padding for free."""
    m, k = a.shape
    if weights[0].shape[0] % 128 or k % 128:
        return None
    padding = (0, 0, 0, -m % 4)
    codes = torch.nn.functional.pad(a.codes.view(torch.uint8), padding).view(a.codes.dtype)
    scales = _column_major(torch.nn.functional.pad(a.scales, padding))
    weight_scales = [_column_major(w.scales.t()) for w in weights]

    def call(i: int) -> Tensor:
        return torch._scaled_mm(codes, weights[i].codes.t(), scales, weight_scales[i], out_dtype=torch.bfloat16)[:m]

    return call


def cublas_tensor_product(x: Tensor, weights: Tensor, copies: int) -> tuple[Call, Tensor]:
    """cuBLASLt's fastest FP8 product, with one scale for each operand; and its result."""
    a = octad.quantize(x, "e4m3:tensor")
    w = octad.quantize(weights, "e4m3:tensor")
    codes = [w.codes.clone().t() for _ in range(copies)]
    expected = a.dequantize(torch.float32) @ w.dequantize(torch.float32).t()
    return lambda i: torch._scaled_mm(a.codes, codes[i], a.scales, w.scales, out_dtype=torch.bfloat16), expected


def deep_gemm_calls(x: Tensor, a: octad.QTensor, weights: list[octad.QTensor]) -> dict[str, Call]:
    """DeepGEMM's product alone, and behind each of SGLang's two quantizers."""
    if find_spec("deep_gemm") is None:
        return {}
    deep_gemm = import_module("deep_gemm")
    out = x.new_empty(x.shape[0], weights[0].shape[0])

    def product(codes: Tensor, scales: Tensor, i: int) -> Tensor:
        deep_gemm.fp8_gemm_nt((codes, scales), (weights[i].codes, weights[i].scales), out)
        return out

    given_scales = _column_major(a.scales)
    calls: dict[str, Call] = {"DeepGEMM product": lambda i: product(a.codes, given_scales, i)}
    for version, quantize in sglang_quantizers(x).items():
        calls[f"DeepGEMM layer {version}"] = lambda i, quantize=quantize: product(*quantize(x), i)
    return calls


def sglang_quantizers(like: Tensor) -> dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """Each writes codes and scales for a tensor of that shape, as DeepGEMM wants them."""
    if find_spec("sgl_kernel") is None:
        return {}
    kernel = import_module("sgl_kernel").sgl_per_token_group_quant_8bit
    codes = torch.empty_like(like, dtype=torch.float8_e4m3fn)
    scales = _column_major(torch.empty_like(like[:, ::128], dtype=torch.float32))

    def quantize(x: Tensor, enable_v2: bool) -> tuple[Tensor, Tensor]:
        kernel(x, codes, scales, 128, 1e-10, -448.0, 448.0, enable_v2=enable_v2)
        return codes, scales

    return {"v1": lambda x: quantize(x, False), "v2": lambda x: quantize(x, True)}
