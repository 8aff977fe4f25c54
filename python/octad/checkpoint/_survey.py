"""Tells which of a float checkpoint's tensors belong to linear layers, by building its model without memory."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from octad import _model_experts
from octad._native import FLOAT_DTYPES
from octad._quantize_model import _is_conv1d, _is_linear
from octad.checkpoint import _paths
from octad.checkpoint._checkpoint import Checkpoint
from octad.checkpoint._error import CheckpointError
from octad.checkpoint._grid import check_dtype, wrong_shape
from octad.checkpoint._writers import EXPERT_PARTS

if TYPE_CHECKING:
    from transformers import PreTrainedModel

UNFIT_EXPERTS = "experts that octad cannot run"

# Mamba's code multiplies by these weights itself.
READ_DIRECTLY = ("dt_proj", "x_proj")
# Any other may be a kernel on the Hub, which transformers fetches and runs as it builds the model.
_BUILT_IN = ("eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm")
_STACKS = ("gate_up_proj", "up_proj", "down_proj")


class Skeleton:
    """A folder's model on the meta device, and the way from the names in its files to the model's own."""

    def __init__(self, folder: Path, model_config: dict[str, Any], *, trust_remote_code: bool = False) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self.model = _empty_model(folder, model_config, trust_remote_code)
        self.parameters = self.model.state_dict()
        transforms = get_model_conversion_mapping(self.model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings: list[Any] = [each for each in transforms if not isinstance(each, WeightConverter)]
        self._modules = dict(self.model.named_modules(remove_duplicate=False))
        is_multimodal = self.model.config.get_text_config() is not self.model.config
        self._body = set((self.model.get_decoder() if is_multimodal else self.model.base_model).modules())
        self._routers = tuple(f"{name}." for name in _model_experts.router_names(self.model))
        tied = self.model.all_tied_weights_keys
        self._tied = {name.removesuffix(".weight") for name in (*tied, *tied.values())}

    def locate(self, stored_name: str) -> tuple[str | None, bool]:
        """The parameter that a stored tensor becomes, if any, and whether it is rearranged or joined on the way."""
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        for renamings, converters in ((self._renamings, self._converters), ([], [])):
            name, pattern = rename_source_key(stored_name, renamings, converters, prefix, self.parameters)
            if name in self.parameters:
                return name, pattern is not None
        return None, False

    def owner(self, parameter: str) -> tuple[str, torch.nn.Module]:
        path = parameter.rpartition(".")[0]
        return path, self._modules[path]

    def is_stack(self, parameter: str) -> bool:
        """Whether it holds one matrix of every expert."""
        return self.parameters[parameter].dim() == 3 and parameter.rpartition(".")[2] in _STACKS

    def reason_to_keep(self, path: str) -> str | None:
        """Why that module is not to be quantized; None if it is. It has a matrix, or a stack of them."""
        module = self._modules[path]
        if module is self.model.get_output_embeddings():
            return "the head"
        if module not in self._body:
            return "outside the language model's body"
        if f"{path}.".startswith(self._routers) or _paths.is_router(path):
            return "a router"
        if path in self._tied:
            return "tied to another module"
        if any(f".{entry}." in f".{path}." for entry in self.model._keep_in_fp32_modules or ()):
            return "kept in float32 by the model"
        if _model_experts.is_experts(module):
            obstacle = _model_experts.obstacle(module)
            return None if obstacle is None else f"{UNFIT_EXPERTS}: {obstacle}"
        if path.rpartition(".")[2] in READ_DIRECTLY or not _is_linear(module):
            return "no plain linear layer"
        return None


@dataclass(frozen=True)
class Matrix:
    """The weights of one linear layer, or of one expert's projection, and where the checkpoint has them."""

    name: str
    shape: tuple[int, int]
    tensor: str
    is_transposed: bool = False
    # The name of the experts to which it belongs.
    block: str | None = None
    # These three are for a matrix that is part of a stack.
    expert: int | None = None
    rows: tuple[int | None, int | None, int | None] = (None, None, None)
    biases: str | None = None

    def read(self, checkpoint: Checkpoint) -> Tensor:
        """As `[N, K]`."""
        stored = self._own_part(checkpoint, self.tensor)
        return (stored.T if self.is_transposed else stored)[slice(*self.rows)].contiguous()

    def read_bias(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """Its share of a stack's biases. Any other bias is a tensor of its own."""
        if self.biases is None:
            return {}
        return {f"{self.name}.bias": self._own_part(checkpoint, self.biases)[slice(*self.rows)]}

    def _own_part(self, checkpoint: Checkpoint, name: str) -> Tensor:
        if self.expert is None:
            return checkpoint.read(name)
        return checkpoint.read(name, range(self.expert, self.expert + 1))[0]


@dataclass
class Survey:
    matrices: list[Matrix] = field(default_factory=list)
    # Each layer that stays as it is, with the reason.
    kept: dict[str, str] = field(default_factory=dict)


def survey(checkpoint: Checkpoint, skeleton: Skeleton) -> Survey:
    """Refuses a checkpoint in which a weight of the model is missing or misshapen."""
    found, stored_sizes = Survey(), dict.fromkeys(skeleton.parameters, 0)
    is_converted_into = set()
    for name, entry in checkpoint.tensors.items():
        parameter, is_converted = skeleton.locate(name)
        layer = name.removesuffix(".weight")
        is_matrix = len(entry.shape) == 2 and layer != name
        if parameter is None:
            if is_matrix:
                found.kept[layer] = "no part of the model that transformers builds"
            continue
        stored_sizes[parameter] += torch.Size(entry.shape).numel()
        path, module = skeleton.owner(parameter)
        if is_converted:
            is_converted_into.add(parameter)
        elif entry.shape != skeleton.parameters[parameter].shape:
            raise wrong_shape(entry, list(skeleton.parameters[parameter].shape))
        is_stack = skeleton.is_stack(parameter)
        if isinstance(module, torch.nn.Embedding) or not (is_matrix or is_stack):
            continue
        reason = skeleton.reason_to_keep(path)
        if is_converted and not is_stack:
            reason = reason or "rearranged while it is loaded"
        if reason is not None:
            found.kept[layer] = reason
            continue
        check_dtype(entry, FLOAT_DTYPES)
        if is_stack and not is_matrix:
            found.matrices += _matrices_in_stack(checkpoint, name, parameter, skeleton)
        else:
            rows, cols = entry.shape[::-1] if _is_conv1d(module) else entry.shape
            block = layer.rsplit(".", 2)[0] if is_stack else None
            found.matrices.append(Matrix(layer, (rows, cols), name, _is_conv1d(module), block))
    for _, error in absent_weights(checkpoint, skeleton, stored_sizes, is_converted_into):
        raise error
    # A tied head has no tensor, yet readers must be told to leave it alone.
    for path, module in skeleton.model.named_modules():
        if module is skeleton.model.get_output_embeddings():
            found.kept[path] = "the head"
    return found


def absent_weights(
    checkpoint: Checkpoint, skeleton: Skeleton, stored_sizes: dict[str, int], is_converted_into: set[str]
) -> Iterator[tuple[str, CheckpointError]]:
    """Only the first target of a tensor that is split while loading is known, so its siblings are not checked."""
    split_blocks = tuple(name.rsplit(".", 2)[0] for name in is_converted_into if not skeleton.is_stack(name))
    # One tensor serves all the weights that are tied to each other.
    ties = skeleton.model.all_tied_weights_keys.items()
    served = {name for pair in ties if any(map(stored_sizes.get, pair)) for name in pair}
    for name, parameter in skeleton.model.named_parameters():
        size = stored_sizes[name]
        is_short = size == 0 or (skeleton.is_stack(name) and size != parameter.numel())
        if is_short and name not in served and not name.startswith(split_blocks):
            got = f"{size} of its {parameter.numel()} elements" if size else "none"
            yield name, CheckpointError(checkpoint.folder, name, f"expected this weight of the model, got {got}")


def _matrices_in_stack(checkpoint: Checkpoint, name: str, parameter: str, skeleton: Skeleton) -> list[Matrix]:
    """Quantized experts are separate layers in every format but gpt-oss's."""
    path, module = skeleton.owner(parameter)
    stack = parameter.rpartition(".")[2]
    block = name.removesuffix(f".{stack}") if name.endswith(f".{stack}") else path
    count, rows, cols = skeleton.parameters[parameter].shape
    if has_transposed_stacks(module):
        rows, cols = cols, rows
    is_transposed = _is_stored_transposed(checkpoint, block, module)
    expected = [count, cols, rows] if is_transposed else [count, rows, cols]
    if list(checkpoint.tensors[name].shape) != expected:
        raise wrong_shape(checkpoint.tensors[name], expected)
    biases = f"{name}_bias" if f"{name}_bias" in checkpoint.tensors else None
    whole = Matrix(stack, (rows, cols), name, is_transposed, block, biases=biases)
    parts = [whole]
    if stack == "gate_up_proj":
        half = rows // 2
        cuts = [(0, None, 2), (1, None, 2)] if alternates(module) else [(0, half, 1), (half, rows, 1)]
        parts = [replace(whole, name=EXPERT_PARTS[i], shape=(half, cols), rows=cut) for i, cut in enumerate(cuts)]
    return [
        replace(part, name=f"{block}.{index}.{part.name}", expert=index) for index in range(count) for part in parts
    ]


def _is_stored_transposed(checkpoint: Checkpoint, block: str, module: torch.nn.Module) -> bool:
    """Files need not agree with the module. Either stack may be square, but only one order suits the two together."""
    gate_up, down = (checkpoint.tensors.get(f"{block}.{stack}") for stack in ("gate_up_proj", "down_proj"))
    if gate_up is None or down is None or len(gate_up.shape) != 3 or len(down.shape) != 3:
        return has_transposed_stacks(module)
    return gate_up.shape[1] != 2 * down.shape[2]


def has_transposed_stacks(experts: torch.nn.Module) -> bool:
    """Whether the module holds `[E, K, N]`."""
    if hasattr(experts, "is_transposed"):
        return bool(experts.is_transposed)
    return experts.get_parameter("gate_up_proj").shape[1] != 2 * experts.get_parameter("down_proj").shape[2]


def alternates(experts: torch.nn.Module) -> bool:
    """Whether gate and up rows take turns, as in gpt-oss."""
    return not getattr(experts, "is_concatenated", True)


def is_known(model_config: dict[str, Any]) -> bool:
    """Whether transformers has this model's code."""
    from transformers import CONFIG_MAPPING

    return model_config.get("model_type") in CONFIG_MAPPING


def without_own_code(config: Any) -> Any:
    """A copy that names no code for transformers to run, not even in a nested config."""
    if not isinstance(config, dict):
        return copy.deepcopy(config)
    return {key: without_own_code(value) for key, value in config.items() if not _names_code(key, value)}


def _names_code(key: str, value: object) -> bool:
    is_kernel = "attn_implementation" in key or "experts_implementation" in key
    return key == "auto_map" or (is_kernel and value not in _BUILT_IN)


def _empty_model(folder: Path, model_config: dict[str, Any], trust_remote_code: bool) -> "PreTrainedModel":
    import transformers

    kind = model_config.get("model_type")
    if is_known(model_config):
        config = transformers.CONFIG_MAPPING[str(kind)].from_dict(without_own_code(model_config))
    elif trust_remote_code:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    else:
        expected = "one that transformers knows, or --trust-remote-code to run the checkpoint's own code"
        raise CheckpointError(folder / "config.json", "model_type", f"expected {expected}, got {kind!r}")
    named = getattr(transformers, str(next(iter(config.architectures or ()), "")), None)
    with torch.device("meta"):
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel) and is_known(model_config):
            model: PreTrainedModel = named._from_config(config)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    return model
