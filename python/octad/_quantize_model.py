"""Swaps the linear layers of a model for quantized ones."""

from collections.abc import Iterable
from typing import NoReturn, TypeVar, cast

import torch

from octad._checks import check_device_kind, check_tensor, check_type, refuse
from octad._scheme import Scheme, runnable_scheme
from octad.nn._linear import Linear

_Model = TypeVar("_Model", bound=torch.nn.Module)


def quantize_model(model: _Model, scheme: Scheme | str, skip: Iterable[str] | str = ("lm_head",)) -> _Model:
    """Replaces each `torch.nn.Linear` and transformers `Conv1D` in `model` by an `octad.nn.Linear`. Returns `model`.

    A layer stays as it is if an entry of `skip` is a run of whole components of its name, or if its weight is tied to
    a module that stays, such as an embedding. Subclasses stay too, since they may compute something else.
    """
    check_type("quantize_model", "model", model, torch.nn.Module, "a torch.nn.Module")
    if _is_linear(model):
        refuse("quantize_model", "model", "a module that holds layers", "a lone layer: use Linear.from_float")
    scheme = runnable_scheme("quantize_model", scheme)
    check_type("quantize_model", "skip", skip, Iterable, "module names")
    skipped = [skip] if isinstance(skip, str) else list(skip)
    for entry in skipped:
        check_type("quantize_model", "skip", entry, str, "module names")

    # Only names are held, so that each float weight is freed as soon as its layer is replaced.
    for names in _layers_to_swap(model, skipped):
        old = model.get_submodule(names[0])
        weight, bias = old.get_parameter("weight"), cast("torch.Tensor | None", old.bias)
        new = Linear._from_weight(weight.T if _is_conv1d(old) else weight, bias, scheme).train(old.training)
        for name in names:
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, new)
        if hasattr(model, "save_pretrained"):
            vars(model)["save_pretrained"] = _refuse_to_save
    return model


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    """transformers would write codes with no word of them in the config, and later load them as weights."""
    raise NotImplementedError("save_pretrained: octad cannot write a quantized checkpoint; save the state_dict()")


def _is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[K, N]`. Known by name, so that transformers need not be imported."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _is_linear(module: torch.nn.Module) -> bool:
    return type(module) is torch.nn.Linear or _is_conv1d(module)


def _layers_to_swap(model: torch.nn.Module, skip: list[str]) -> list[list[str]]:
    """All the names of each such layer. Checks them all, so that a refusal leaves the model whole."""
    names_of: dict[torch.nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names_of.setdefault(module, []).append(name)

    def stays(module: torch.nn.Module) -> bool:
        return not _is_linear(module) or any(f".{entry}." in f".{name}." for entry in skip for name in names_of[module])

    kept = {id(parameter) for module in names_of if stays(module) for parameter in module.parameters(recurse=False)}
    layers = [module for module in names_of if not stays(module) and id(module.weight) not in kept]
    for layer in layers:
        argument = f"{names_of[layer][0]}.weight"
        check_type("quantize_model", argument, layer.weight, torch.nn.Parameter, "a Parameter")
        check_tensor("quantize_model", argument, layer.weight)
        check_device_kind("quantize_model", argument, layer.get_parameter("weight").device)
    return [names_of[layer] for layer in layers]
