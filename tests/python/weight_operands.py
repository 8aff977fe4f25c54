"""Weights of every format with random parts, and their values as torch alone works them out."""

import torch
from torch import Tensor

from octad import Format, QTensor

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def _codes(format: Format, shape: tuple[int, ...]) -> Tensor:
    if format.element == "e4m3":
        return (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    levels = torch.randint(2**format.bits, shape)
    return (levels - 2 ** (format.bits - 1)).char() if format.element.startswith("int") else levels.byte()


def random(
    n: int,
    k: int,
    spelling: str,
    device: torch.device | str = "cpu",
    *,
    scale_dtype: torch.dtype = torch.float16,
    act_order: bool = False,
) -> QTensor:
    """Values of about 1. Float scales of integers take either sign, as AutoRound's do."""
    format = Format(spelling)
    blocks = [1 if extent < 0 else -(-size // extent) for size, extent in zip((n, k), format.block, strict=True)]
    scales = (torch.rand(blocks) * 1.5 + 0.5) / {"e4m3": 128, "e2m1": 4}.get(format.element, 2 ** (format.bits - 1))
    parts = {}
    if spelling == "nvfp4":
        scales, parts["global_scale"] = (scales * 200).to(torch.float8_e4m3fn), (torch.rand(n) + 0.5) / 200
    elif spelling.startswith("mx") or spelling.endswith("e8m0"):
        scales = (scales.log2().round() + 127).byte()
    else:
        signs = torch.randint(2, blocks) * 2 - 1 if "int" in format.element else 1
        scales = (scales * signs).to(scale_dtype)
    if format.element.startswith("uint"):
        parts["zeros"] = _codes(format, blocks)
    if act_order:
        parts["group_index"] = (torch.randperm(k) // format.block[1]).int()
    return QTensor.from_codes(_codes(format, (n, k)), scales, format, **parts).to(device)


def constant(n: int, k: int, scales: Tensor, **parts: object) -> QTensor:
    """Groups of 128 in which each weight is its scale: codes of 9, with zero points of 8."""
    codes, scales = scales.new_full((n, k), 9, dtype=torch.uint8), scales.expand(n, -1)
    return QTensor.from_codes(codes, scales, "uint4:1x128", torch.full_like(scales, 8, dtype=torch.uint8), **parts)


def values(q: QTensor, device: torch.device | str = "cpu") -> Tensor:
    """In float64."""
    rows, cols = (
        (torch.arange(size) + origin) // extent if extent > 0 else torch.zeros(size, dtype=torch.int64)
        for size, origin, extent in zip(q.shape[-2:], q.origin, q.format.block, strict=True)
    )
    rows, cols = rows.to(device), cols.to(device) if q.group_index is None else q.group_index.to(device).long()

    def spread(grid: Tensor) -> Tensor:
        return grid.to(device).double()[..., rows, :][..., cols]

    levels = E2M1.to(device)[q.codes.to(device).long()] if q.format.element == "e2m1" else q.codes.to(device).double()
    levels = levels if q.zeros is None else levels - spread(q.zeros)
    scales = 2 ** (spread(q.scales) - 127) if q.scales.dtype == torch.uint8 else spread(q.scales)
    return levels * scales * (1 if q.global_scale is None else q.global_scale.to(device).double())
