"""The checks that the core cannot make, since it never sees Python's types or a dtype that it has no name for."""

from collections.abc import Sequence
from typing import NoReturn

import torch

from octad._native import FLOAT_DTYPES


def refuse(operation: str, argument: str, expected: str, got: object) -> NoReturn:
    """Raises in the words, and with the type, of the core's own refusals."""
    raise ValueError(f"{operation}: {argument}: expected {expected}, got {got}")


def check_type(operation: str, argument: str, value: object, kind: type, expected: str) -> None:
    if not isinstance(value, kind):
        refuse(operation, argument, expected, type(value).__name__)


def check_int(operation: str, argument: str, value: object, lowest: int, highest: int) -> None:
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool) or not lowest <= value <= highest:
        refuse(operation, argument, f"an integer from {lowest} to {highest}", repr(value))


def check_dtype(operation: str, argument: str, dtype: object, allowed: Sequence[torch.dtype] = FLOAT_DTYPES) -> None:
    if dtype not in allowed:
        *others, last = (_name(item) for item in allowed)
        refuse(operation, argument, f"dtype {', '.join(others)} or {last}" if others else f"dtype {last}", _name(dtype))


def check_tensor(operation: str, argument: str, value: object, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> None:
    if not isinstance(value, torch.Tensor):
        refuse(operation, argument, "a tensor", type(value).__name__)
    if value.layout is not torch.strided or value.is_nested:
        refuse(operation, argument, "a dense tensor", "a nested one" if value.is_nested else value.layout)
    check_dtype(operation, argument, value.dtype, dtypes)


def check_shape(operation: str, argument: str, shape: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(shape) != tuple(expected):
        refuse(operation, argument, f"shape {list(expected)}", list(shape))


def check_device(operation: str, argument: str, device: torch.device, expected: torch.device) -> None:
    if device != expected:
        refuse(operation, argument, f"device {expected}", device)


def check_device_kind(operation: str, argument: str, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        refuse(operation, argument, "device cpu or cuda", device)


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else repr(dtype)
