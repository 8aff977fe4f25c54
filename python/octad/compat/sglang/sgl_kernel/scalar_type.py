"""`sgl_kernel.scalar_type`: descriptions of the types that weights are stored in."""

import enum
from dataclasses import dataclass

__all__ = ["NanRepr", "ScalarType", "scalar_types"]

# The bits that each field of a type takes in its id, from the lowest on.
_ID_WIDTHS = (8, 8, 1, 32, 1, 8)


class NanRepr(enum.Enum):
    """Which codes of a float type are NaNs: none, those of the top exponent, or only the one of all ones."""

    NONE = 0
    IEEE_754 = 1
    EXTD_RANGE_MAX_MIN = 2


@dataclass(frozen=True, repr=False)
class ScalarType:
    """A float type, or with no exponent bits an integer type. A stored code is its value plus `bias`."""

    exponent: int
    mantissa: int
    signed: bool
    bias: int
    _finite_values_only: bool = False
    nan_repr: NanRepr = NanRepr.IEEE_754

    @classmethod
    def int_(cls, size_bits: int, bias: int | None) -> "ScalarType":
        return cls(exponent=0, mantissa=size_bits - 1, signed=True, bias=bias or 0)

    @classmethod
    def uint(cls, size_bits: int, bias: int | None) -> "ScalarType":
        return cls(exponent=0, mantissa=size_bits, signed=False, bias=bias or 0)

    @classmethod
    def float_IEEE754(cls, exponent: int, mantissa: int) -> "ScalarType":
        return cls.float_(exponent, mantissa, False, NanRepr.IEEE_754)

    @classmethod
    def float_(cls, exponent: int, mantissa: int, finite_values_only: bool, nan_repr: NanRepr) -> "ScalarType":
        if exponent <= 0 or mantissa <= 0:
            raise AssertionError(f"exponent and mantissa: expected at least one bit each, got {exponent}, {mantissa}")
        return cls(exponent, mantissa, True, 0, finite_values_only, nan_repr)

    @classmethod
    def from_id(cls, scalar_type_id: int) -> "ScalarType":
        fields, rest = [], scalar_type_id
        for width in _ID_WIDTHS:
            rest, field = divmod(rest, 1 << width)
            fields.append(field)
        exponent, mantissa, signed, bias, is_finite, nans = fields
        if rest != 0 or mantissa == 0 or nans >= len(NanRepr) or (exponent == 0 and nans != NanRepr.IEEE_754.value):
            raise ValueError(f"scalar_type_id: expected the id of a ScalarType, got {scalar_type_id}")
        return cls(exponent, mantissa, bool(signed), bias - (bias >> 31 << 32), bool(is_finite), NanRepr(nans))

    @property
    def id(self) -> int:
        """The integer by which upstream's operators know the type."""
        fields = (self.exponent, self.mantissa, self.signed, self.bias, self._finite_values_only, self.nan_repr.value)
        packed = 0
        for field, width in zip(reversed(fields), reversed(_ID_WIDTHS), strict=True):
            packed = packed << width | field % (1 << width)
        return packed

    @property
    def size_bits(self) -> int:
        return self.exponent + self.mantissa + (1 if self.signed else 0)

    def max(self) -> int | float:
        """The largest finite value."""
        if self.is_integer():
            return (1 << self.mantissa) - 1 - self.bias
        top_binade = (1 << (self.exponent - 1)) - (self.nan_repr is NanRepr.IEEE_754)
        steps_below_two = 2 if self.nan_repr is NanRepr.EXTD_RANGE_MAX_MIN else 1
        return (2 - steps_below_two * 2.0**-self.mantissa) * 2.0**top_binade - self.bias

    def min(self) -> int | float:
        """The lowest finite value."""
        if self.is_floating_point():
            return -self.max() - 2 * self.bias
        return (-(1 << self.mantissa) if self.signed else 0) - self.bias

    def is_signed(self) -> bool:
        return self.signed

    def is_integer(self) -> bool:
        return not self.is_floating_point()

    def is_floating_point(self) -> bool:
        return self.exponent > 0

    def is_ieee_754(self) -> bool:
        return self.has_infs() and self.nan_repr is NanRepr.IEEE_754

    def has_bias(self) -> bool:
        return bool(self.bias)

    def has_infs(self) -> bool:
        return not self._finite_values_only

    def has_nans(self) -> bool:
        return self.nan_repr is not NanRepr.NONE

    def __str__(self) -> str:
        if self.is_integer():
            return f"{'' if self.signed else 'u'}int{self.size_bits}{f'b{self.bias}' if self.bias else ''}"
        suffix = "" if self.is_ieee_754() else "f" * self._finite_values_only + "n" * self.has_nans()
        return f"float{self.size_bits}_e{self.exponent}m{self.mantissa}{suffix}"

    def __repr__(self) -> str:
        return f"ScalarType.{self}"


class scalar_types:
    """The types by name. `uint4b8` stores -8 to 7 as 0 to 15."""

    int4, int8 = (ScalarType.int_(bits, None) for bits in (4, 8))
    uint4, uint8 = (ScalarType.uint(bits, None) for bits in (4, 8))
    uint2b2, uint3b4, uint4b8, uint8b128 = (ScalarType.uint(bits, 1 << (bits - 1)) for bits in (2, 3, 4, 8))
    float4_e2m1f, float6_e3m2f = (ScalarType.float_(bits, bits - 1, True, NanRepr.NONE) for bits in (2, 3))
    float8_e4m3fn = ScalarType.float_(4, 3, True, NanRepr.EXTD_RANGE_MAX_MIN)
    float8_e5m2 = ScalarType.float_IEEE754(5, 2)
    float16 = float16_e5m10 = ScalarType.float_IEEE754(5, 10)
    bfloat16 = float16_e8m7 = ScalarType.float_IEEE754(8, 7)
