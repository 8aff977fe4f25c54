"""`sgl_kernel.scalar_type` under its last name."""

from octad.compat.sglang.sgl_kernel.scalar_type import NanRepr, ScalarType, scalar_types

__all__ = ["NanRepr", "ScalarType", "scalar_types"]
