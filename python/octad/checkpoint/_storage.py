"""What a config says about one layer, and what each method's reader has to tell."""

from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

from octad._format import Format
from octad._scheme import Scheme, runnable_scheme
from octad.checkpoint import _paths
from octad.checkpoint._patterns import SkipList
from octad.checkpoint._settings import Settings, is_integer

# Beside these there are the layouts of `QTensor.from_checkpoint`.
SCALED = "scaled"
MXFP4 = "mxfp4"
MODELOPT = "modelopt"

_MAX_BLOCK_EXTENT = 1 << 20


class Storage(NamedTuple):
    """How one layer is quantized and stored."""

    scheme: Scheme
    layout: str
    is_static: bool = False
    amax_cap: float | None = None
    has_act_order: bool = False
    # The config names no block, so the shape of the scales tells it.
    has_open_block: bool = False

    @property
    def activations(self) -> Format | None:
        """What a layer can be given. Activations that no kernel pairs with these weights stay unquantized."""
        return self.scheme.activations if _has_kernels(self.scheme) and not self.has_act_order else None

    @property
    def takes_input_scale(self) -> bool:
        return self.is_static and self.activations is not None and self.activations.block == (-1, -1)


@cache
def _has_kernels(scheme: Scheme) -> bool:
    try:
        runnable_scheme("read_config", scheme)
    except ValueError:
        return False
    return True


class Method(ABC):
    """A method's settings. Making one refuses whatever it cannot read."""

    quantizes_head = False

    def __init__(self, settings: Settings) -> None:
        self.skipped = SkipList(settings)

    @abstractmethod
    def storage(self, path: str) -> Storage | None:
        """How this layer is stored if its tensors turn out to be quantized, whatever the lists leave out."""

    def skips(self, path: str) -> bool:
        """Whether the settings say that it stays as it is."""
        return path in self.skipped

    def names(self, path: str) -> bool:
        """Whether the settings single it out to be quantized."""
        return False

    def covers(self, path: str) -> bool:
        """Whether it is quantized if the settings neither skip nor name it."""
        return self.quantizes_head if _paths.is_head(path) else _paths.is_projection(path)


def group_block(settings: Settings, *keys: str, default: int | None = None) -> str:
    """The block of a format, for a group size of which -1 means a whole row."""
    size = settings.integer(*keys, default=default)
    if size != -1 and not 0 < size <= _MAX_BLOCK_EXTENT:
        settings.refuse(keys[0], f"-1, or a size from 1 to {_MAX_BLOCK_EXTENT}", size)
    return "row" if size == -1 else f"1x{size}"


def block_extents(settings: Settings, key: str) -> tuple[int, int]:
    """From `[128, 128]` or `"128x128"`."""
    value = settings.get(key)
    extents = value
    if isinstance(value, str):
        extents = [int(part) if part.isdecimal() and len(part) < 9 else None for part in value.lower().split("x")]
    is_pair = isinstance(extents, (list, tuple)) and len(extents) == 2
    if not is_pair or not all(is_integer(extent) and 0 < extent <= _MAX_BLOCK_EXTENT for extent in extents):
        settings.refuse(key, f"two sizes from 1 to {_MAX_BLOCK_EXTENT}", value)
    return int(extents[0]), int(extents[1])
