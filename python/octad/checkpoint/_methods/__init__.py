"""A reader of settings for each `quant_method`."""

from collections.abc import Callable

from octad.checkpoint._methods import _scaled
from octad.checkpoint._methods._auto_round import AutoRound
from octad.checkpoint._methods._compressed_tensors import CompressedTensors
from octad.checkpoint._methods._gptq import Awq, Gptq
from octad.checkpoint._methods._modelopt import ModelOpt
from octad.checkpoint._settings import Settings
from octad.checkpoint._storage import Method

METHODS: dict[str, Callable[[Settings], Method]] = {
    "fp8": _scaled.fp8,
    "mxfp8": _scaled.mxfp8,
    "mxfp4": _scaled.Mxfp4,
    "fbgemm_fp8": _scaled.fbgemm_fp8,
    "w8a8_int8": _scaled.w8a8_int8,
    "blockwise_int8": _scaled.blockwise_int8,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "modelopt": ModelOpt,
}

_SPELLINGS = {name.replace("-", "_"): name for name in METHODS} | {
    "autoround": "auto-round",
    "intel/auto_round": "auto-round",
    "modelopt_fp8": "modelopt",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "modelopt_mxfp8": "modelopt",
}


def method_named(spelling: str) -> str | None:
    return _SPELLINGS.get(spelling.lower().replace("-", "_"))
