"""Quantized checkpoints as Hugging Face folders hold them."""

from octad.checkpoint._config import QuantizationConfig, read_config
from octad.checkpoint._error import CheckpointError

__all__ = ["CheckpointError", "QuantizationConfig", "read_config"]
