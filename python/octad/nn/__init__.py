"""Layers that keep their weights quantized."""

from octad.nn._linear import Linear

__all__ = ["Linear"]
