"""The quantizer by which `from_pretrained` lets octad into a model, before and after it reads the float weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

_METHOD = "octad"


class Steps(QuantizationConfigMixin):
    """Passed as the `quantization_config`. `before` gets the model on the meta device, and then `files` are read."""

    def __init__(self, files: list[Path], before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
        self.quant_method: Any = _METHOD
        self.files, self.before, self.after = files, before, after

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def __deepcopy__(self, _: object) -> "Steps":
        return self


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: Steps

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:  # type: ignore[override]
        checkpoint_files[:] = map(str, self.quantization_config.files)
        self.quantization_config.before(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        # octad's layers move, cast and compile as torch's do, and transformers forbids that to a quantized model.
        for attribute in ("hf_quantizer", "quantization_method", "is_quantized"):
            delattr(model, attribute)
        self.quantization_config.after(model)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False
