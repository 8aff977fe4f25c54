"""The parts of a quantization method that are the same in both engines, whose layers have a common ancestor."""

from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from octad.integrations._serving._description import Description
from octad.integrations._serving._engine import Engine
from octad.integrations._serving._layers import Loader, ServedExperts, ServedLinear
from octad.integrations._serving._matrix import Matrix, Share, Slot


class LinearMethod:
    """A subclass names its engine, and that engine's module of parameter classes."""

    engine: Engine
    parameters: ModuleType

    def __init__(self, config: Any, description: Description, prefix: str, *, keeps_tensors: bool = False) -> None:
        self._description, self._prefix, self._keeps_tensors = description, prefix, keeps_tensors
        block = description.storage.scheme.weights.block
        has_blocks = block[0] > 1 or description.scales_key == "weight_scale_inv"
        # The engines' loaders and models look for the block in all these places.
        self.weight_block_size = list(block) if has_blocks else None
        self.quant_config = config
        if has_blocks and getattr(config, "weight_block_size", None) != self.weight_block_size:
            self.quant_config = SimpleNamespace(get_name=config.get_name, weight_block_size=self.weight_block_size)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: Sequence[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Loader,
        **_: Any,
    ) -> None:
        share = Share(output_partition_sizes, input_size_per_partition, output_size, input_size)
        matrix = _matrix(self._prefix, self._description, share, params_dtype)
        if matrix.is_refined and self._keeps_tensors:
            raise ValueError(f"octad: {self._prefix}: the model reads its scales, so its shards must be whole blocks")

        def wrap(slot: Slot, data: Tensor, loader: Loader) -> Any:
            kind, dims = _parameter_class(slot, is_refined=matrix.is_refined)
            parameter = getattr(self.parameters, kind)(data=data, weight_loader=loader, **dims)
            if slot.role == "scales":
                parameter.format_ue8m0 = slot.dtype == torch.uint8
            return parameter

        layer.weight_block_size = self.weight_block_size
        layer.logical_widths, layer.orig_dtype = output_partition_sizes, params_dtype
        layer.input_size_per_partition, layer.output_size_per_partition = share.cols, sum(share.parts)
        self._served = ServedLinear(self._prefix, {"": matrix}, keeps_tensors=self._keeps_tensors)
        self._served.register(layer, weight_loader, wrap)
        self.engine.say_of(self._prefix, self._served.describe())

    def process_weights_after_loading(self, layer: Any) -> None:
        self._served.pack(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._served.module._multiply(x, bias)


class ExpertsMethod:
    engine: Engine
    _description: Description
    _prefix: str

    def _create(self, layer: Any, share: Share, dtype: torch.dtype, weight_loader: Loader, **options: Any) -> None:
        """`share` is that of the down projection, and `options` are for `octad.nn.Experts`."""
        gate_up = Share([share.cols] * 2, share.all_rows, 2 * share.all_cols, share.all_rows, share.experts)
        matrices = [_matrix(self._prefix, self._description, each, dtype) for each in (gate_up, share)]
        self._served = ServedExperts(self._prefix, *matrices, **options)
        self._served.register(layer, weight_loader, _stacked_parameter)
        self.engine.say_of(self._prefix, self._served.describe())

    def process_weights_after_loading(self, layer: Any) -> None:
        self._served.pack(layer)


def _matrix(prefix: str, description: Description, share: Share, dtype: torch.dtype) -> Matrix:
    try:
        return Matrix(description, share, dtype)
    except ValueError as error:
        raise ValueError(f"octad: {prefix}: {error}") from error


def _parameter_class(slot: Slot, *, is_refined: bool) -> tuple[str, dict[str, Any]]:
    """By its class and dimensions a parameter tells the layer's loader how to cut a tensor."""
    dims = {name: dim for name in ("output_dim", "input_dim") if (dim := getattr(slot, name)) is not None}
    if slot.role == "per part":
        return "PerTensorScaleParameter", dims
    if slot.output_dim is None:
        return "RowvLLMParameter" if dims else "BasevLLMParameter", dims
    is_cut_along_k = slot.input_dim is not None
    if slot.rows_per_entry == 1:
        kind = "GroupQuantScaleParameter" if slot.role == "scales" else "ModelWeightParameter"
        return kind if is_cut_along_k else "ChannelQuantScaleParameter", dims
    if slot.role == "scales" and not is_refined:
        return "BlockQuantScaleParameter", dims
    packing = {"packed_dim": slot.output_dim, "packed_factor": slot.rows_per_entry}
    return "PackedvLLMParameter" if is_cut_along_k else "PackedColumnParameter", dims | packing


def _stacked_parameter(slot: Slot, data: Tensor, loader: Loader) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(data, requires_grad=False)
    granularity = "tensor" if slot.role == "per part" else "channel" if slot.input_dim is None else "group"
    if slot.role == "scales" and slot.rows_per_entry > 1:
        granularity = "block"
    vars(parameter).update(weight_loader=loader, is_transposed=slot.output_dim == 1, quant_method=granularity)
    return parameter
