"""What results should be, worked out by torch alone, and the checks against it. Works on any device."""

import torch
from torch import Tensor

import octad
from octad import QTensor

GROUPS = "e4m3:1x128"
BLOCKS = "e4m3:128x128"
FLOATS = (torch.bfloat16, torch.float16, torch.float32)

# The factor c of the error bound in docs/formats.md.
FLOAT32_SUMS = 2.0**-14
FP8_TENSOR_CORES = 2.0**-8
ROUNDED_WEIGHTS = 2.0**-6

# Of a bfloat16 result on random data. Rounding alone gives 1.66e-3.
MAX_RELATIVE_L2 = 1.8e-3
MAX_RELATIVE_L2_ROUNDED = 3e-3

# The weights of each named scheme.
SCHEMES = {
    "fp8-block": BLOCKS,
    "fp8": "e4m3:row",
    "fp8-tensor": "e4m3:tensor",
    "int8": "int8:row",
    "int8-block": "int8:128x128",
}
WEIGHT_SCHEMES = {
    "mxfp8": "mxfp8",
    "fp8-weights": "e4m3:row",
    "int8-weights": "int8:row",
    "int4": "uint4:1x128",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
}

# Each element's dtype, the range of its codes, and the byte that stands for a NaN.
ELEMENTS = {
    "e4m3": (torch.float8_e4m3fn, -448, 448, 0x7F),
    "e4m3fnuz": (torch.float8_e4m3fnuz, -224, 224, 0x80),
    "int8": (torch.int8, -128, 127, 0),
}


def parts(format: object) -> tuple[str, tuple[int, int], bool]:
    """The element, the block, and whether scales are E8M0."""
    element, block, *scale = {"mxfp8": "e4m3:1x32:e8m0"}.get(str(format), str(format)).split(":")
    rows, cols = {"tensor": (-1, -1), "row": (1, -1)}.get(block) or map(int, block.split("x"))
    return element, (rows, cols), bool(scale)


def _per_element(scales: Tensor, shape: torch.Size, format: object) -> Tensor:
    for dim, extent in list(zip((-2, -1), parts(format)[1], strict=True))[-len(shape) :]:
        if extent > 1:
            scales = scales.index_select(dim, torch.arange(shape[dim], device=scales.device) // extent)
    return scales


def _largest_per_block(magnitudes: Tensor, block: tuple[int, int]) -> Tensor:
    for dim, extent in zip((-2, -1), block, strict=True):
        size = magnitudes.shape[dim]
        count, extent = (1, max(size, 1)) if extent < 0 else (-(-size // extent), min(extent, max(size, 1)))
        padded = torch.nn.functional.pad(magnitudes.movedim(dim, -1), (0, count * extent - size))
        magnitudes = padded.unflatten(-1, (count, extent)).amax(-1).movedim(-1, dim)
    return magnitudes


def e8m0_bytes(scales: Tensor) -> Tensor:
    """Of the next power of two up: the exponent field, plus 1 if the mantissa is not 0."""
    bits = scales.contiguous().view(torch.int32)
    return (((bits >> 23) & 0xFF) + (bits & 0x7FFFFF != 0)).clamp(max=255).to(torch.uint8)


def scale_values(scales: Tensor) -> Tensor:
    """In float64."""
    if scales.dtype != torch.uint8:
        return scales.double()
    powers = torch.tensor([*(2.0 ** (byte - 127) for byte in range(255)), torch.nan], dtype=torch.float64)
    return powers.to(scales.device)[scales.long()]


def quantize(
    x: Tensor,
    format: str,
    *,
    scale: Tensor | float | None = None,
    scale_floor: Tensor | float = 0.0,
    scale_dtype: torch.dtype | None = None,
    amax_floor: float = 1e-10,
    amax_cap: float = torch.inf,
    truncate: bool = False,
    skip_non_finite: bool = False,
    reciprocal: bool = False,
) -> QTensor:
    """The quantizer's rule in IEEE float32. Divisors are tensors, since torch multiplies by a number's reciprocal."""
    element, block, is_e8m0 = parts(format)
    dtype, lowest, highest, nan_byte = ELEMENTS[element]
    matrices = torch.atleast_2d(x.detach().float())
    amax = _largest_per_block(matrices.abs().nan_to_num(0, 0) if skip_non_finite else matrices.abs(), block)
    if scale is None:
        bounded, largest = amax.clamp(amax_floor, amax_cap), torch.full_like(amax, highest)
        scales = bounded * (torch.ones_like(amax) / largest) if reciprocal else bounded / largest
        scales = scales.clamp(min=scale_floor).where(amax.isfinite(), torch.nan)
    else:
        scales = torch.ones_like(amax) * scale
    stored = e8m0_bytes(scales) if is_e8m0 else scales.to(scale_dtype or torch.float32)
    scales = scale_values(stored).float() if stored.dtype != torch.float32 else stored
    if is_e8m0 and scale_dtype == torch.float32:
        stored = scales

    inverses = (torch.ones_like(scales) / scales).clamp(max=torch.finfo(torch.float32).max)
    scaled = (matrices * _per_element(inverses, matrices.shape, format)).clamp(lowest, highest)
    numbers = scaled.nan_to_num(0)
    codes = (numbers if element != "int8" else numbers.trunc() if truncate else numbers.round()).to(dtype)
    codes = codes.view(torch.uint8).masked_fill(scaled.isnan(), 0 if skip_non_finite else nan_byte)
    if x.dim() == 1:
        codes, stored = codes[0], stored[0]
    return QTensor.from_codes(codes.contiguous().view(dtype), stored.contiguous(), format)


def values(operand: Tensor | QTensor) -> Tensor:
    """In float64, where a code times a scale is exact. Scales are a plain tensor, at any strides."""
    if isinstance(operand, Tensor):
        return operand.detach().double()
    return operand.codes.double() * _per_element(scale_values(operand.scales), operand.shape, operand.format)


def silu_mul(x: Tensor) -> Tensor:
    gate, up = x.double().unflatten(-1, (2, x.shape[-1] // 2)).unbind(-2)
    return ((gate / (1 + (-gate).exp())).to(x.dtype).double() * up).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, residual: Tensor | None = None) -> Tensor:
    """In float64, from a float32 sum."""
    t = (x if residual is None else x.float() + residual.float()).double()
    return t / (t.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def product(a: Tensor | QTensor, w: QTensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The float64 result, and for each element the root of the sum of its squared terms."""
    left, right = values(a), values(w).T
    exact, squares = left @ right, left.square() @ right.square()
    if bias is not None:
        exact, squares = exact + values(bias), squares + values(bias).square()
    return exact, squares.sqrt()


def assert_within_bound(y: Tensor, a: Tensor | QTensor, w: QTensor, bias: Tensor | None = None, *, c: float) -> None:
    """Each element of `y` lies within `u * |exact| + c * (|exact| + root)` of the exact product."""
    exact, root = product(a, w, bias)
    assert y.shape == exact.shape
    output = torch.finfo(y.dtype)
    rounding = output.eps / 2 * exact.abs().clamp(min=output.smallest_normal)
    bad = ~((y.double() - exact).abs() <= rounding + c * (exact.abs() + root))
    if bad.any():
        first = tuple(bad.nonzero()[0].tolist())
        raise AssertionError(
            f"{bad.sum().item()} of {bad.numel()} elements are out of bounds for a {list(a.shape)} and "
            f"w {list(w.shape)}; at {list(first)}, {y[first].item()} should be {exact[first].item()}"
        )


def assert_rounded(y: Tensor, exact: Tensor, slack: Tensor) -> None:
    """`y` is `exact`, off by at most `slack`, rounded once."""
    assert y.shape == exact.shape
    output = torch.finfo(y.dtype)
    error = (y.cpu().double() - exact).abs()
    bad = ~(error <= output.eps / 2 * (exact.abs() + slack).clamp(min=output.smallest_normal) + slack)
    assert not bad.any(), f"{bad.sum().item()} of {list(y.shape)} are off, from {bad.nonzero()[0]} on"


def assert_nearly_same_codes(actual: QTensor, expected: QTensor, dtype: torch.dtype) -> None:
    """Behind a producer of that dtype, 1% of the codes may be one step off, and a scale by that type's rounding."""

    def steps(codes: Tensor) -> Tensor:
        signed = codes.view(torch.int8).cpu().int()
        return signed if codes.dtype == torch.int8 else signed.where(signed >= 0, -128 - signed)

    assert (actual.format, actual.shape, actual.scales.dtype) == (
        expected.format,
        expected.shape,
        expected.scales.dtype,
    )
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    assert actual.scales.shape == expected.scales.shape
    assert scale_values(actual.scales.cpu()).allclose(scale_values(expected.scales), rtol=tolerance, atol=0)
    off = (steps(actual.codes) - steps(expected.codes)).abs()
    assert not (off > 1).any()
    assert off.sum() <= 0.01 * off.numel()


def relative_l2(y: Tensor, exact: Tensor) -> float:
    return ((y.double() - exact).norm() / exact.norm()).item()


def assert_same_bits(actual: Tensor | QTensor, expected: Tensor | QTensor) -> None:
    """Tells -0 from 0, and takes a NaN to equal itself. The two may be on different devices."""
    if isinstance(expected, octad.QTensor):
        assert actual.format == expected.format
        assert_same_bits(actual.scales, expected.scales)
        assert_same_bits(actual.codes, expected.codes)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[actual.element_size()]
    differs = actual.detach().view(integers) != expected.detach().view(integers).to(actual.device)
    assert not differs.any(), f"{differs.sum().item()} of {list(actual.shape)} differ, from {differs.nonzero()[0]} on"
