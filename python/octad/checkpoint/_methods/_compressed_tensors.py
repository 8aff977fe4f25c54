"""compressed-tensors: groups of settings, each for the modules that it targets."""

from octad._bit_layouts import COMPRESSED_TENSORS
from octad._format import Format
from octad._scheme import Scheme
from octad.checkpoint import _paths
from octad.checkpoint._methods._gptq import WIDTHS
from octad.checkpoint._patterns import Targets
from octad.checkpoint._settings import Settings
from octad.checkpoint._storage import Method, Storage, block_extents, group_block

_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
_STRATEGIES = ("tensor", "channel", "token", "group", "tensor_group", "block")


def _format(arguments: Settings, stored_as: str) -> Format:
    """Of a group's `weights` or `input_activations`."""
    is_float = arguments.word("type", default="int", choices=("int", "float")) == "float"
    bits = arguments.integer("num_bits", default=8, choices=(4, 8) if is_float else WIDTHS)
    is_symmetric = arguments.flag("symmetric", default=True)
    if is_float and not is_symmetric:
        arguments.refuse("symmetric", "true for floats", False)
    element = ("e4m3" if bits == 8 else "e2m1") if is_float else f"{'int' if is_symmetric else 'uint'}{bits}"

    implied = "tensor" if arguments.get("group_size") is None else "group"
    strategy = arguments.word("strategy", default=implied, choices=_STRATEGIES)
    if strategy == "block":
        block = "{}x{}".format(*block_extents(arguments, "block_structure"))
    elif strategy.endswith("group"):
        block = group_block(arguments, "group_size")
    else:
        block = "tensor" if strategy == "tensor" else "row"

    if (element, block) == ("e2m1", "1x16") and (strategy == "tensor_group" or stored_as.startswith("nvfp4")):
        return Format("nvfp4")
    if strategy == "tensor_group":
        arguments.refuse("strategy", "tensor_group only for 4-bit floats in groups of 16", f"{element}:{block}")
    has_e8m0 = is_float and block == "1x32" and (bits == 4 or stored_as.startswith("mx"))
    has_e8m0 |= str(arguments.get("scale_dtype")).lower().endswith(("uint8", "e8m0fnu"))
    return Format(f"{element}:{block}{':e8m0' if has_e8m0 else ''}")


def _storage(group: Settings, stored_as: str) -> Storage | None:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.content or weights.integer("num_bits", default=8) >= 16:
        return None
    stored_as = group.word("format", default=stored_as, choices=_FORMATS)
    has_inputs = bool(inputs.content) and inputs.integer("num_bits", default=8) < 16
    scheme = Scheme(_format(weights, stored_as), _format(inputs, stored_as) if has_inputs else None)
    # "local" has dynamic block scales under a static global one.
    is_static = has_inputs and (str(inputs.get("dynamic")).lower() == "local" or not inputs.flag("dynamic"))
    has_act_order = str(weights.get("actorder")).lower() in ("group", "dynamic", "true")
    return Storage(scheme, COMPRESSED_TENSORS, is_static, has_act_order=has_act_order)


def _check_meaning(settings: Settings) -> None:
    """Refuses the settings under which the stored values are not simply the weights."""
    settings.word("quantization_status", choices=("compressed", "frozen", "initialized"))
    # Sparse weights that are stored densely only have many zeros.
    settings.section("sparsity_config").word("format", choices=("dense",))
    if transforms := settings.section("transform_config").sections("config_groups"):
        settings.refuse("transform_config", "none, since it changes what the weights mean", list(transforms))


class CompressedTensors(Method):
    quantizes_head = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        _check_meaning(settings)
        stored_as = settings.word("format", choices=(*_FORMATS, "dense"))
        self._storages: dict[str, Storage | None] = {}
        for name, group in settings.sections("config_groups").items():
            storage = _storage(group, stored_as)
            if storage is not None and group.word("format", default=stored_as) == "dense":
                settings.refuse("format", "a compressed one for quantized weights", "dense")
            # Early files describe the KV cache as a group that has only outputs.
            for target in group.names("targets") if storage or not group.get("output_activations") else ():
                if self._storages.setdefault(target, storage) != storage:
                    raise settings.error(f"config_groups.{name}", f"another group targets {target!r} too")
        self._targets = Targets(self._storages, settings, "config_groups")
        self._ignored = Targets(settings.names("ignore"), settings, "ignore")

    def storage(self, path: str) -> Storage | None:
        """A path does not tell a class of the model's own, but that leaves no doubt if all groups agree."""
        if (target := self._target(path)) is not None:
            return self._storages[target]
        storages = set(self._storages.values())
        return storages.pop() if len(storages) == 1 else None

    def skips(self, path: str) -> bool:
        return bool(self._ignored.by_name(path) or self._ignored.by_class(_class_of(path))) or super().skips(path)

    def names(self, path: str) -> bool:
        return not _paths.is_norm(path) and self._targets.by_name(path) is not None

    def covers(self, path: str) -> bool:
        return (super().covers(path) or _paths.is_embedding(path)) and self._target(path) is not None

    def _target(self, path: str) -> str | None:
        return self._targets.by_name(path) or self._targets.by_class(_class_of(path))


def _class_of(path: str) -> str:
    return "Embedding" if _paths.is_embedding(path) else "Linear"
