"""Runs the projections that share an input, such as q, k and v, as one product.

Each stays a module under its own name, so the model's code, its state_dict and its adapters see no change.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from octad._checks import check_shape, check_tensor, check_type, refuse
from octad._qtensor import QTensor
from octad.checkpoint import _joining
from octad.integrations.transformers._glue import use_own_norms, use_own_rotary
from octad.integrations.transformers._layers import linear_of, weights_of
from octad.nn._linear import Linear

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))


def fuse(model: PreTrainedModel) -> None:
    """Makes one product of q, k and v, and one of gate and up, and gives norms and rotary embeddings to octad."""
    check_type("fuse", "model", model, PreTrainedModel, "a transformers model")
    if any(isinstance(module._modules.get("lora"), torch.nn.Module) for module in model.modules()):
        refuse("fuse", "model", "one without an adapter: load that afterwards", "one with")
    for parent in list(model.modules()):
        fuse_siblings(model, parent)
    use_own_norms(model)
    use_own_rotary(model)


def fuse_siblings(model: PreTrainedModel, parent: torch.nn.Module) -> None:
    """Leaves apart those that would compute something else, or more slowly, together."""
    for names in _SIBLINGS:
        layers: list[Any] = [parent._modules.get(name) for name in names]
        # accelerate's hooks replace `forward`, and cross-attention gives q another input than k and v.
        are_plain = all(type(layer) is Linear and "forward" not in vars(layer) for layer in layers)
        if are_plain and not model.config.is_encoder_decoder and _can_fuse(layers):
            fusion = Fusion(layers)
            fusion.follow(parent)
            for index, name in enumerate(names):
                setattr(parent, name, FusedLinear(layers[index], fusion, index))


def _can_fuse(layers: Sequence[Linear]) -> bool:
    def traits(layer: Linear) -> tuple[object, ...]:
        packing = layer._packing
        input_scale = None if layer.input_scale is None else layer.input_scale.item()
        index = layer._unpack().group_index if packing.has_group_index else None
        weights = (layer.in_features, layer.weight.device, packing.origin, packing.scale_dtype, packing.scales_shape[1])
        return (*weights, layer._scheme, layer._amax_cap, input_scale, None if index is None else index.tolist())

    block_rows = max(layers[0]._scheme.weights.block[0], 1)
    meet_at_edges = layers[0]._packing.origin[0] == 0 and all(one.out_features % block_rows == 0 for one in layers[:-1])
    first = traits(layers[0])
    return meet_at_edges and all(traits(layer) == first for layer in layers[1:])


class Fusion:
    """The layer that holds the rows of all the parts, and its last result."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self.layer = linear_of(_joining.fuse([weights_of(layer) for layer in layers]), layers[0].weight.dtype)
        self.sizes = [layer.out_features for layer in layers]
        self.starts = [0, *accumulate(self.sizes)]
        self.input_scales = [None if one.input_scale is None else one.input_scale.clone() for one in layers]
        self._formats = [layer._scheme.weights for layer in layers]
        self._has_one_global_scale = [layer._has_one_global_scale for layer in layers]
        self._is_running = False
        self._last: tuple[Tensor, Tensor] | None = None
        self._arrivals: dict[int, QTensor] | None = None

    def follow(self, parent: torch.nn.Module) -> None:
        parent.register_forward_pre_hook(self._begin_call)
        parent.register_forward_hook(self._end_call, always_call=True)
        parent.register_load_state_dict_pre_hook(self._begin_load)
        parent.register_load_state_dict_post_hook(self._end_load)

    def output(self, index: int, x: Tensor) -> Tensor:
        # Read once: another thread may replace it, which then costs a product but no wrong result.
        last = self._last
        if last is None or last[0] is not x:
            last = (x, self.layer(x))
            # Outside the parent's call, nothing promises that `x` stays as it is until the next part sees it.
            if self._is_running:
                self._last = last
        return last[1].narrow(-1, self.starts[index], self.sizes[index])

    def weight(self, index: int, whole: QTensor) -> QTensor:
        """That part of the unpacked layer, in the format that it came in."""
        part = whole.narrow(0, self.starts[index], self.sizes[index])
        scales, zeros, global_scale = part.scales, part.zeros, part.global_scale
        if self._formats[index].block[0] < 0:
            scales, zeros = scales[:1], None if zeros is None else zeros[:1]
        if global_scale is not None and self._has_one_global_scale[index]:
            global_scale = global_scale.flatten()[:1].clone()
        # Copies, since safetensors stores no tensors that share memory.
        weight = QTensor(part.codes.clone(), scales.clone(), self._formats[index])
        zeros, group_index = (None if tensor is None else tensor.clone() for tensor in (zeros, part.group_index))
        return weight._set_parts(zeros, group_index, global_scale, part.origin)

    def replace(self, index: int, weight: QTensor) -> None:
        """While the parent loads, the parts wait for each other: a new group index fits only all of them at once."""
        if self._arrivals is None:
            self._write({index: weight})
        else:
            self._arrivals[index] = weight

    def _write(self, arrivals: dict[int, QTensor]) -> None:
        whole, device = self.layer._unpack(), self.layer.weight.device
        count = len(self.sizes)
        parts = [arrivals[i].to(device) if i in arrivals else self.weight(i, whole) for i in range(count)]
        self.layer.load(_joining.join_rows(parts))
        self._has_one_global_scale = [one.global_scale is not None and one.global_scale.numel() == 1 for one in parts]

    def _begin_call(self, *_: object) -> None:
        self._is_running = True

    def _end_call(self, *_: object) -> None:
        self._is_running, self._last = False, None

    def _begin_load(self, *_: object) -> None:
        self._arrivals = {}

    def _end_load(self, *_: object) -> None:
        arrivals, self._arrivals = self._arrivals, None
        if arrivals:
            self._write(arrivals)


class FusedLinear(Linear):
    """Some rows of a fused layer, which behave as the layer that they were."""

    def __init__(self, layer: Linear, fusion: Fusion, index: int) -> None:
        vars(self).update(vars(layer))
        del vars(self)["_packed"]
        self._parameters = {}
        self._has_bias = layer.bias is not None
        self.fusion, self.index = fusion, index

    def forward(self, x: Tensor) -> Tensor:
        return self.fusion.output(self.index, x)

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        whole = self.fusion.layer.bias
        if whole is None or not self._has_bias:
            return None
        return whole.detach().narrow(0, self.fusion.starts[self.index], self.out_features)

    @property
    def _packed(self) -> Tensor:  # type: ignore[override]
        return self.fusion.layer._packed

    @property
    def _input_scale(self) -> Tensor | None:  # type: ignore[override]
        return self.fusion.layer._input_scale

    def _explain(self, tokens: int) -> str:
        return self.fusion.layer._explain(tokens)

    def _unpack(self) -> QTensor:
        return self.fusion.weight(self.index, self.fusion.layer._unpack())

    def _overwrite(self, weight: QTensor) -> None:
        self.fusion.replace(self.index, weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FusedLinear":
        self._dtype = self.fusion.layer._apply(fn)._dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        return torch.nn.Module.__getstate__(self)  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._input_scale is not None:
            destination[prefix + "input_scale"] = self._input_scale.clone()
        if self.bias is not None:
            destination[prefix + "bias"] = self.bias.clone()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, *reports: list[str]
    ) -> None:
        missing_keys, _, errors = reports
        key, bias = prefix + "bias", self.bias
        if bias is not None and key in state_dict:
            try:
                check_tensor("load", "bias", state_dict[key])
                check_shape("load", "bias", state_dict[key].shape, bias.shape)
            except ValueError as error:
                errors.append(f"{key}: {error}")
                return
            bias.copy_(state_dict[key].detach())
        elif bias is not None:
            missing_keys.append(key)
        rest = {name: value for name, value in state_dict.items() if bias is None or name != key}
        super()._load_from_state_dict(rest, prefix, metadata, strict, *reports)

    def _load_checked(self, weight: QTensor | None, input_scale: Tensor | None, *, assigns: bool) -> None:
        if weight is not None:
            if assigns:
                self.to(weight.codes.device)
            self._overwrite(weight)
        if input_scale is not None and self._input_scale is not None:
            # One input has one scale, and only the largest clips no part's range.
            scales = self.fusion.input_scales
            scales[self.index] = input_scale
            self._input_scale.fill_(max(scale.item() for scale in scales if scale is not None))
