"""Upstream's exception types: `AssertionError` from its Python wrappers, and `RuntimeError` from its C++ operators."""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

from octad._checks import one_of

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

Kind = type[Exception]
HALF_DTYPES = (torch.float16, torch.bfloat16)


def refuses_with(kind: Kind) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Turns the `ValueError` with which octad refuses an argument into `kind`."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        name = function.__name__

        def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            try:
                return function(*arguments, **keywords)
            except ValueError as error:
                raise kind(f"{name}: {error}") from None

        # torch.compile keeps a limited number of graphs for a code object, so each function needs its own.
        call.__code__ = call.__code__.replace(co_name=name)
        return functools.wraps(function)(call)

    return decorate


def fail(argument: str, expected: str, got: object, kind: Kind = AssertionError) -> NoReturn:
    """Unlike an `assert`, it also raises under `python -O`."""
    raise kind(f"{argument}: expected {expected}, got {got}")


def require_contiguous(argument: str, x: Tensor, kind: Kind = AssertionError) -> None:
    if not x.is_contiguous():
        fail(argument, "a contiguous tensor", f"shape {list(x.shape)} with strides {list(x.stride())}", kind)


def require_rank(argument: str, x: Tensor, rank: int, kind: Kind = AssertionError) -> None:
    if x.dim() != rank:
        fail(argument, f"{rank} dimensions", f"shape {list(x.shape)}", kind)


def require_shape(argument: str, x: Tensor, shape: Sequence[int], kind: Kind = AssertionError) -> None:
    if x.shape != tuple(shape):
        fail(argument, f"shape {list(shape)}", list(x.shape), kind)


def require_dtype(
    argument: str, dtype: torch.dtype, allowed: Sequence[torch.dtype], kind: Kind = AssertionError
) -> None:
    if dtype not in allowed:
        fail(argument, one_of([str(each) for each in allowed]), dtype, kind)


def require_multiple(argument: str, size: int, unit: int, kind: Kind = AssertionError) -> None:
    if unit <= 0 or size % unit != 0:
        fail(argument, f"a size divisible by {unit}", size, kind)


def require_one_element(argument: str, x: Tensor, kind: Kind = AssertionError) -> None:
    if x.numel() != 1:
        fail(argument, "one element", f"shape {list(x.shape)}", kind)


def can_read(x: Tensor) -> bool:
    """Whether a check may look at values, which a graph that is being traced or captured does not have."""
    return not torch.compiler.is_compiling() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
