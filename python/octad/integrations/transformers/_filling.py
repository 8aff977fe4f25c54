"""Puts a checkpoint's quantized layers into a model, around transformers' reading of the float tensors."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from octad._model_experts import obstacle
from octad.checkpoint import CheckpointError
from octad.checkpoint._checkpoint import Checkpoint
from octad.checkpoint._experts import ExpertBlock
from octad.checkpoint._layer import Layer
from octad.checkpoint._sharding import Shard
from octad.integrations.transformers._cuts import INNER_MULTIPLE, Cut, Plan
from octad.integrations.transformers._layers import experts_of, linear_of, matrix_shape

# A buffer of a layer's stored size. By it transformers plans the memory, and tells which device the layer gets.
_ROOM = "octad_room"


class Filler:
    """`device` is for the quantized layers, in place of transformers' choice. With a `shard`, only that is read."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        device: torch.device | None = None,
        shard: Shard | None = None,
        deals_experts: bool = False,
        key_mapping: dict[str, str] | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.plan: Plan | None = None
        self._device, self._shard, self._deals_experts, self._key_mapping = device, shard, deals_experts, key_mapping
        # Each by its path in the model, which need not be that in the files.
        self._layers: dict[str, Layer] = {}
        self._experts: dict[str, ExpertBlock] = {}
        self._floats: dict[str, Layer] = {}

    def before(self, model: Any) -> None:
        """Checks every layer against the model, and hides from transformers the parameters that they replace."""
        if self._shard is not None:
            self.plan = Plan(model, self._shard)
        self._match(model)
        stored: dict[str, Layer | ExpertBlock] = {**self._layers, **self._experts}
        for path, source in stored.items():
            _hide(model.get_submodule(path), 0 if self._device else source.stored_bytes)
        for target, origin in list(model.all_tied_weights_keys.items()):
            if stored.keys() & {target.rpartition(".")[0], origin.rpartition(".")[0]}:
                del model.all_tied_weights_keys[target]
                model.config.tie_word_embeddings = False

        floats = [f"{path}.weight" for path in self._floats]
        floats += [target for target, origin in model.all_tied_weights_keys.items() if origin in floats]
        own = [path + "." for path in (*stored, *self._floats)]
        own += [source.path + "." for source in (*stored.values(), *self._floats.values())]
        own += ["." + name.rpartition(".")[2] for name in self.checkpoint.set_aside]
        _ignore(model, "_keys_to_ignore_on_load_missing", floats)
        _ignore(model, "_keys_to_ignore_on_load_unexpected", own)

    def after(self, model: Any) -> None:
        if {"cpu", "disk"} & (devices := set(getattr(model, "hf_device_map", {}).values())) and devices != {"cpu"}:
            raise ValueError("from_pretrained: device_map: octad's layers cannot be offloaded to the CPU or a disk")
        for path, layer in self._floats.items():
            weight = model.get_submodule(path).weight
            weight.data = layer.read().weight.dequantize().to(weight)
        for path, layer in self._layers.items():
            self._replace(model, path, self._linear(path, model.get_submodule(path), layer))
        for path, block in self._experts.items():
            self._replace(model, path, self._stack(model.get_submodule(path), block))
        config = self.checkpoint.config
        model.config.quantization_config = {**config.settings, "quant_method": config.method}

    def _match(self, model: Any) -> None:
        modules, keys = dict(model.named_modules()), model.state_dict()
        transforms = get_model_conversion_mapping(model, self._key_mapping)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

        def place(key: str, converters: list[WeightConverter]) -> tuple[str, bool]:
            """The module that transformers would give this tensor to, and whether it would rearrange it first."""
            renamed, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, keys)
            is_own_name = renamed not in keys and key in keys
            return (key if is_own_name else renamed).rpartition(".")[0], pattern is not None and not is_own_name

        layers = dict(self.checkpoint.layers)
        for block in self.checkpoint.experts.values():
            path, _ = place(f"{block.path}.down_proj", [])
            # Otherwise the model has no such block, or a module for each expert.
            if f"{path}.down_proj" in keys:
                _check_experts(modules[path], block)
                self._experts[path] = block
                for layer in block.layers:
                    del layers[layer.path]
        for layer in layers.values():
            path, is_rearranged = place(f"{layer.path}.weight", converters)
            shape = matrix_shape(modules.get(path))
            if f"{path}.weight" in keys and not is_rearranged:
                _check_layer(modules[path], shape or tuple(keys[f"{path}.weight"].shape), layer)
                # Embeddings and routers read their weights, and so get them as floats.
                (self._floats if shape is None else self._layers)[path] = layer
            elif is_rearranged and path in modules:
                raise layer.codes.error("transformers joins or splits this layer, which quantized ones do not allow")
            elif "." in path and path.rpartition(".")[0] in modules:
                raise layer.codes.error("no layer of the model uses this tensor")

    def _linear(self, path: str, old: Any, layer: Layer) -> torch.nn.Module:
        cut = Cut((0, 0)) if self.plan is None else self.plan.layers.get(path, Cut((0, 0)))
        weights = layer.read(cut.rows, cut.cols)
        # Early GPTQ files have a bias of zeros for every layer.
        if old.bias is None and weights.bias is not None and not weights.bias.any():
            weights = weights._replace(bias=None)
        try:
            new: Any = linear_of(weights, old.weight.dtype, self._device or old.get_buffer(_ROOM).device)
        except ValueError as error:
            raise layer.codes.error(str(error)) from error
        if cut.is_share:
            new._octad_cut = cut
        return new  # type: ignore[no-any-return]

    def _stack(self, old: Any, block: ExpertBlock) -> torch.nn.Module:
        for name, tensor in list(vars(old).items()):
            if isinstance(tensor, torch.Tensor):
                setattr(old, name, torch.nn.Parameter(tensor))
        own = inner = None
        if self._shard is not None and self._deals_experts:
            own = self._shard.split(block.count)
        elif self._shard is not None:
            inner = self._shard.split(block.intermediate_size, INNER_MULTIPLE)
        gate_up, down = block.read(own, inner)
        total = block.count if own is None or self._shard is None else own.size * self._shard.ranks
        try:
            device = self._device or old.get_buffer(_ROOM).device
            return experts_of(old, gate_up, down, device, first_expert=own.start if own else 0, total_experts=total)
        except ValueError as error:
            raise CheckpointError(block.layers[0].codes.file, block.path, error) from error

    @staticmethod
    def _replace(model: Any, path: str, new: torch.nn.Module) -> None:
        # Across several GPUs, such a hook brings the layer its input.
        if hook := getattr(model.get_submodule(path), "_hf_hook", None):
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(new, hook)
        model.set_submodule(path, new)


def _check_layer(module: Any, shape: tuple[int, ...], layer: Layer) -> None:
    if layer.shape != shape:
        raise layer.codes.error(f"expected a weight of {list(shape)}, got one of {list(layer.shape)}")
    if getattr(module, "bias", None) is not None and not layer.has_bias:
        raise CheckpointError(layer.codes.file, f"{layer.path}.bias", "the model needs this tensor, and no file has it")


def _check_experts(module: Any, block: ExpertBlock) -> None:
    codes = block.layers[0].codes
    if reason := obstacle(module):
        raise codes.error(f"octad cannot run the experts of {type(module).__name__}: {reason}")
    count, *sizes = module.down_proj.shape
    expected = [count, *(reversed(sizes) if module.is_transposed else sizes)]
    if expected != (found := [block.count, block.hidden_size, block.intermediate_size]):
        raise codes.error(f"expected experts whose down projections are {expected}, got {found}")
    if module.has_bias and (bare := next((layer for layer in block.layers if not layer.has_bias), None)):
        raise bare.codes.error("the model needs this layer's bias, and no file has it")


def _hide(module: Any, room: int) -> None:
    """They stay as attributes, since the model's code for initializing weights looks at them."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        setattr(module, name, parameter.detach())
        getattr(module, name)._is_hf_initialized = True
    module._is_hf_initialized = True
    module.register_buffer(_ROOM, torch.empty(room, dtype=torch.uint8, device="meta"), persistent=False)


def _ignore(model: Any, attribute: str, names: Iterable[str]) -> None:
    """One pattern serves all layers, since transformers tries each of them on each tensor."""
    patterns = {re.sub(r"\d+", r"\\d+", re.escape(name)) for name in names}
    setattr(model, attribute, {*(getattr(model, attribute) or ()), *patterns})
