"""`fused_experts_cpu`, whose arguments after `inplace` differ from version to version."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octad.compat.sglang import _experts
from octad.compat.sglang._errors import fail, refuses_with, require_dtype, require_rank
from octad.compat.sglang.sgl_kernel._cpu import check_activations, fp8_weights, int8_codes


class CPUQuantMethod(enum.IntEnum):
    """The `moe_comp_method` of `fused_experts_cpu`, which runs the first three."""

    UNQUANT = 0
    INT8_W8A8 = 1
    FP8_W8A16 = 2
    INT4_W4A8 = 3
    MXFP4 = 4


def _stack(
    argument: str, w: Tensor, scales: Tensor | None, method: int, block_size: Sequence[int] | None, is_vnni: bool
) -> _experts.Stack:
    require_rank(argument, w, 3, RuntimeError)
    if method not in (0, 1, 2):
        fail("moe_comp_method", "0 (unquantized), 1 (int8) or 2 (FP8)", method, RuntimeError)
    if (scales is None) != (method == CPUQuantMethod.UNQUANT):
        expected, got = ("a tensor", None) if scales is None else ("None", "a tensor")
        fail(f"{argument}_scale", f"{expected} for the method {int(method)}", got, RuntimeError)
    if scales is None:
        return w
    if method == CPUQuantMethod.FP8_W8A16:
        return fp8_weights(argument, w, scales, block_size or ())
    require_dtype(f"{argument}_scale", scales.dtype, (torch.float32,), RuntimeError)
    if scales.numel() != w.shape[0] * w.shape[1]:
        fail(f"{argument}_scale", f"{w.shape[0] * w.shape[1]} elements", scales.numel(), RuntimeError)
    return _experts.in_expert_rows(int8_codes(argument, w, is_vnni), scales)


def _as_in_0_5_18(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool,
    moe_comp_method: int,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    w1_zero: Tensor | None,
    w2_zero: Tensor | None,
    block_size: Sequence[int] | None,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    alpha: float | None,
    limit: float | None,
    is_vnni: bool,
    activation: str | None = None,
) -> Tensor:
    check_activations("hidden_states", hidden_states)
    if activation not in (None, "silu"):
        fail("activation", "None or 'silu'", repr(activation), RuntimeError)
    stacks = (
        _stack("w1", w1, w1_scale, moe_comp_method, block_size, is_vnni),
        _stack("w2", w2, w2_scale, moe_comp_method, block_size, is_vnni),
    )
    if w1_zero is not None or w2_zero is not None:
        fail("w1_zero and w2_zero", f"None for the method {int(moe_comp_method)}", "a tensor", RuntimeError)
    return _experts.run(
        hidden_states,
        stacks,
        topk_weights,
        topk_ids,
        inplace=inplace,
        activations="int8:row" if moe_comp_method == CPUQuantMethod.INT8_W8A8 else None,
        biases=(w1_bias, w2_bias),
        alpha=alpha,
        limit=limit,
    )


def _as_in_0_4_9(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool,
    use_int8_w8a8: bool,
    use_fp8_w8a16: bool,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    block_size: Sequence[int] | None,
    a1_scale: Tensor | None,
    a2_scale: Tensor | None,
    is_vnni: bool,
) -> Tensor:
    if use_int8_w8a8 and use_fp8_w8a16:
        fail("use_int8_w8a8 and use_fp8_w8a16", "at most one", "both", RuntimeError)
    if a1_scale is not None or a2_scale is not None:
        fail("a1_scale and a2_scale", "None, since activations have no static scales here", "a tensor", RuntimeError)
    method = CPUQuantMethod.INT8_W8A8 if use_int8_w8a8 else CPUQuantMethod.FP8_W8A16 if use_fp8_w8a16 else 0
    operands = (hidden_states, w1, w2, topk_weights, topk_ids, inplace, method, w1_scale, w2_scale)
    return _as_in_0_5_18(*operands, None, None, block_size, None, None, None, None, is_vnni)


def _in_any_version(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """No version has a default for any argument but the 18th, so their number tells the version."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Tensor:
        count = len(arguments) + len(keywords)
        if count not in (13, 14, 17, 18):
            fail("fused_experts_cpu", "13 arguments, or 14 as in 0.4.9, or 17 or 18 as in 0.5.18", count, RuntimeError)
        return (function if count == 13 else _as_in_0_4_9 if count == 14 else _as_in_0_5_18)(*arguments, **keywords)

    return call


@refuses_with(RuntimeError)
@_in_any_version
def fused_experts_cpu(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool,
    moe_comp_method: int,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    w1_zero: Tensor | None,
    w2_zero: Tensor | None,
    block_size: Sequence[int] | None,
    is_vnni: bool,
) -> Tensor:
    """The weighted sum of each token's experts: `w1` is `[E, 2N, K]` with the gate first, and `w2` is `[E, K, N]`."""
    operands = (hidden_states, w1, w2, topk_weights, topk_ids, inplace, moe_comp_method, w1_scale, w2_scale)
    return _as_in_0_5_18(*operands, w1_zero, w2_zero, block_size, None, None, None, None, is_vnni)
