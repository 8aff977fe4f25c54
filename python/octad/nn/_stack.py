"""The weights of one of the two products of a layer of experts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from octad import _native
from octad._checks import check_shape, check_tensor, check_type
from octad._experts import WEIGHT_DTYPES
from octad._format import Format
from octad._qtensor import QTensor
from octad._quantize import quantize
from octad._ranges import check_ranges
from octad._scheme import Scheme
from octad.nn import _state
from octad.nn._packing import Packing


class Stack(ABC):
    """A matrix for each expert, in one buffer. The keys of its tensors are those of a `Linear`."""

    buffer: Tensor
    shape: tuple[int, ...]
    format: Format | None = None
    # As the operators take it, after the buffer.
    handles: tuple[int, int, int]

    @staticmethod
    def of(argument: str, weight: "QTensor | Tensor | Stack", activations: Format | None) -> "Stack":
        if isinstance(weight, Stack):
            return weight
        if isinstance(weight, QTensor):
            check_ranges("Experts", argument, weight)
            return PackedStack.holding(weight, activations)
        return FloatStack(weight.detach().clone(memory_format=torch.contiguous_format))

    @abstractmethod
    def check_fits(self, argument: str, weight: Any) -> None:
        """Refuses weights that cannot take the place of these."""

    @abstractmethod
    def overwrite(self, weight: Any) -> None: ...

    @abstractmethod
    def unpack(self) -> QTensor | Tensor: ...

    @abstractmethod
    def to(self, device: torch.device, dtype: torch.dtype) -> "Stack":
        """For inputs of that type. It may be this very stack."""

    @abstractmethod
    def keys(self) -> list[str]: ...

    @abstractmethod
    def stored(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def restored(self, tensors: Mapping[str, Any]) -> QTensor | Tensor: ...


class FloatStack(Stack):
    """16-bit weights, which kernels read as they lie."""

    def __init__(self, buffer: Tensor) -> None:
        self.buffer, self.shape = buffer, tuple(buffer.shape)
        dtype = _native.FLOAT_DTYPES.index(buffer.dtype)
        self.handles = _native.pair_handle(*self.shape[1:]), _native.NO_FORMAT, dtype

    def check_fits(self, argument: str, weight: Tensor) -> None:
        check_tensor("load", argument, weight, (self.buffer.dtype,))
        check_shape("load", argument, weight.shape, self.shape)

    def overwrite(self, weight: Tensor) -> None:
        self.buffer.copy_(weight.detach())

    def unpack(self) -> Tensor:
        return self.buffer

    def to(self, device: torch.device, dtype: torch.dtype) -> "FloatStack":
        dtype = dtype if dtype in WEIGHT_DTYPES else self.buffer.dtype
        if self.buffer.is_meta:
            return FloatStack(torch.zeros_like(self.buffer, device=device, dtype=dtype))
        return FloatStack(self.buffer.to(device, dtype))

    def keys(self) -> list[str]:
        return ["weight"]

    def stored(self) -> dict[str, Tensor]:
        return {"weight": self.buffer.detach()}

    def restored(self, tensors: Mapping[str, Any]) -> Tensor:
        weight: Tensor = tensors["weight"]
        return weight


class PackedStack(Stack):
    """Quantized weights. They come and go one expert at a time, so that no step needs room for a second stack."""

    def __init__(self, packing: Packing, experts: int, device: torch.device, activations: Format | None) -> None:
        self.packing, self.format, self.handles = packing, packing.format, packing.arguments()
        self.shape = (experts, *packing.shape)
        self._activations = activations
        self._has_one_global_scale = True
        # Zeros, since a stack that leaves the meta device has nothing to pack, and kernels trust a group table.
        self.buffer = torch.zeros(experts, packing.stride_bytes(device), dtype=torch.uint8, device=device)

    @staticmethod
    def holding(weight: QTensor, activations: Format | None) -> "PackedStack":
        packing = Packing.of(weight, activations, "Experts")
        stack = PackedStack(packing, weight.shape[0], weight.codes.device, activations)
        stack.overwrite(weight)
        return stack

    @staticmethod
    def quantizing(floats: Tensor, scheme: Scheme) -> "PackedStack":
        """`floats` is `[E, ..., K]`: the dimensions between those make a matrix's rows."""
        floats = floats.detach()
        model = quantize(floats[:0].flatten(1, -2), scheme.weights)
        stack = PackedStack(Packing.of(model, scheme.activations), len(floats), floats.device, scheme.activations)
        stack._fill(quantize(matrix.flatten(0, -2).contiguous(), scheme.weights) for matrix in floats)
        return stack

    def check_fits(self, argument: str, weight: QTensor) -> None:
        self.packing.check_fits(weight, argument, self.shape[:1])

    def overwrite(self, weight: QTensor) -> None:
        self._fill(weight._matrix(expert) for expert in range(self.shape[0]))
        self._has_one_global_scale = weight.global_scale is None or weight.global_scale.shape[-2:].numel() == 1

    def overwrite_from(self, first: int, weight: QTensor) -> None:
        """Checks and writes only some experts, so that a reader need not hold them all."""
        self.packing.check_fits(weight, "experts", weight.shape[:1])
        for expert, buffer in enumerate(self.packing.buffers_in(self.buffer[first : first + weight.shape[0]])):
            self.packing.pack(weight._matrix(expert), buffer)
        self._has_one_global_scale &= weight.global_scale is None or weight.global_scale.shape[-2:].numel() == 1

    def unpack(self) -> QTensor:
        return self.packing.unpack(self.buffer, has_one_global_scale=self._has_one_global_scale)

    def to(self, device: torch.device, dtype: torch.dtype) -> "PackedStack":
        return self if device == self.buffer.device else self._copy(device)

    def keys(self) -> list[str]:
        return _state.keys_of(self.packing) if self.shape[0] != 0 else []

    def stored(self) -> dict[str, Tensor]:
        return _gathered((_state.stored(matrix, self.packing) for matrix in self._matrices()), self.shape[0])

    def restored(self, tensors: Mapping[str, Any]) -> QTensor:
        experts = self.shape[0]
        for key, tensor in tensors.items():
            check_type("load", key, tensor, Tensor, "a tensor")
            check_shape("load", key, tensor.shape, (experts, *tensor.shape[1:]))
        matrices = (
            _state.restored({key: tensor[expert] for key, tensor in tensors.items()}, self.packing)
            for expert in range(experts)
        )
        parts: dict[str, Any] = _gathered(map(_tensors_of, matrices), experts)
        return QTensor.from_codes(format=self.packing.format, origin=self.packing.origin, **parts)

    def __deepcopy__(self, memo: dict[int, object]) -> "PackedStack":
        return self._copy(self.buffer.device)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self.packing.format, self._activations, _state.pickled(self.unpack()))

    def _copy(self, device: torch.device) -> "PackedStack":
        copy = PackedStack(self.packing, self.shape[0], device, self._activations)
        if not self.buffer.is_meta:
            copy._fill(self._matrices())
        copy._has_one_global_scale = self._has_one_global_scale
        return copy

    def _matrices(self) -> Iterable[QTensor]:
        for buffer in self.packing.buffers_in(self.buffer):
            yield self.packing.unpack(buffer, has_one_global_scale=self._has_one_global_scale)

    def _fill(self, matrices: Iterable[QTensor]) -> None:
        if not self.buffer.is_meta:
            for matrix, buffer in zip(matrices, self.packing.buffers_in(self.buffer), strict=True):
                self.packing.pack(matrix.to(buffer.device), buffer)


def _unpickled(format: Format, activations: Format | None, parts: tuple[Any, ...]) -> PackedStack:
    return PackedStack.holding(_state.unpickled(format, *parts), activations)


def _tensors_of(q: QTensor) -> dict[str, Tensor]:
    """As `from_codes` takes them."""
    parts = {name: getattr(q, name) for name in ("codes", "scales", "zeros", "group_index", "global_scale")}
    return {name: tensor for name, tensor in parts.items() if tensor is not None}


def _gathered(each: Iterable[dict[str, Tensor]], experts: int) -> dict[str, Tensor]:
    """Stacks the experts' tensors as they arrive."""
    stacks: dict[str, Tensor] = {}
    for expert, tensors in enumerate(each):
        for key, tensor in tensors.items():
            if key not in stacks:
                stacks[key] = tensor.new_empty(experts, *tensor.shape)
            stacks[key][expert] = tensor
    return stacks
