"""Streams a float checkpoint into a quantized one."""

from collections.abc import Callable, Iterator

import torch

from octad._qtensor import QTensor
from octad.checkpoint._checkpoint import Checkpoint
from octad.checkpoint._folder_writer import FolderWriter
from octad.checkpoint._plan import Plan
from octad.checkpoint._survey import Matrix
from octad.checkpoint._writers import GptOssWriter, fused_name

_E8M0_NAN = 255


def write_quantized(checkpoint: Checkpoint, plan: Plan, folder: FolderWriter, advance: Callable[[int], None]) -> None:
    """Holds one layer at a time, or the few that servers fuse. `advance` is told of the source's bytes as they pass."""
    units: dict[str, list[Matrix]] = {}
    for matrix in plan.matrices:
        units.setdefault(_unit_of(matrix, plan), []).append(matrix)
    units_from: dict[str, list[list[Matrix]]] = {matrix.tensor: [] for matrix in plan.matrices}
    for unit in units.values():
        units_from[unit[0].tensor].append(unit)
    is_stacked = isinstance(plan.writer, GptOssWriter)
    split_biases = set() if is_stacked else {matrix.biases for matrix in plan.matrices}

    for name, entry in checkpoint.tensors.items():
        if name not in units_from:
            if name not in split_biases:
                folder.add({name: checkpoint.read(name)})
        elif isinstance(plan.writer, GptOssWriter):
            experts = (_alternating(checkpoint, unit, plan) for unit in units_from[name])
            folder.add(plan.writer.matrices(name, experts))
        else:
            for unit in units_from[name]:
                for matrix, weight in zip(unit, _quantized(checkpoint, unit, plan), strict=True):
                    tensors = plan.writer.layer(matrix.name, weight, plan.scheme.activations)
                    folder.add(tensors | matrix.read_bias(checkpoint))
        advance(entry.nbytes)
    folder.config = {**checkpoint.model_config, "quantization_config": plan.writer.config(plan.plain)}


def _unit_of(matrix: Matrix, plan: Plan) -> str:
    """Servers keep one global scale for the layers that they fuse, so nvfp4 quantizes those as one matrix."""
    is_joint = plan.scheme.weights == "nvfp4" or isinstance(plan.writer, GptOssWriter)
    return fused_name(matrix.name) if is_joint else matrix.name


def _quantized(checkpoint: Checkpoint, unit: list[Matrix], plan: Plan) -> Iterator[QTensor]:
    rows = torch.cat([matrix.read(checkpoint) for matrix in unit]) if len(unit) > 1 else unit[0].read(checkpoint)
    joint, start = plan.writer.quantize(rows, plan.scheme.weights), 0
    for matrix in unit:
        yield _checked(checkpoint, matrix, joint.narrow(0, start, matrix.shape[0]))
        start += matrix.shape[0]


def _alternating(checkpoint: Checkpoint, unit: list[Matrix], plan: Plan) -> QTensor:
    """One expert's down projection, or its gate and up rows in turns."""
    rows = torch.stack([matrix.read(checkpoint) for matrix in unit], dim=1).flatten(0, 1)
    return _checked(checkpoint, unit[0], plan.writer.quantize(rows, plan.scheme.weights))


def _checked(checkpoint: Checkpoint, matrix: Matrix, weight: QTensor) -> QTensor:
    """A NaN or an infinity shows in its block's scale."""
    scales = weight.scales
    if bool((scales == _E8M0_NAN).any() if scales.dtype == torch.uint8 else not scales.float().isfinite().all()):
        problem = "expected finite weights, got a NaN, an infinity or one too large for a scale"
        raise checkpoint.tensors[matrix.tensor].error(problem)
    return weight
