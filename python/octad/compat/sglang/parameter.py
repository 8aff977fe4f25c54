"""`sglang.srt.layers.parameter`: parameters that load their own rank's part of a checkpoint's tensor."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from octad.compat.sglang._errors import fail, require_one_element, require_shape
from octad.compat.sglang.weight_utils import narrow_padded_param_and_loaded_weight

__all__ = [
    "BasevLLMParameter",
    "BlockQuantScaleParameter",
    "ChannelQuantScaleParameter",
    "GroupQuantScaleParameter",
    "ModelWeightParameter",
    "PackedColumnParameter",
    "PackedvLLMParameter",
    "PerTensorScaleParameter",
    "RowvLLMParameter",
    "copy_with_check",
]

_QKV_SLOTS = {"q": 0, "k": 1, "v": 2}


def _copy(target: Tensor, loaded_weight: Tensor) -> None:
    require_shape("loaded_weight", loaded_weight, target.shape)
    target.copy_(loaded_weight)


def copy_with_check(target: Tensor, loaded_weight: Tensor) -> None:
    """Copies a tensor of the same shape. Its dtype may change only to a float type that is at least as wide."""
    require_shape("loaded_weight", loaded_weight, target.shape)
    are_floats = target.is_floating_point() and loaded_weight.is_floating_point()
    if target.dtype != loaded_weight.dtype and not (are_floats and target.itemsize >= loaded_weight.itemsize):
        fail("loaded_weight", f"a dtype that {target.dtype} holds without downcasting", loaded_weight.dtype, ValueError)
    target.copy_(loaded_weight)


def _load_shard(
    target: Tensor, loaded_weight: Tensor, dim: int, index: int, is_presharded: bool, *, pads_on_gpu: bool
) -> None:
    """Fills `target` with the shard of that index. Where the checkpoint ends too soon, the rest is zeros."""
    size = target.shape[dim]
    if target.device.type == "cpu" or (pads_on_gpu and not is_presharded):
        target, loaded_weight = narrow_padded_param_and_loaded_weight(
            target, loaded_weight, 0, index * size, dim, size, narrow_weight=not is_presharded
        )
    elif not is_presharded:
        loaded_weight = loaded_weight.narrow(dim, index * size, size)
    _copy(target, loaded_weight)


class BasevLLMParameter(torch.nn.Parameter):
    """A parameter that every rank holds whole."""

    def __new__(cls, data: Tensor, **kwargs: Any) -> "BasevLLMParameter":
        return super().__new__(cls, data, False)

    def __init__(self, data: Tensor, weight_loader: Callable[..., object]) -> None:
        self.weight_loader = weight_loader

    def _load_whole(self, loaded_weight: Tensor, *_rank: Any, **_shard: Any) -> None:
        _copy(self.data, loaded_weight)

    load_column_parallel_weight: Callable[..., None] = _load_whole
    load_row_parallel_weight: Callable[..., None] = _load_whole
    load_merged_column_weight: Callable[..., None] = _load_whole
    load_qkv_weight: Callable[..., None] = _load_whole


class _ColumnvLLMParameter(BasevLLMParameter):
    """A parameter that column-parallel layers split along `output_dim`."""

    def __init__(self, output_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_dim = output_dim

    def load_column_parallel_weight(
        self, loaded_weight: Tensor, tp_rank: int, use_presharded_weights: bool = False
    ) -> None:
        dim, size = self.output_dim, self.shape[self.output_dim]
        if use_presharded_weights:
            copy_with_check(self.data, loaded_weight)
        elif self.device.type == "cpu":
            _load_shard(self.data, loaded_weight, dim, tp_rank, False, pads_on_gpu=False)
        else:
            copy_with_check(self.data, loaded_weight.narrow(dim, tp_rank * size, size))

    def load_merged_column_weight(self, loaded_weight: Tensor, **kwargs: Any) -> None:
        """Loads the part of `shard_size` at `shard_offset`, for `tp_rank` unless `use_presharded_weights`."""
        part, is_presharded = self._part(kwargs), bool(kwargs.get("use_presharded_weights"))
        rank = 0 if is_presharded else kwargs["tp_rank"]
        _load_shard(part, loaded_weight, self.output_dim, rank, is_presharded, pads_on_gpu=True)

    def load_qkv_weight(
        self, loaded_weight: Tensor, tp_rank: int, use_presharded_weights: bool = False, **kwargs: Any
    ) -> None:
        """Loads the part `shard_id`, of `shard_size` at `shard_offset`. `num_heads` ranks share each KV head."""
        index = tp_rank if kwargs["shard_id"] == "q" else tp_rank // kwargs["num_heads"]
        part = self._part(kwargs)
        _load_shard(part, loaded_weight, self.output_dim, index, use_presharded_weights, pads_on_gpu=False)

    def _part(self, shard: dict[str, Any]) -> Tensor:
        size, offset = self._as_stored(shard["shard_size"], shard["shard_offset"])
        return self.data.narrow(self.output_dim, offset, size)

    def _as_stored(self, size: int, offset: int) -> tuple[int, int]:
        return size, offset


class RowvLLMParameter(BasevLLMParameter):
    """A parameter that row-parallel layers split along `input_dim`."""

    def __init__(self, input_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.input_dim = input_dim

    def load_row_parallel_weight(
        self, loaded_weight: Tensor, tp_rank: int, use_presharded_weights: bool = False
    ) -> None:
        if use_presharded_weights:
            _copy(self.data, torch.atleast_1d(loaded_weight))
        else:
            _load_shard(self.data, loaded_weight, self.input_dim, tp_rank, False, pads_on_gpu=True)


class ModelWeightParameter(_ColumnvLLMParameter, RowvLLMParameter):
    """Weights, which either kind of layer splits."""


class GroupQuantScaleParameter(_ColumnvLLMParameter, RowvLLMParameter):
    """Scales of groups, which are split as their weights are."""


class BlockQuantScaleParameter(_ColumnvLLMParameter, RowvLLMParameter):
    """Scales of blocks. Offsets and sizes count blocks."""


class ChannelQuantScaleParameter(_ColumnvLLMParameter):
    """A scale for each output."""


class PerTensorScaleParameter(BasevLLMParameter):
    """One scale for each part of a fused layer."""

    def load_merged_column_weight(self, loaded_weight: Tensor, shard_id: int | str, **kwargs: Any) -> None:
        """Loads the slot `shard_id`: a number, or "q", "k" or "v"."""
        if isinstance(shard_id, str) and shard_id not in _QKV_SLOTS:
            fail("shard_id", "a number, 'q', 'k' or 'v'", repr(shard_id))
        require_one_element("loaded_weight", loaded_weight)
        slot = self.data[_QKV_SLOTS[shard_id] if isinstance(shard_id, str) else shard_id]
        require_one_element("a slot of the parameter", slot)
        slot.copy_(loaded_weight.reshape(slot.shape))

    load_qkv_weight = load_merged_column_weight


class PackedColumnParameter(_ColumnvLLMParameter):
    """`packed_factor` codes share an element along `packed_dim`. Offsets and sizes still count codes."""

    def __init__(
        self, packed_factor: int | Fraction, packed_dim: int, marlin_tile_size: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.packed_factor, self.packed_dim, self.marlin_tile_size = packed_factor, packed_dim, marlin_tile_size

    def adjust_shard_indexes_for_packing(self, shard_size: int, shard_offset: int) -> tuple[int, int]:
        tile = self.marlin_tile_size or 1
        return int(shard_size // self.packed_factor) * tile, int(shard_offset // self.packed_factor) * tile

    def _as_stored(self, size: int, offset: int) -> tuple[int, int]:
        is_packed = self.packed_dim == self.output_dim
        return self.adjust_shard_indexes_for_packing(size, offset) if is_packed else (size, offset)


class PackedvLLMParameter(PackedColumnParameter, ModelWeightParameter):
    """Packed weights, which either kind of layer splits."""
