"""Shard narrowing, of `sglang.srt.model_loader.weight_utils`."""

from torch import Tensor

from octad.checkpoint._sharding import as_span

__all__ = ["get_actual_shard_size", "narrow_padded_param_and_loaded_weight"]


def get_actual_shard_size(shard_size: int, weight_start: int, weight_end: int) -> int:
    """How much of a shard lies before the end of the checkpoint's tensor."""
    return len(as_span(range(weight_start, weight_start + shard_size), weight_end).indices)


def narrow_padded_param_and_loaded_weight(
    param_data: Tensor,
    loaded_weight: Tensor,
    param_data_start: int,
    weight_start: int,
    dim: int,
    shard_size: int,
    narrow_weight: bool = True,
) -> tuple[Tensor, Tensor]:
    """Views of the parameter and the checkpoint for the caller to copy. It zeroes what the checkpoint does not fill.

    Without `narrow_weight`, the checkpoint holds this shard alone.
    """
    available = loaded_weight.shape[dim]
    length = get_actual_shard_size(shard_size, weight_start if narrow_weight else 0, available)
    real, padding = param_data.narrow(dim, param_data_start, shard_size).tensor_split([length], dim)
    padding.zero_()
    return real, loaded_weight.narrow(dim, min(weight_start, available), length) if narrow_weight else loaded_weight
