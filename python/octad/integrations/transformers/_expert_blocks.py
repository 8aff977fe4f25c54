"""Makes a layer of experts from a checkpoint's block of them."""

from typing import Any

import torch

from octad._layout import ceil_div
from octad._model_experts import obstacle, replacement
from octad.checkpoint._experts import ExpertBlock
from octad.checkpoint._sharding import Span
from octad.integrations.transformers._layers import moved
from octad.nn._experts import Experts
from octad.nn._packing import Packing
from octad.nn._stack import PackedStack

# Unpacked and stacked, experts take up to four times their room. Each piece costs the time to open its files.
_PIECES = 8


def check_experts(module: Any, block: ExpertBlock) -> None:
    codes = block.layers[0].codes
    if reason := obstacle(module):
        raise codes.error(f"octad cannot run the experts of {type(module).__name__}: {reason}")
    count, *sizes = module.down_proj.shape
    expected = [count, *(reversed(sizes) if module.is_transposed else sizes)]
    if expected != (found := [block.count, block.hidden_size, block.intermediate_size]):
        raise codes.error(f"expected experts whose down projections are {expected}, got {found}")
    if module.has_bias and (bare := next((layer for layer in block.layers if not layer.has_bias), None)):
        raise bare.codes.error("the model needs this layer's bias, and no file has it")


def read_experts(old: Any, block: ExpertBlock, own: Span, inner: Span | None, device: torch.device) -> Experts:
    """The stand-in for transformers' module `old`, with the experts `own` and their channels `inner`."""
    step = ceil_div(own.size, _PIECES) if block.is_uniform() else own.size
    stacks: list[PackedStack] = []
    biases: list[list[torch.Tensor]] = [[], []]
    for first in range(0, own.size, step):
        start, count = own.start + first, min(step, own.size - first)
        gate_up, down = pair = [moved(one, device) for one in block.read(range(start, start + count), inner)]
        # Under act-order only one of the two may have kept its activations' format.
        is_alike = gate_up.activations == down.activations
        activations = gate_up.activations if is_alike else None
        if not stacks:
            stacks = [PackedStack(Packing.of(one.weight, activations), own.size, device, activations) for one in pair]
        for stack, own_biases, weights in zip(stacks, biases, pair, strict=True):
            stack.overwrite_from(first, weights.weight)
            own_biases += [] if weights.bias is None else [weights.bias]
    matrices: list[Any] = stacks
    options: dict[str, Any] = {"input_scales": (gate_up.input_scale, down.input_scale), "amax_cap": gate_up.amax_cap}
    layer = replacement(
        old,
        matrices[0],
        matrices[1],
        activations,
        biases=tuple(torch.cat(pieces) if pieces else None for pieces in biases),
        first_expert=own.start,
        total_experts=max(block.count, own.start + own.size),
        **(options if is_alike else {}),
    )
    return layer.to(old.down_proj.dtype).eval()
