"""How a layer is quantized."""

from types import EllipsisType
from typing import overload

from octad import _native
from octad._checks import one_of
from octad._format import Format, as_format, handle_of

PRESETS: dict[str, tuple[str, str | None]] = {
    "fp8-block": ("e4m3:128x128", "e4m3:1x128"),
    "fp8": ("e4m3:row", "e4m3:row"),
    "fp8-tensor": ("e4m3:tensor", "e4m3:tensor"),
    "int8": ("int8:row", "int8:row"),
    "int8-block": ("int8:128x128", "int8:1x128"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "fp8-weights": ("e4m3:row", None),
    "int8-weights": ("int8:row", None),
    "int4": ("uint4:1x128", None),
    "mxfp4": ("mxfp4", None),
    "nvfp4": ("nvfp4", None),
}


class Scheme:
    """A format for weights and one for activations: `Scheme("fp8-block")` or `Scheme("e4m3:128x128", None)`."""

    @overload
    def __init__(self, name: "Scheme | str", /) -> None: ...

    @overload
    def __init__(self, weights: Format | str, activations: Format | str | None) -> None: ...

    def __init__(self, weights: "Scheme | Format | str", activations: Format | str | EllipsisType | None = ...) -> None:
        if isinstance(activations, EllipsisType):
            weights, activations = _formats_of(weights)
        self._weights = as_format("Scheme", "weights", weights)
        self._activations = None if activations is None else as_format("Scheme", "activations", activations)

    @property
    def weights(self) -> Format:
        return self._weights

    @property
    def activations(self) -> Format | None:
        """None leaves activations as they arrive."""
        return self._activations

    def __repr__(self) -> str:
        activations = None if self.activations is None else str(self.activations)
        return f"Scheme({str(self.weights)!r}, {activations!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scheme) and _formats_of(self) == _formats_of(other)

    def __hash__(self) -> int:
        return hash(_formats_of(self))


def runnable_scheme(
    operation: str, value: Scheme | str, *, has_input_scale: bool = False, amax_cap: float | None = None
) -> Scheme:
    """Refuses a scheme for which layers have no kernels, and options that its activations cannot have."""
    scheme = Scheme(value)
    _native.check_scheme(operation, handle_of(scheme.weights), handle_of(scheme.activations), has_input_scale, amax_cap)
    return scheme


def _formats_of(scheme: object) -> tuple[Format | str, Format | str | None]:
    if isinstance(scheme, Scheme):
        return scheme.weights, scheme.activations
    if not isinstance(scheme, str) or scheme not in PRESETS:
        raise ValueError(f"scheme: expected {one_of(list(PRESETS))}, got {scheme!r}")
    return PRESETS[scheme]
