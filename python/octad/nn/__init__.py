"""Layers that keep their weights quantized."""

from octad.nn._experts import Experts
from octad.nn._linear import Linear

__all__ = ["Experts", "Linear"]
