"""Gives one module other methods, and leaves all others of its class as they are.

A method that was stored in the module would hold the module in turn, and so `del model` would not free its memory.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# From a class to the methods that replace its own. It is pickled by name.
Methods = Callable[[Any], dict[str, Any]]


def override(module: torch.nn.Module, methods: Methods) -> None:
    kind: Any = type(module)
    if vars(kind).get("_octad_methods") is not methods:
        module.__class__ = _subclass(kind, methods)


@cache
def _subclass(base: Any, methods: Methods) -> Any:
    """Under the same name, by which transformers looks up and saves what it knows of a class."""

    def reduce(module: torch.nn.Module, _protocol: int) -> tuple[object, ...]:
        return _blank, (base, methods), module.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(
        base.__name__, (base,), {**names, "__reduce_ex__": reduce, "_octad_methods": methods, **methods(base)}
    )


def _blank(base: Any, methods: Methods) -> Any:
    return object.__new__(_subclass(base, methods))
