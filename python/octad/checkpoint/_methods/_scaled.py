"""The methods that store every layer alike, as codes and a scale that multiplies them."""

import torch

from octad._scheme import Scheme
from octad.checkpoint._patterns import Targets
from octad.checkpoint._settings import Settings
from octad.checkpoint._storage import MXFP4, SCALED, Method, Storage, block_extents

_E4M3_NAMES = ("e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn")


class Uniform(Method):
    def __init__(self, settings: Settings, storage: Storage, routed_experts: Storage | None = None) -> None:
        super().__init__(settings)
        self._storage = storage
        self._routed_experts = routed_experts or storage
        self._ignored = Targets(settings.names("ignore"), settings, "ignore")

    def storage(self, path: str) -> Storage:
        return self._routed_experts if "experts" in path.split(".") else self._storage

    def skips(self, path: str) -> bool:
        return super().skips(path) or self._ignored.by_name(path) is not None


class Mxfp4(Uniform):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, Storage(Scheme("mxfp4"), MXFP4))

    def covers(self, path: str) -> bool:
        return "experts" in path.split(".")


def block_storage(element: str, block: tuple[int, int], scale: str = "") -> Storage:
    """Activations share a scale along as many columns as the weights do."""
    return Storage(Scheme(f"{element}:{block[0]}x{block[1]}{scale}", f"{element}:1x{block[1]}{scale}"), SCALED)


def _is_static(settings: Settings, *, may_be: bool) -> bool:
    choices = ("dynamic", "static") if may_be else ("dynamic",)
    return settings.word("activation_scheme", default="dynamic", choices=choices) == "static"


def fp8(settings: Settings) -> Method:
    settings.word("fmt", choices=_E4M3_NAMES)
    scale = ":e8m0" if settings.word("scale_fmt", choices=("float", "ue8m0", "e8m0")).endswith("e8m0") else ""
    has_blocks = settings.get("weight_block_size") is not None
    is_static = _is_static(settings, may_be=not has_blocks)
    if has_blocks:
        storage = block_storage("e4m3", block_extents(settings, "weight_block_size"), scale)
    else:
        scheme = Scheme(f"e4m3:tensor{scale}", f"e4m3:tensor{'' if is_static else scale}")
        storage = Storage(scheme, SCALED, is_static, has_open_block=True)
    has_fp4_experts = settings.word("expert_dtype") == "fp4"
    return Uniform(settings, storage, Storage(Scheme("mxfp4"), MXFP4) if has_fp4_experts else None)


def mxfp8(settings: Settings) -> Method:
    _is_static(settings, may_be=False)
    return Uniform(settings, Storage(Scheme("mxfp8"), SCALED))


def fbgemm_fp8(settings: Settings) -> Method:
    cap, limits = settings.get("activation_scale_ub"), torch.finfo(torch.float32)
    if cap is not None and (type(cap) not in (int, float) or not limits.smallest_normal <= cap <= limits.max):
        settings.refuse("activation_scale_ub", "a positive number in the range of float32", cap)
    return Uniform(settings, Storage(Scheme("fp8"), SCALED, amax_cap=None if cap is None else float(cap)))


def w8a8_int8(settings: Settings) -> Method:
    _is_static(settings, may_be=False)
    return Uniform(settings, Storage(Scheme("int8"), SCALED))


def blockwise_int8(settings: Settings) -> Method:
    _is_static(settings, may_be=False)
    return Uniform(settings, block_storage("int8", block_extents(settings, "weight_block_size")))
