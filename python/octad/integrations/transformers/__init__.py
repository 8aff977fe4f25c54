"""octad's layers in the models of transformers."""

from octad.integrations.transformers._fusing import fuse
from octad.integrations.transformers._lora import load_adapter
from octad.integrations.transformers._pretrained import enable

__all__ = ["enable", "fuse", "load_adapter"]
