"""`sglang.srt.layers.layernorm`. `forward` reuses the memory of `x` and `residual`, and `forward_native` does not."""

import torch
from torch import Tensor

import octad
from octad.compat.sglang._errors import fail, refuses_with
from octad.compat.sglang.sgl_kernel import fused_add_rmsnorm, rmsnorm

__all__ = ["GemmaRMSNorm", "LayerNorm", "RMSNorm"]

_Result = Tensor | tuple[Tensor, Tensor]


def _norm_in_place(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, addition: Tensor | None) -> _Result:
    if residual is None:
        return x if x.numel() == 0 else rmsnorm(x, weight, eps)
    if addition is not None:
        residual = residual + addition
    fused_add_rmsnorm(x, residual, weight, eps)
    return x, residual


class RMSNorm(torch.nn.Module):
    """`x * rsqrt(mean(x * x) + eps) * weight`. With a residual it norms the sum, and returns that too.

    `x_pad_to_multiple` and `quant_linear` let upstream fuse a step that its caller otherwise takes, and fuse none here.
    """

    weight: Tensor

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        var_hidden_size: int | None = None,
        cast_x_before_out_mul: bool = False,
        fp32_residual: bool = False,
        has_weight: bool = True,
        weight_dtype: torch.dtype | None = None,
        override_orig_dtype: torch.dtype | None = None,
        x_pad_to_multiple: int = 0,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.variance_epsilon = eps
        self.variance_size_override = None if var_hidden_size == hidden_size else var_hidden_size
        self.cast_x_before_out_mul = cast_x_before_out_mul
        self.fp32_residual = fp32_residual
        self.has_weight = has_weight
        self.override_orig_dtype = override_orig_dtype
        ones = torch.ones(hidden_size, dtype=weight_dtype)
        if has_weight:
            self.weight = torch.nn.Parameter(ones)
        else:
            self.register_buffer("weight", ones, persistent=False)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
        quant_linear: torch.nn.Module | None = None,
    ) -> _Result:
        rounds_otherwise = self.cast_x_before_out_mul or self.fp32_residual or self.override_orig_dtype is not None
        mixes_dtypes = residual is not None and residual.dtype != x.dtype
        if rounds_otherwise or mixes_dtypes or self.variance_size_override is not None:
            return self.forward_native(x, residual, post_residual_addition)
        self._check_size(x)
        return _norm_in_place(x, self.weight.detach(), self.variance_epsilon, residual, post_residual_addition)

    forward_cuda = forward_cpu = forward

    def forward_native(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
        quant_linear: torch.nn.Module | None = None,
    ) -> _Result:
        """Works on float32 copies, so that it can round where the options say."""
        self._check_size(x)
        dtype, weight = self.override_orig_dtype or x.dtype, self.weight.detach()
        total = None if residual is None else residual.to(torch.float32, copy=True)
        if total is not None and post_residual_addition is not None:
            total += post_residual_addition
        if self.cast_x_before_out_mul:
            y = weight * self._widened_norm(x, torch.ones_like(weight), total).to(dtype)
        else:
            y = self._widened_norm(x, weight, total).to(dtype)
        return y if total is None else (y, total if self.fp32_residual else total.to(dtype))

    @refuses_with(RuntimeError)
    def _widened_norm(self, x: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
        """Adds `x` to `total`, if there is one."""
        if self.variance_size_override is None:
            return octad.rms_norm(x.float(), weight, eps=self.variance_epsilon, residual=total)
        # No kernel takes the mean over a part of the row, here or upstream.
        terms = x.float() if total is None else total.add_(x)
        mean = terms[..., : self.variance_size_override].square().mean(-1, keepdim=True)
        return terms * (mean + self.variance_epsilon).rsqrt() * weight

    def _check_size(self, x: Tensor) -> None:
        if x.numel() != 0 and x.shape[-1] != self.hidden_size:
            fail("x", f"a hidden_size of {self.hidden_size}", x.shape[-1], ValueError)
        if self.variance_size_override is not None and self.variance_size_override > self.hidden_size:
            fail("x", f"a hidden_size of at least {self.variance_size_override}", x.shape[-1], ValueError)


class GemmaRMSNorm(torch.nn.Module):
    """`RMSNorm` that multiplies by `1 + weight`."""

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(hidden_size))
        self.variance_epsilon = eps

    def forward(
        self, x: Tensor, residual: Tensor | None = None, post_residual_addition: Tensor | None = None
    ) -> _Result:
        weight = self.weight.detach().float() + 1
        return _norm_in_place(x, weight, self.variance_epsilon, residual, post_residual_addition)

    forward_cuda = forward_cpu = forward

    def forward_native(
        self, x: Tensor, residual: Tensor | None = None, post_residual_addition: Tensor | None = None
    ) -> _Result:
        if residual is None:
            return self.forward(x)
        return self.forward(x.clone(), residual.clone(), post_residual_addition)


class LayerNorm(torch.nn.Module):
    """torch's layer norm in `dtype`, as upstream's is. No quantizer follows one, so octad has no kernel for it."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        bias: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=dtype))
        self.bias = torch.nn.Parameter(torch.zeros(hidden_size, dtype=dtype))
        self.hidden_size, self.variance_epsilon, self.dtype = hidden_size, eps, dtype
        self.elementwise_affine, self.use_bias = elementwise_affine, bias

    def forward(self, x: Tensor) -> Tensor:
        affine = (self.weight if self.elementwise_affine else None, self.bias if self.use_bias else None)
        return torch.layer_norm(x.to(self.dtype), [self.hidden_size], *affine, self.variance_epsilon).to(x.dtype)

    forward_cuda = forward_cpu = forward_native = forward
