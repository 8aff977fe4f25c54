"""The entry points that SGLang and vLLM call in each of their processes.

They lie outside the package `octad`, so that an engine whose switch is off imports none of it.
"""

import importlib
import os

_OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")
_ANY_VERSION = "any-version"


def sglang() -> None:
    _start("sglang", "OCTAD_SGLANG")


def vllm() -> None:
    _start("vllm", "OCTAD_VLLM")


def _start(engine: str, switch: str) -> None:
    value = os.environ.get(switch, "").strip().lower()
    if value in _OFF:
        return
    try:
        if value not in (*_ON, _ANY_VERSION):
            raise ValueError(f"expected 1, 0 or {_ANY_VERSION}")
        importlib.import_module(f"octad.integrations.{engine}").install(any_version=value == _ANY_VERSION)
    except Exception as error:
        # SGLang would log an Exception and go on to serve with whatever had been replaced by then.
        raise SystemExit(f"octad: {switch}={value!r}: {type(error).__name__}: {error}") from error
