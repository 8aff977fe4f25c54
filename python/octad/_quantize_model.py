"""Swaps the linear layers and the experts of a model for quantized ones."""

import warnings
from collections.abc import Iterable
from typing import NoReturn, TypeVar, cast

import torch

from octad import _model_experts
from octad._checks import check_device_kind, check_tensor, check_type, refuse
from octad._scheme import Scheme, runnable_scheme
from octad.nn._linear import Linear

_Model = TypeVar("_Model", bound=torch.nn.Module)

DEFAULT_SKIP = ("lm_head",)


def quantize_model(model: _Model, scheme: Scheme | str, skip: Iterable[str] | str = DEFAULT_SKIP) -> _Model:
    """Replaces each `torch.nn.Linear` and transformers `Conv1D` in `model` by an `octad.nn.Linear`, and the experts of
    transformers' models by `octad.nn.Experts`. Returns `model`.

    A layer stays as it is if an entry of `skip` is a run of whole components of its name, or if its weight is tied to
    a module that stays, such as an embedding. Subclasses stay too, since they may compute something else. So do
    routers, and with a warning experts whose computation differs.
    """
    check_type("quantize_model", "model", model, torch.nn.Module, "a torch.nn.Module")
    if _is_linear(model) or _model_experts.is_experts(model):
        refuse(
            "quantize_model",
            "model",
            "a module that holds layers",
            "a lone layer: use Linear.from_float or Experts.from_float",
        )
    scheme = runnable_scheme("quantize_model", scheme)
    check_type("quantize_model", "skip", skip, Iterable, "module names")
    skipped = [skip] if isinstance(skip, str) else list(skip)
    for entry in skipped:
        check_type("quantize_model", "skip", entry, str, "module names")

    # Only names are held, so that each float weight is freed as soon as its layer is replaced.
    for names in _layers_to_swap(model, skipped):
        new = _quantized(model.get_submodule(names[0]), scheme)
        for name in names:
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, new)
        _guard_saving(model)
    return model


def _guard_saving(model: torch.nn.Module) -> None:
    """`save_pretrained` would write codes with no word of them in the config, and later load them as weights."""
    if any(kind.__module__ == "transformers.modeling_utils" for kind in type(model).__mro__):
        from octad.integrations.transformers._saving import make_savable

        make_savable(model)
    elif hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_to_save


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError("save_pretrained: octad writes only transformers models; save the state_dict()")


def _quantized(old: torch.nn.Module, scheme: Scheme) -> torch.nn.Module:
    if not _is_linear(old):
        return _model_experts.quantized(old, scheme)
    weight, bias = old.get_parameter("weight"), cast("torch.Tensor | None", old.bias)
    return Linear._from_weight(weight.T if _is_conv1d(old) else weight, bias, scheme).train(old.training)


def _is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[K, N]`. Known by name, so that transformers need not be imported."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _is_linear(module: torch.nn.Module) -> bool:
    """Falcon's subclass differs only in how it rounds."""
    kind = type(module)
    is_falcons = (kind.__module__, kind.__name__) == ("transformers.models.falcon.modeling_falcon", "FalconLinear")
    return kind is torch.nn.Linear or is_falcons or _is_conv1d(module)


def choose_layers(
    model: torch.nn.Module, skip: Iterable[str] = DEFAULT_SKIP
) -> tuple[dict[torch.nn.Module, list[str]], list[tuple[str, str]]]:
    """The layers to swap, with all their names, and the experts that have to stay, with the reason."""
    names_of: dict[torch.nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names_of.setdefault(module, []).append(name)

    routers = tuple(f"{name}." for name in _model_experts.router_names(model))

    def is_wanted(module: torch.nn.Module) -> bool:
        if _is_linear(module):
            paths = [f"{name}." for name in names_of[module]]
        elif _model_experts.is_experts(module):
            paths = [f"{name}.{weight}." for name in names_of[module] for weight in _weight_names(module)]
        else:
            return False
        return not any(path.startswith(routers) or any(f".{entry}." in f".{path}" for entry in skip) for path in paths)

    wanted = dict.fromkeys(filter(is_wanted, names_of))
    obstacles = {module: _model_experts.obstacle(module) for module in wanted if not _is_linear(module)}
    left = {module: reason for module, reason in obstacles.items() if reason is not None}
    for module in left:
        del wanted[module]
    kept = {id(each) for module in names_of if module not in wanted for each in module.parameters(recurse=False)}
    layers = [each for each in wanted if all(id(getattr(each, name)) not in kept for name in _weight_names(each))]
    return {each: names_of[each] for each in layers}, [(names_of[each][0], reason) for each, reason in left.items()]


def _layers_to_swap(model: torch.nn.Module, skip: list[str]) -> list[list[str]]:
    """All the names of each such layer. Checks them all, so that a refusal leaves the model whole."""
    layers, left = choose_layers(model, skip)
    for layer, names in layers.items():
        for name in _weight_names(layer):
            argument, weight = f"{names[0]}.{name}", getattr(layer, name)
            check_type("quantize_model", argument, weight, torch.nn.Parameter, "a Parameter")
            check_tensor("quantize_model", argument, weight)
            check_device_kind("quantize_model", argument, weight.device)
    if left:
        others = f" and {len(left) - 1} more" if len(left) > 1 else ""
        warnings.warn(f"quantize_model: the experts {left[0][0]}{others} stay unquantized: {left[0][1]}", stacklevel=3)
    return list(layers.values())


def _weight_names(layer: torch.nn.Module) -> tuple[str, ...]:
    return ("weight",) if _is_linear(layer) else _model_experts.WEIGHT_NAMES
