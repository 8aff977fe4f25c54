"""How a layer's weights lie in its buffer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octad import _layout, _native, _ops
from octad._bit_layouts import index_by_position
from octad._checks import check_dtype, check_shape, check_type, refuse
from octad._format import Format, code_dtype, handle_of, has_e8m0_scales, has_zeros, is_for_weights
from octad._qtensor import QTensor
from octad._ranges import check_ranges


@dataclass(frozen=True)
class Packing:
    """The same on every device, although the buffer's bytes are not."""

    format: Format
    shape: tuple[int, int]
    origin: tuple[int, int]
    scale_dtype: torch.dtype
    scales_shape: tuple[int, ...]
    has_group_index: bool
    # All that the core needs beyond the shape and the format.
    handle: int

    @staticmethod
    def of(weight: QTensor, activations: Format | None, operation: str = "Linear") -> "Packing":
        """For a matrix, or for each matrix of a stack."""
        format, (rows, cols), index = weight.format, weight.shape[-2:], weight.group_index
        is_weight_only = _native.is_weight_only(handle_of(format), handle_of(activations))
        if index is not None and not is_weight_only:
            refuse(operation, "activations", "none for weights with a group index", activations)
        # The few scales of 8-bit rows and tall blocks are widened, so that any others can be loaded in their place.
        has_few_scales = not is_for_weights(format) and (format.block[0] != 1 or format.block[1] < 0)
        if has_e8m0_scales(format):
            dtype = torch.uint8 if is_weight_only else torch.float32
        else:
            dtype = weight.scales.dtype if is_weight_only and not has_few_scales else torch.float32
        blocks = _layout.scales_shape(_layout.reach((rows, cols), weight.origin), format)
        if index is not None:
            blocks[1] = weight.scales.shape[-1]
            index = (
                index_by_position(cols, format, torch.device("cpu")) if index.is_meta or index.numel() == 0 else index
            )
        handle = _native.plan_packing(is_weight_only, dtype, _native.pair_handle(*weight.origin), index, blocks[1])
        return Packing(format, (rows, cols), weight.origin, dtype, tuple(blocks), index is not None, handle)

    def check_fits(self, weight: QTensor, argument: str = "weight", batch: tuple[int, ...] = ()) -> None:
        """Refuses weights that cannot take the place of those that were packed so. `batch` counts a stack's."""
        check_type("load", argument, weight, QTensor, "a QTensor")
        if weight.format != self.format:
            refuse("load", argument, f"format {self.format}", weight.format)
        check_shape("load", argument, weight.shape, (*batch, *self.shape))
        if weight.origin != self.origin:
            refuse("load", f"{argument}.origin", str(self.origin), weight.origin)
        if (weight.group_index is not None) != self.has_group_index:
            expected, got = ("a tensor", "none") if self.has_group_index else ("none", "a tensor")
            refuse("load", f"{argument}.group_index", f"{expected}, as the layer was made with", got)
        if self.has_group_index:
            check_shape("load", f"{argument}.scales", weight.scales.shape, (*batch, *self.scales_shape))
        if self.scale_dtype.itemsize == 2:
            check_dtype("load", f"{argument}.scales", weight.scales.dtype, (self.scale_dtype,))
        check_ranges("load", argument, weight)
        if weight.group_index is not None and not weight.group_index.is_meta:
            _native.check_room(self.handle, weight.group_index)

    def buffer_bytes(self, device: torch.device) -> int:
        return _native.packed_bytes(device, *self.shape, handle_of(self.format), self.handle)

    def stride_bytes(self, device: torch.device) -> int:
        """The length of each matrix's row in the buffer of a stack."""
        return _native.stack_stride_bytes(device, *self.shape, handle_of(self.format), self.handle)

    def buffers_in(self, stack: Tensor) -> tuple[Tensor, ...]:
        return stack[:, : self.buffer_bytes(stack.device)].unbind()

    def pack(self, weight: QTensor, buffer: Tensor) -> None:
        plain = weight.to(scale_layout="row") if weight.scale_layout == "expert" else weight
        _ops.pack(*plain._weight_arguments(), buffer, *self.arguments())

    def unpack(self, buffer: Tensor, *, has_one_global_scale: bool) -> QTensor:
        """`buffer` may be that of a stack."""
        batch, (rows, cols) = buffer.shape[:-1], self.shape
        # Filled, since weight-only layers without codes keep no scales either.
        scales = buffer.new_ones((*batch, *self.scales_shape), dtype=self.scale_dtype)
        zeros = buffer.new_zeros(scales.shape) if has_zeros(self.format) else None
        index = buffer.new_zeros((*batch, cols), dtype=torch.int32) if self.has_group_index else None
        global_scale = buffer.new_ones((*batch, rows, 1), dtype=torch.float32) if self.format == "nvfp4" else None
        weight = QTensor(buffer.new_empty((*batch, rows, cols), dtype=code_dtype(self.format)), scales, self.format)
        weight._set_parts(zeros, index, global_scale, self.origin)
        for number, own in enumerate(self.buffers_in(buffer) if batch else [buffer]):
            _ops.unpack(own, *self.arguments(), *(weight._matrix(number) if batch else weight)._weight_arguments())
        if global_scale is not None and has_one_global_scale and rows != 0:
            weight._set_parts(zeros, index, (global_scale[:, :1] if batch else global_scale[0]).clone(), self.origin)
        return weight

    def arguments(self) -> tuple[int, int, int]:
        """As the operators take it, after the buffer."""
        return _native.pair_handle(*self.shape), handle_of(self.format), self.handle
