"""Loads the compiled module, and asks it the questions of bindings/torch/c_api.cpp."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

# Checked first, since loading beside an older torch would only name a missing symbol.
if torch.__version__ < "2.9.0.dev0":
    raise ImportError(f"octad needs torch 2.9 or newer, found {torch.__version__}")

_library = ctypes.CDLL(str(Path(__file__).with_name("liboctad_torch.so")))

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # In the order of the core's DType.
NO_FORMAT = 0

_Function = TypeVar("_Function", bound=Callable[..., object])


class FormatFields(NamedTuple):
    handle: int
    spelling: str
    element: str
    bits: int
    block: tuple[int, int]


class _Reply(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int32), ("text", ctypes.c_char_p))


def _ask(question: str, *arguments: int | bytes) -> str:
    function = getattr(_library, f"octad_{question}")
    function.restype = _Reply
    reply = function(*(item if isinstance(item, bytes) else ctypes.c_int64(item) for item in arguments))
    text: str = reply.text.decode(errors="replace")
    if reply.status != 0:
        raise (ValueError if reply.status == 1 else RuntimeError)(text)
    return text


def _constant_when_compiled(function: _Function) -> _Function:
    """Has torch.compile run `function` while tracing, since it cannot trace ctypes.

    This is all that `torch.compiler.assume_constant_result` does, but calling that would import the compiler, which
    takes seconds and creates its cache folder.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _gpu_index(device: torch.device) -> int:
    return device.index if device.type == "cuda" else -1


def _read_fields(text: str) -> FormatFields:
    handle, spelling, element, bits, rows, cols = text.split()
    return FormatFields(int(handle), spelling, element, int(bits), (int(rows), int(cols)))


@functools.lru_cache(maxsize=256)
def _parse_format(spelling: str) -> FormatFields:
    encoded = spelling.encode(errors="replace").replace(b"\0", b"\\0")
    return _read_fields(_ask("parse_format", encoded, len(encoded)))


@_constant_when_compiled
def format_spelling(spelling: str) -> str:
    return _parse_format(spelling).spelling


@_constant_when_compiled
def format_handle(spelling: str) -> int:
    return _parse_format(spelling).handle


@_constant_when_compiled
def format_traits(spelling: str) -> tuple[str, int, tuple[int, int]]:
    """The element, its bits and the block."""
    return _parse_format(spelling)[2:]


@_constant_when_compiled
def check_format_has_kernels(operation: str, spelling: str) -> None:
    _ask("check_format", operation.encode(), format_handle(spelling))


def block_of(handle: int) -> tuple[int, int]:
    return _read_fields(_ask("describe_format", handle)).block


def packed_bytes(device: torch.device, rows: int, cols: int, handle: int) -> int:
    return int(_ask("packed_bytes", _gpu_index(device), rows, cols, handle))


def explain_linear(
    device: torch.device,
    tokens: int,
    layout: tuple[int, int, int, int],
    dtype: torch.dtype,
    *,
    has_bias: bool,
    batch_invariant: bool,
) -> str:
    """`layout` is the weights' rows and columns, and the handles of their format and the activations'."""
    dtype_index = FLOAT_DTYPES.index(dtype)
    return _ask("explain_linear", _gpu_index(device), tokens, *layout, dtype_index, has_bias, batch_invariant)


def kernel_family(device: torch.device) -> str:
    return _ask("kernel_family", _gpu_index(device))


def version() -> str:
    return _ask("version")


def cuda_build() -> str:
    return _ask("cuda_build")
