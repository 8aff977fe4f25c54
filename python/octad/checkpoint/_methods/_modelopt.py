"""NVIDIA's ModelOpt: one algorithm for all layers, or one for each."""

from octad._scheme import Scheme
from octad.checkpoint._patterns import Patterns, bare, glob_pattern, spellings
from octad.checkpoint._settings import Settings
from octad.checkpoint._storage import MODELOPT, Method, Storage

_MIXED = "mixed_precision"

# Weights, activations, and whether those are static.
_ALGORITHMS = {
    "fp8": ("e4m3:tensor", "e4m3:tensor", True),
    "fp8_per_channel_per_token": ("e4m3:row", "e4m3:row", False),
    "fp8_pb_wo": ("e4m3:128x128", "e4m3:1x128", False),
    "mxfp8": ("mxfp8", "mxfp8", False),
    "nvfp4": ("nvfp4", "nvfp4", True),
    "w4a16_nvfp4": ("nvfp4", None, False),
}


def _storage(settings: Settings) -> Storage:
    weights, activations, is_static = _ALGORITHMS[settings.word("quant_algo", default=None, choices=_ALGORITHMS)]
    if weights == "nvfp4":
        settings.integer("group_size", default=16, choices=(16,))
    return Storage(Scheme(weights, activations), MODELOPT, is_static)


class ModelOpt(Method):
    quantizes_head = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # A model of which only the KV cache is quantized names no algorithm.
        algorithm = settings.word("quant_algo", choices=(*_ALGORITHMS, _MIXED))
        self._default = None if algorithm in (_MIXED, "") else _storage(settings)
        layers = settings.sections("quantized_layers") if algorithm == _MIXED else {}
        if algorithm == _MIXED and not layers:
            settings.refuse("quantized_layers", "the algorithm of each layer", None)
        self._layers = {bare(path): _storage(own) for path, own in layers.items()}
        self._excluded = set(settings.names("exclude_modules", "ignore"))
        globs = (glob_pattern(entry) for entry in sorted(self._excluded) if "*" in entry)
        self._globs = Patterns(globs, settings, "exclude_modules", is_whole=True)

    def storage(self, path: str) -> Storage | None:
        """An entry for a block of experts holds for all within it."""
        name = bare(path)
        while name and name not in self._layers:
            name = name.rpartition(".")[0]
        return self._layers.get(name, self._default)

    def skips(self, path: str) -> bool:
        names = [*spellings(path), *path.split(".")]
        return not self._excluded.isdisjoint(names) or self._globs.first_match(names) is not None or super().skips(path)

    def names(self, path: str) -> bool:
        return self.storage(path) is not self._default
