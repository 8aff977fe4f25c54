"""Fuses layers and stacks experts. Every part keeps its own codes and scales, so nothing is rounded."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from octad import _bit_layouts
from octad._checks import refuse
from octad._format import Format, has_e8m0_scales
from octad._layout import ceil_div
from octad._qtensor import QTensor
from octad.checkpoint._padding import block_of_each
from octad.checkpoint._sharding import Span

_Value = TypeVar("_Value")


class Weights(NamedTuple):
    """What a layer is made from."""

    weight: QTensor
    bias: Tensor | None = None
    activations: Format | None = None
    input_scale: Tensor | None = None
    amax_cap: float | None = None


def fuse(parts: Sequence[Weights]) -> Weights:
    """One layer with the rows of all parts, such as q, k and v."""
    biases = _biases(parts)
    return _combined("fuse", parts, join_rows([part.weight for part in parts]), torch.cat(biases) if biases else None)


def stack(parts: Sequence[Weights]) -> Weights:
    """Experts as `[E, N, K]`."""
    return stack_as_read(parts.__getitem__, Span(0, len(parts), len(parts)))


def stack_as_read(read: Callable[[int], Weights], experts: Span) -> Weights:
    """Each expert's codes move into the stack before the next is read. Experts that are only padding are zeros."""
    if experts.size == 0:
        refuse("stack", "experts", "at least one", 0)
    first = read(experts.start if experts.indices else 0)
    codes = first.weight.codes.new_zeros(experts.size, *first.weight.shape)
    parts = []
    for place, own_codes in enumerate(codes):
        is_real = place < len(experts.indices)
        part = read(experts.start + place) if is_real and place != 0 else first
        q, bias, zeros = part.weight, part.bias, part.weight.zeros
        _shared("stack", "element and shape", (f"{own.format.element} {list(own.shape)}" for own in (first.weight, q)))
        if is_real:
            own_codes.copy_(q.codes)
        else:
            bias, zeros = (
                None if bias is None else torch.zeros_like(bias),
                None if zeros is None else zeros.new_zeros(zeros.shape),
            )
        moved = QTensor(own_codes, q.scales, q.format, q.scale_layout)
        parts.append(part._replace(weight=moved._set_parts(zeros, q.group_index, q.global_scale, q.origin), bias=bias))
    biases, weight = _biases(parts), stack_matrices([part.weight for part in parts], codes)
    return _combined("stack", parts, weight, torch.stack(biases) if biases else None)


def join_rows(parts: Sequence[QTensor]) -> QTensor:
    """Matrices one below another, in blocks of as many rows as no seam cuts."""
    if len(parts) == 1:
        return parts[0]
    parts = _alike("fuse", parts)
    first = parts[0]
    _shared("fuse", "K", (part.shape[1] for part in parts))
    _shared("fuse", "origin along K", (part.origin[1] for part in parts))
    index = first.group_index
    for other in (part.group_index for part in parts):
        if other is not index and (index is None or other is None or not torch.equal(index.long(), other.long())):
            refuse("fuse", "parts", "one group index", "different ones")

    extents = [part.format.block[0] for part in parts]
    seams = [*(part.origin[0] for part in parts), *(part.shape[0] for part in parts[:-1])]
    parts = [in_rows_of(part, 1 if min(extents) < 0 else math.gcd(*extents, *seams)) for part in parts]
    zeros = [part.zeros for part in parts if part.zeros is not None]
    global_scales = [part.global_scale.expand(part.shape[0], 1) for part in parts if part.global_scale is not None]
    return QTensor.from_codes(
        torch.cat([part.codes for part in parts]),
        torch.cat([part.scales for part in parts]),
        parts[0].format,
        torch.cat(zeros) if zeros else None,
        group_index=index,
        global_scale=torch.cat(global_scales) if global_scales else None,
        origin=(0, first.origin[1]),
    )


def stack_matrices(parts: Sequence[QTensor], codes: Tensor | None = None) -> QTensor:
    """Matrices of one shape as `[E, N, K]`, with a group index of `[E, K]` if theirs differ.

    `codes` are theirs, if those are stacked already.
    """
    parts = _alike("stack", parts)
    if len({part.format for part in parts}) > 1:
        parts = [in_rows_of(part, 1) for part in parts]
    rows, cols = _shared("stack", "shape", (tuple(part.shape) for part in parts))
    _shared("stack", "shape of scales", (tuple(part.scales.shape) for part in parts))
    index = None
    if any(part.group_index is not None for part in parts):
        idle = _bit_layouts.index_by_position(cols, parts[0].format, parts[0].codes.device)
        index = torch.stack([idle if part.group_index is None else part.group_index.int() for part in parts])
        index = index[0] if bool((index == index[0]).all()) else index
    zeros = [part.zeros for part in parts if part.zeros is not None]
    global_scales = [part.global_scale for part in parts if part.global_scale is not None]
    scale_rows = 1 if all(scale.numel() == 1 for scale in global_scales) else rows
    return QTensor.from_codes(
        torch.stack([part.codes for part in parts]) if codes is None else codes,
        torch.stack([part.scales for part in parts]),
        parts[0].format,
        torch.stack(zeros) if zeros else None,
        group_index=index,
        global_scale=torch.stack([scale.expand(scale_rows, 1) for scale in global_scales]) if global_scales else None,
        origin=_shared("stack", "origin", (part.origin for part in parts)),
    )


def in_rows_of(q: QTensor, extent: int) -> QTensor:
    """The same matrix in blocks of `extent` rows, which must divide its own blocks and its origin."""
    if q.format.block[0] == extent:
        return q
    own_extent = q.format.block[0] // extent if q.format.block[0] > 0 else -1
    blocks = block_of_each(ceil_div(q.shape[0], extent), q.origin[0] // extent, own_extent, q.codes.device)
    format = with_block(q.format, (extent, q.format.block[1]))
    zeros = None if q.zeros is None else q.zeros[blocks]
    return QTensor.from_codes(q.codes, q.scales[blocks], format, zeros, origin=(0, q.origin[1]))


def with_block(format: Format, block: tuple[int, int], *, has_e8m0: bool | None = None) -> Format:
    if format == "nvfp4":
        return format
    spelling = {(-1, -1): "tensor", (1, -1): "row"}.get(block, f"{block[0]}x{block[1]}")
    has_e8m0 = has_e8m0_scales(format) if has_e8m0 is None else has_e8m0
    return Format(f"{format.element}:{spelling}{':e8m0' if has_e8m0 else ''}")


def _alike(operation: str, parts: Sequence[QTensor]) -> list[QTensor]:
    """With scales of one kind, which torch can then join. Only the rows of their blocks may still differ."""
    if not parts or any(len(part.shape) != 2 for part in parts):
        refuse(operation, "parts", "matrices", [list(part.shape) for part in parts])
    first = parts[0].format
    for format in {part.format for part in parts}:
        is_like = (format.element, format.block[1]) == (first.element, first.block[1])
        if not is_like or (format == "nvfp4") != (first == "nvfp4"):
            refuse(operation, "parts", "one format", f"{first} and {format}")
    if len({(has_e8m0_scales(part.format), part.scales.dtype, part.scale_layout) for part in parts}) == 1:
        return [part if part.scale_layout == "row" else part.to(scale_layout="row") for part in parts]
    has_e8m0 = all(has_e8m0_scales(part.format) for part in parts)
    formats = [with_block(part.format, part.format.block, has_e8m0=has_e8m0) for part in parts]
    dtype = None if first == "nvfp4" else torch.float32
    pairs = zip(parts, formats, strict=True)
    return [part.to(format=format, scale_layout="row", scale_dtype=dtype) for part, format in pairs]


def _shared(operation: str, name: str, values: Iterable[_Value]) -> _Value:
    first, *others = dict.fromkeys(values)
    if others:
        refuse(operation, "parts", f"one {name}", f"{first} and {others[0]}")
    return first


def _biases(parts: Sequence[Weights]) -> list[Tensor]:
    """Zeros for a part that has none, unless none has."""
    some = next((part.bias for part in parts if part.bias is not None), None)
    if some is None:
        return []
    return [some.new_zeros(part.weight.shape[0]) if part.bias is None else part.bias for part in parts]


def _combined(operation: str, parts: Sequence[Weights], weight: QTensor, bias: Tensor | None) -> Weights:
    """The parts now share their input, whose static scale has to cover the largest of their ranges."""
    _shared(operation, "kind of activations", ("dynamic" if part.input_scale is None else "static" for part in parts))
    scales = [part.input_scale for part in parts if part.input_scale is not None]
    return Weights(
        weight,
        bias,
        _shared(operation, "format of activations", (part.activations for part in parts)),
        functools.reduce(torch.maximum, scales) if scales else None,
        _shared(operation, "amax_cap", (part.amax_cap for part in parts)),
    )
