"""The layer of octad behind one of an engine's: it packs the engine's loaded tensors, and then frees them."""

import contextlib
import inspect
import threading
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from octad._format import Format, has_zeros
from octad._qtensor import QTensor
from octad.integrations._serving._matrix import Matrix, Slot
from octad.nn import Experts, Linear

Loader = Callable[..., Any]


class Served(ABC):
    """It is no submodule of the engine's layer, where loaders and reloaders would find tensors they do not know."""

    def __init__(self, name: str, matrices: dict[str, Matrix], *, keeps_tensors: bool = False) -> None:
        """`matrices` are under the prefixes of their parameters' names."""
        self._name, self._matrices, self._keeps_tensors = name, matrices, keeps_tensors
        self._is_built = False
        self._loaded: set[str] = set()
        self._large = [prefix + key for prefix, matrix in matrices.items() for key in matrix.large_keys]

    def register(self, layer: Any, load: Loader, wrap: Callable[[Slot, Tensor, Loader], torch.nn.Parameter]) -> None:
        """Gives `layer` its parameters, in the checkpoint's layout. `load` is the layer's own method for them."""
        layer._octad = self
        for prefix, matrix in self._matrices.items():
            stack = () if matrix.share.experts is None else (matrix.share.experts,)
            for key, slot in matrix.slots.items():
                parameter = wrap(slot, slot.blank(*stack), _loader(layer, load, prefix, key))
                if slot.role in ("index", "shared", "unused"):
                    # vLLM counts elements to see when a layer has been reloaded, and each part brings this tensor.
                    vars(parameter)["weight_loader_numel"] = parameter.numel() * len(matrix.share.parts)
                layer.register_parameter(prefix + key, parameter)
        layer.register_state_dict_pre_hook(_refuse_saving)

    def pack(self, layer: Any) -> None:
        """Later calls write into the same memory, so captured CUDA graphs see the new weights."""
        if self.is_freed(layer):
            return
        matrices = [(matrix, self._tensors(layer, prefix)) for prefix, matrix in self._matrices.items()]
        try:
            weights = [matrix.read(tensors) for matrix, tensors in matrices]
            input_scales = [matrix.input_scale(tensors) for matrix, tensors in matrices]
            if self._is_built:
                self._load(weights)
                for own, new in zip(self._input_scales(), input_scales, strict=True):
                    if own is not None and new is not None:
                        own.copy_(new)
            else:
                self._build(weights, input_scales)
        except ValueError as error:
            raise ValueError(f"octad: {self._name}: {error}") from error
        self._is_built = True
        for name in () if self._keeps_tensors else self._large:
            # Model code that would use these values fails on the shape. Code that looks at the dtype, in order to
            # take a short cut, sees the one that means packed weights to both engines.
            parameter = getattr(layer, name)
            parameter.data = torch.empty(len(parameter), 0, dtype=torch.int32, device=parameter.device)

    def is_freed(self, layer: Any) -> bool:
        return self._is_built and bool(getattr(layer, self._large[0]).numel() == 0)

    def describe(self) -> str:
        formats = " and ".join(dict.fromkeys(str(each.format) for each in self._matrices.values()))
        return f"weights {formats}, activations {self._activations or 'as they arrive'}"

    @property
    def _activations(self) -> Format | None:
        # Of experts, only the down projection's columns are cut between ranks, so its groups are the narrower.
        return [*self._matrices.values()][-1].activations

    def _tensors(self, layer: Any, prefix: str) -> dict[str, Tensor]:
        matrix = self._matrices[prefix]
        tensors = {key: getattr(layer, prefix + key).data for key in matrix.slots}
        if not self._loaded:
            # Dummy weights, which leave integer tensors as they began.
            for key, slot in matrix.slots.items():
                if slot.role == "index":
                    tensors[key].clamp_(min=0)
                elif slot.role == "zeros" and not has_zeros(matrix.format):
                    del tensors[key]
        elif not self._is_built:
            for key, slot in matrix.slots.items():
                is_float = slot.role != "codes" and slot.dtype.is_floating_point
                is_missing = tensors[key].isnan().any() if is_float else prefix + key not in self._loaded
                if slot.role != "unused" and is_missing:
                    raise ValueError(f"octad: {self._name}: {prefix}{key} is missing, at least in part, or holds NaN")
        return tensors

    def _receive(self, layer: Any, prefix: str, key: str, loaded: Tensor, write: Callable[[Tensor], Any]) -> Any:
        try:
            loaded = self._matrices[prefix].adapt(key, loaded)
        except ValueError as error:
            raise ValueError(f"octad: {self._name}: {prefix}{key}: {error}") from error
        self._loaded.add(prefix + key)
        if self._is_built and _Update.current is not None:
            with _Update.current.opening(layer):
                return write(loaded)
        if self.is_freed(layer):
            raise RuntimeError(f"octad: {self._name} is packed: give it new weights through the engine's update calls")
        return write(loaded)

    def _restore(self, layer: Any) -> None:
        """An update may bring only some parts of a layer, so the others must be there."""
        if self.is_freed(layer):
            for (prefix, matrix), weight in zip(self._matrices.items(), self._unpack(), strict=True):
                for key, tensor in matrix.write(weight).items():
                    getattr(layer, prefix + key).data = tensor

    @abstractmethod
    def _build(self, weights: Sequence[QTensor], input_scales: Sequence[Tensor | None]) -> None: ...

    @abstractmethod
    def _load(self, weights: Sequence[QTensor]) -> None: ...

    @abstractmethod
    def _unpack(self) -> Sequence[Any]: ...

    @abstractmethod
    def _input_scales(self) -> Sequence[Tensor | None]: ...


class ServedLinear(Served):
    module: Linear

    def _build(self, weights: Sequence[QTensor], input_scales: Sequence[Tensor | None]) -> None:
        self.module = Linear(weights[0], None, self._activations, input_scale=input_scales[0])

    def _load(self, weights: Sequence[QTensor]) -> None:
        self.module.load(*weights)

    def _unpack(self) -> Sequence[Any]:
        return [self.module._unpack()]

    def _input_scales(self) -> Sequence[Tensor | None]:
        return [self.module.input_scale]


class ServedExperts(Served):
    module: Experts

    def __init__(self, name: str, gate_up: Matrix, down: Matrix, **options: Any) -> None:
        super().__init__(name, {"w13_": gate_up, "w2_": down})
        self._options = options

    def _build(self, weights: Sequence[QTensor], input_scales: Sequence[Tensor | None]) -> None:
        scales = (input_scales[0], input_scales[1])
        self.module = Experts(weights[0], weights[1], self._activations, input_scales=scales, **self._options)

    def _load(self, weights: Sequence[QTensor]) -> None:
        self.module.load(*weights)

    def _unpack(self) -> Sequence[Any]:
        return self.module._unpack()

    def _input_scales(self) -> Sequence[Tensor | None]:
        return self.module.input_scales


def _loader(layer: Any, load: Any, prefix: str, key: str) -> Loader:
    """A method of `layer` that holds no other reference to it, which is how vLLM can let go of a model."""
    function = load.__func__

    def load_tensor(self: Any, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        def write(tensor: Tensor) -> Any:
            return function(self, param, tensor, *args, **kwargs)

        return self._octad._receive(self, prefix, key, loaded_weight, write)

    load_tensor.__dict__.update(function.__dict__, __signature__=inspect.signature(function))
    return types.MethodType(load_tensor, layer)


def _refuse_saving(layer: Any, prefix: str, keep_vars: bool) -> None:
    if layer._octad.is_freed(layer):
        raise RuntimeError(f"octad: {prefix.rstrip('.')} is packed, and the engine cannot save or send its weights")


class _Update:
    """The layers that a running update has unpacked. They are few, since a second copy of a model would not fit."""

    current: "_Update | None" = None
    _MAX_OPEN = 4

    def __init__(self) -> None:
        # Some models load from a pool of threads.
        self._lock = threading.RLock()
        self._open: list[Any] = []

    @contextlib.contextmanager
    def opening(self, layer: Any) -> Iterator[None]:
        with self._lock:
            self._open = [other for other in self._open if other is not layer]
            self.close(leaving=self._MAX_OPEN - 1)
            layer._octad._restore(layer)
            self._open.append(layer)
            yield

    def close(self, *, leaving: int = 0) -> None:
        while len(self._open) > leaving:
            layer = self._open.pop(0)
            layer._octad.pack(layer)


@contextlib.contextmanager
def updating_weights() -> Iterator[None]:
    """Within it, packed layers accept any of their tensors. By its end they have packed them."""
    if _Update.current is not None:
        yield
        return
    update = _Update.current = _Update()
    try:
        yield
    finally:
        _Update.current = None
        update.close()
