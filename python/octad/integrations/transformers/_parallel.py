"""Tensor and expert parallelism: each rank keeps its share of a model, and hooks join the ranks' results."""

import atexit
import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from octad._checks import refuse
from octad.checkpoint._sharding import Shard, Span, as_span
from octad.integrations.transformers._cuts import SPARE_ROWS, Cut, Plan, cut_of, share_of
from octad.integrations.transformers._layers import linear_of, weights_of
from octad.nn._experts import Experts
from octad.nn._linear import Linear


def join_ranks(device: torch.device, group: dist.ProcessGroup | None) -> Shard:
    """Starts the default group from what torchrun has put into the environment, unless the caller has."""
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            refuse(
                "load", "parallel", "a process that torchrun started, or an initialized torch.distributed", "neither"
            )
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave_ranks)
    return Shard(dist.get_rank(group), dist.get_world_size(group))


def _leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def deal_float_experts(model: Any, plan: Plan) -> dict[str, int]:
    """Drops the other ranks' experts, before any is quantized. Gives the first that each block keeps."""
    firsts = {}
    for path in plan.experts:
        if not isinstance(experts := model.get_submodule(path), Experts):
            own = plan.shard.split(len(experts.down_proj))
            for name, parameter in list(experts.named_parameters(recurse=False)):
                setattr(experts, name, _parameter(share_of(parameter, 0, own)))
            experts.num_experts, firsts[path] = own.size, own.start
    return firsts


def distribute(model: Any, plan: Plan, first_experts: dict[str, int], group: dist.ProcessGroup | None) -> None:
    """Cuts the layers that were not read as shares, and makes the ranks compute one result."""
    model._octad_shard = plan.shard
    shares: dict[Tensor, torch.nn.Parameter] = {}
    for path, cut in plan.layers.items():
        layer = model.get_submodule(path)
        if isinstance(layer, Linear) and not cut_of(layer).is_share:
            model.set_submodule(path, layer := linear_of(cut.of_weights(weights_of(layer)), layer.weight.dtype))
        elif not isinstance(layer, Linear):
            _cut_float(layer, cut, shares)
        layer._octad_cut = cut
        if cut.cols is not None:
            layer.register_forward_hook(partial(_sum, group))

    for path, (heads, heads_to_a_key) in plan.attention.items():
        attention = model.get_submodule(path)
        attention.num_key_value_groups = heads_to_a_key
        if isinstance(getattr(attention, "sinks", None), Tensor):
            attention.sinks = _parameter(share_of(attention.sinks, 0, heads))

    for path in plan.experts:
        experts = model.get_submodule(path)
        if path in first_experts and isinstance(experts, Experts):
            experts.first_expert, experts.total_experts = first_experts[path], experts.num_experts * plan.shard.ranks
        elif path in first_experts:
            experts.register_forward_pre_hook(partial(_own_experts, first_experts[path]))
        experts.register_forward_hook(partial(_sum, group))

    if plan.embedding is not None and plan.head is not None:
        cut, embedding = plan.layers[plan.head], model.get_submodule(plan.embedding)
        embedding.register_forward_pre_hook(partial(_own_tokens, as_span(cut.rows, cut.shape[0])))
        embedding.register_forward_hook(partial(_sum, group))
        model.get_submodule(plan.head).register_forward_hook(partial(_gather_logits, group, cut.shape[0]))


def _parameter(share: Tensor) -> torch.nn.Parameter:
    """A copy, so that the whole tensor is freed."""
    return torch.nn.Parameter(share.clone(memory_format=torch.contiguous_format), requires_grad=False)


def _cut_float(layer: Any, cut: Cut, shares: dict[Tensor, torch.nn.Parameter]) -> None:
    """A head that is tied to the embedding stays so, through `shares`."""
    if layer.weight not in shares:
        shares[layer.weight] = _parameter(cut.of_columns(cut.of_rows(layer.weight)))
    layer.weight = shares[layer.weight]
    if isinstance(layer, torch.nn.Embedding):
        layer.num_embeddings, layer.padding_idx = len(layer.weight), None
    else:
        layer.out_features, layer.in_features = layer.weight.shape
        layer.bias = _parameter(cut.of_rows(layer.bias)) if layer.bias is not None and cut.has_bias else None


def _sum(group: dist.ProcessGroup | None, _module: object, _inputs: object, y: Tensor) -> Tensor:
    y = y.detach().contiguous()
    dist.all_reduce(y, group=group)
    return y


def _own_tokens(rows: Span, _module: object, inputs: tuple[Tensor]) -> tuple[Tensor]:
    ids = inputs[0]
    return (torch.where((ids >= rows.start) & (ids < rows.stop), ids - rows.start, rows.size - 1),)


def _own_experts(first: int, experts: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """transformers' experts cannot pass over an id, so another rank's becomes one of theirs under the weight 0."""
    x, ids, weights = inputs
    ids = ids - first
    is_foreign = (ids < 0) | (ids >= experts.num_experts)
    return x, ids.masked_fill(is_foreign, 0), weights.masked_fill(is_foreign, 0)


def _gather_logits(group: dist.ProcessGroup | None, size: int, _module: object, _inputs: object, y: Tensor) -> Tensor:
    own = y.detach()[..., :-SPARE_ROWS].contiguous()
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group=group)
    return torch.cat(parts, dim=-1)[..., :size].contiguous()
