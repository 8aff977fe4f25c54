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

# Of a bfloat16 result on random data. Rounding alone gives 1.66e-3.
MAX_RELATIVE_L2 = 1.8e-3

_BLOCK = {GROUPS: (1, 128), BLOCKS: (128, 128)}


def _per_element(scales: Tensor, shape: torch.Size, format: str) -> Tensor:
    rows, cols = _BLOCK[format]
    scales = scales.repeat_interleave(cols, -1)[..., : shape[-1]]
    return scales if len(shape) == 1 else scales.repeat_interleave(rows, -2)[..., : shape[-2], :]


def quantize(x: Tensor, format: str) -> QTensor:
    """The quantizer's rule in IEEE float32. Divisors are tensors, since torch multiplies by a number's reciprocal."""
    rows, cols = _BLOCK[format]
    matrices = torch.atleast_2d(x.detach().float())
    *batch, height, width = matrices.shape
    padded = matrices.new_zeros(*batch, height + -height % rows, width + -width % cols)
    padded[..., :height, :width] = matrices.abs()
    amax = padded.reshape(*batch, padded.shape[-2] // rows, rows, padded.shape[-1] // cols, cols).amax((-3, -1))
    scales = amax.clamp(min=1e-10) / torch.full_like(amax, 448)
    scales = scales.where(amax.isfinite(), torch.nan)
    scaled = matrices * _per_element(torch.ones_like(scales) / scales, matrices.shape, format)
    codes = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).masked_fill(scaled.isnan(), 0x7F)
    if x.dim() == 1:
        codes, scales = codes[0], scales[0]
    return QTensor.from_codes(codes.contiguous().view(torch.float8_e4m3fn), scales.contiguous(), format)


def values(operand: Tensor | QTensor) -> Tensor:
    """In float64, where a code times a scale is exact."""
    if isinstance(operand, Tensor):
        return operand.detach().double()
    return operand.codes.double() * _per_element(operand.scales.double(), operand.shape, str(operand.format))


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
