"""Importing this lets PEFT's own LoRA layers wrap octad's."""

import warnings
from typing import Any, NoReturn

import torch
from peft.tuners import lora

from octad._checks import refuse
from octad.integrations.transformers._cuts import cut_of
from octad.nn._linear import Linear

_create_for_torch: Any = lora.LoraModel._create_new_module


class OctadLora(lora.Linear):
    def __init__(self, layer: Linear, adapter_name: str, config: Any, **options: Any) -> None:
        if config.use_dora:
            refuse("LoraConfig", "use_dora", "False, since DoRA reads the float weights", True)
        with warnings.catch_warnings():
            # It then takes `in_features` and `out_features`, which is right.
            warnings.filterwarnings("ignore", "Unsupported layer type")
            super().__init__(layer, adapter_name, config=config, **options)

    def merge(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("merge: quantized weights cannot take in an adapter; merge first, then quantize")


def _create(config: Any, adapter_name: str, target: torch.nn.Module, **options: Any) -> Any:
    if isinstance(target, Linear):
        if cut_of(target).is_share:
            refuse("PEFT", "model", "a whole one", "one rank's share: use octad's load_adapter")
        return OctadLora(target, adapter_name, config, **options)
    return _create_for_torch(config, adapter_name, target, **options)


# PEFT registers layer types only in a single config, and makes those of saved adapters itself.
lora.LoraModel._create_new_module = staticmethod(_create)  # type: ignore[method-assign,assignment]
