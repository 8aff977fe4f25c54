"""A rank's share of a weight matrix, or of a stack of them, in the tensors that an engine's loaders fill."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from octad import _bit_layouts
from octad._bit_layouts import COMPRESSED_TENSORS
from octad._format import Format, code_dtype, has_e8m0_scales, has_zeros, holds_integers, scale_dtypes
from octad._layout import ceil_div
from octad._qtensor import QTensor
from octad.checkpoint._storage import SCALED
from octad.integrations._serving._description import Description

_GLOBAL_SCALE = "weight_global_scale"
_INPUT_SCALE = "input_scale"


class Share(NamedTuple):
    """The rows of each fused part and the columns that one rank has, and the sizes over all ranks."""

    parts: Sequence[int]
    cols: int
    all_rows: int
    all_cols: int
    experts: int | None = None


@dataclass(frozen=True)
class Slot:
    """One of a layer's tensors. Shape and dimensions are those of one matrix."""

    # A number "per part" is one for each fused part, and a "shared" one is for all of them.
    role: Literal["codes", "scales", "zeros", "index", "per part", "shared", "unused"]
    shape: Sequence[int]
    dtype: torch.dtype
    # The dimensions along which ranks cut N and K, if they do.
    output_dim: int | None = None
    input_dim: int | None = None
    rows_per_entry: Fraction = Fraction(1)

    def blank(self, *stack: int) -> Tensor:
        """Scales start as NaN and an index out of range, so that a part which is never loaded shows."""
        shape = (*stack, *self.shape)
        if self.role == "codes":
            return torch.empty(shape, dtype=self.dtype)
        value = math.nan if self.dtype.is_floating_point else -1 if self.role == "index" else 0
        return torch.full(shape, value, dtype=self.dtype)


class Matrix:
    """The engines cut tensors only between blocks. Where a share begins or ends inside one, the blocks are made
    smaller while they load, by repeating their scales. That changes no weight."""

    def __init__(self, description: Description, share: Share, dtype: torch.dtype) -> None:
        self._description, self.share = description, share
        self._storage = description.storage
        self._layout = COMPRESSED_TENSORS if self._storage.layout == SCALED else self._storage.layout
        self._rows = sum(share.parts)
        self._stored_format = self._storage.scheme.weights
        self._block = self._uncut_block()
        self.format = self._format_in(self._block)
        self.slots = self._weight_slots(dtype) | self._other_slots()

    @property
    def is_refined(self) -> bool:
        return self._block != self._stored_format.block

    @property
    def activations(self) -> Format | None:
        """Dynamic scales are per token at most, so that requests in one batch do not change each other's results."""
        format = self._storage.activations
        if format is None or self._uses_input_scale or format in ("mxfp8", "mxfp4", "nvfp4"):
            return format
        width = math.gcd(format.block[1], self._block[1]) if self._block[1] > 0 else format.block[1]
        block = "row" if format.block[1] < 0 else f"1x{width}"
        return Format(f"{format.element}:{block}{':e8m0' if has_e8m0_scales(format) else ''}")

    @property
    def large_keys(self) -> list[str]:
        """The tensors that are worth freeing once octad has packed them, the codes first. `write` gives them back."""
        has_groups = self._block[0] == 1 and self._block[1] > 0
        roles = ("codes", "scales", "zeros") if has_groups else ("codes",)
        return [key for key, slot in self.slots.items() if slot.role in roles]

    def adapt(self, key: str, loaded: Tensor) -> Tensor:
        """A checkpoint's tensor as the engine's loader has to see it."""
        slot = self.slots[key]
        if slot.role == "codes" and loaded.dtype.itemsize > 1 and loaded.dtype.is_floating_point:
            raise ValueError(f"expected {slot.dtype}, as the quantization config has it, got {loaded.dtype}")
        if loaded.dtype == torch.float8_e8m0fnu and slot.dtype == torch.uint8:
            loaded = loaded.view(torch.uint8)
        if slot.role not in ("scales", "zeros") or slot.output_dim is None:
            return loaded
        if loaded.dim() == 1 and self._block[1] < 0:
            loaded = loaded.unsqueeze(1 - slot.output_dim)
        # The loaders of experts take a rank's share from the length that they see, so it must be exact.
        all_rows = None if self.share.experts is None else self.share.all_rows // len(self.share.parts)
        dims, lengths = (slot.output_dim, 1 - slot.output_dim), (all_rows, self.share.all_cols)
        for dim, length, old, new in zip(dims, lengths, self._stored_format.block, self._block, strict=True):
            if old != new:
                loaded = loaded.repeat_interleave(old // new, dim)
                loaded = loaded if length is None else loaded.narrow(dim, 0, length // new)
        return loaded

    def read(self, tensors: Mapping[str, Tensor]) -> QTensor:
        """All of `[N, K]`, or of `[E, N, K]`. A stack is unpacked as one tall matrix."""
        stored = {}
        for key, slot in self.slots.items():
            if key not in tensors or key.startswith("input") or slot.role in ("index", "unused"):
                continue
            tensor = self._for_each_row(tensors[key]) if slot.role == "per part" else tensors[key]
            stored["weight_scale" if key == "weight_scale_inv" else key] = self._folded(tensor, slot.output_dim or 0)
        shape = (self._rows * (self.share.experts or 1), self.share.cols)
        parts = _bit_layouts.read(stored, self.format, self._layout, shape)
        parts = {name: self._unfolded(part, 0) for name, part in parts.items() if part is not None}
        if self._storage.has_act_order and self._description.index_key is not None:
            parts["group_index"] = tensors[self._description.index_key]
        return QTensor.from_codes(format=self.format, **parts)

    def input_scale(self, tensors: Mapping[str, Tensor]) -> Tensor | None:
        """The largest of those of all parts and experts."""
        return tensors[_INPUT_SCALE].max() if self._uses_input_scale else None

    def write(self, weight: QTensor) -> dict[str, Tensor]:
        """The tensors of `large_keys`."""
        tensors = {}
        for key in self.large_keys:
            slot = self.slots[key]
            tensor = self._folded(getattr(weight, slot.role) if self._has(slot) else self._middles(weight), 0)
            if slot.role == "scales":
                tensor = tensor.T if slot.output_dim == 1 else tensor
            elif self._description.is_packed:
                codes, zeros = _bit_layouts.words_of("reload", self.format, self._layout)
                tensor = (codes if slot.role == "codes" else zeros).write(tensor)[key]
            tensors[key] = self._unfolded(tensor, slot.output_dim or 0).to(slot.dtype).contiguous()
        return tensors

    @property
    def _uses_input_scale(self) -> bool:
        return self._storage.takes_input_scale and not self._description.ignores_input_scale

    def _has(self, slot: Slot) -> bool:
        return slot.role != "zeros" or has_zeros(self.format)

    def _middles(self, weight: QTensor) -> Tensor:
        """The zero points that GPTQ and AWQ store for symmetric weights."""
        return torch.full_like(weight.scales, 1 << (self.format.bits - 1), dtype=torch.uint8)

    def _uncut_block(self) -> tuple[int, int]:
        (rows, cols), share = self._stored_format.block, self.share
        if rows > 1 and (self._rows != share.all_rows or any(part % rows for part in share.parts[:-1])):
            rows = math.gcd(rows, *share.parts)
        if cols > 0 and share.cols != share.all_cols and not self._storage.has_act_order:
            cols = math.gcd(cols, share.cols)
        return rows, cols

    def _format_in(self, block: tuple[int, int]) -> Format:
        format = self._stored_format
        if format.block[0] == 1 and block == format.block:
            return format
        if format == "nvfp4":
            raise ValueError(f"a rank's {self.share.cols} columns end inside a group of nvfp4")
        # Each part has its own scale for the tensor. Those of tall blocks are floats, whatever their values are.
        spelling = "row" if block[0] < 0 else f"{block[0]}x{block[1]}"
        return Format(f"{format.element}:{spelling}{':e8m0' if self._has_byte_scales else ''}")

    @property
    def _has_byte_scales(self) -> bool:
        return has_e8m0_scales(self._stored_format) and self._stored_format.block[0] == 1

    def _weight_slots(self, dtype: torch.dtype) -> dict[str, Slot]:
        (height, width), share = self._block, self.share
        has_whole_grid = width < 0 or self._storage.has_act_order
        grid_cols = 1 if width < 0 else ceil_div(share.all_cols if has_whole_grid else share.cols, width)
        grid = (ceil_div(self._rows, abs(height)), grid_cols)
        is_transposed = self._layout != COMPRESSED_TENSORS
        dims = (1, 0) if is_transposed else (0, 1)
        grid_dims = (dims[0], None if has_whole_grid else dims[1])

        if self._description.is_packed:
            codes, zeros = _bit_layouts.words_of("load", self.format, self._layout)
            slots = {codes.key: self._words_slot("codes", codes, (self._rows, share.cols), dims)}
            if has_zeros(self.format) or is_transposed:
                slots[zeros.key] = self._words_slot("zeros", zeros, grid, grid_dims)
        else:
            slots = {"weight": Slot("codes", (self._rows, share.cols), code_dtype(self.format), *dims)}

        if self._has_byte_scales or self.format == "nvfp4":
            dtype = scale_dtypes(self.format)[0]
        elif is_transposed:
            dtype = torch.float16
        elif height != 1 or width < 0 or not self._description.is_packed:
            dtype = torch.float32
        scales = Slot("scales", grid[::-1] if is_transposed else grid, dtype, *grid_dims, Fraction(height))
        return slots | {self._description.scales_key: self._per_part() if height < 0 else scales}

    def _words_slot(
        self,
        role: Literal["codes", "zeros"],
        words: _bit_layouts.Words,
        shape: tuple[int, int],
        dims: tuple[int, int | None],
    ) -> Slot:
        per_word = Fraction(8 * words.dtype.itemsize, self.format.bits)
        along_rows = words.fields.is_along_rows
        cuts = self.share.parts if along_rows else [] if self.share.cols == self.share.all_cols else [self.share.cols]
        if any(size % per_word for size in cuts):
            raise ValueError(f"a rank's sizes {list(cuts)} end inside a word of {words.key}")
        return Slot(role, words.stored_shape(shape), words.dtype, *dims, per_word if along_rows else Fraction(1))

    def _other_slots(self) -> dict[str, Slot]:
        slots = {}
        if (key := self._description.index_key) is not None:
            role: Literal["index", "unused"] = "index" if self._storage.has_act_order else "unused"
            slots[key] = Slot(role, (self.share.cols,), torch.int32, input_dim=0)
        if self._layout == COMPRESSED_TENSORS and self._description.is_packed and holds_integers(self.format):
            slots["weight_shape"] = Slot("unused", (2,), torch.int64)
        if self.format == "nvfp4":
            slots[_GLOBAL_SCALE] = self._per_part()
        if self._storage.takes_input_scale:
            slots[_INPUT_SCALE] = self._per_part() if self.share.experts is None else Slot("shared", (), torch.float32)
        elif self._storage.is_static:
            # Only so that it can be loaded: nvfp4 activations stay unquantized.
            slots["input_global_scale"] = self._per_part()
        return slots

    def _per_part(self) -> Slot:
        count = len(self.share.parts)
        return Slot("per part", () if count == 1 and self.share.experts is not None else (count,), torch.float32)

    def _for_each_row(self, values: Tensor) -> Tensor:
        stack = () if self.share.experts is None else (self.share.experts,)
        columns = values.reshape(*stack, -1, 1).split(1, -2)
        return torch.cat([one.expand(*stack, rows, 1) for one, rows in zip(columns, self.share.parts, strict=True)], -2)

    def _folded(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor if self.share.experts is None else tensor.movedim(0, dim).flatten(dim, dim + 1)

    def _unfolded(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor if self.share.experts is None else tensor.unflatten(dim, (self.share.experts, -1)).movedim(dim, 0)
