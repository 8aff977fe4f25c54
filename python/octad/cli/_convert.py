"""`octad quantize` and `octad dequantize`."""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from octad._checks import one_of, refuse
from octad._extras import require_models_extra
from octad._scheme import PRESETS, Scheme
from octad.checkpoint._checkpoint import Checkpoint
from octad.checkpoint._dequantizing import write_dequantized
from octad.checkpoint._files import ADAPTER_WEIGHTS
from octad.checkpoint._folder_writer import FolderWriter, check_destination, write_folder
from octad.checkpoint._hub import checked_source, download, model_folder
from octad.checkpoint._inventory import of_checkpoint, refuse_faults
from octad.checkpoint._plan import Request, make_plan
from octad.checkpoint._quantizing import write_quantized
from octad.checkpoint._survey import Skeleton, is_known, survey
from octad.checkpoint._writers import FORMATS
from octad.cli._options import ModelArgument, RemoteCodeOption, quiet_transformers
from octad.cli._progress import progress
from octad.cli._report import JsonOption, print_json, print_rows

OutArgument = Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")]
ShardOption = Annotated[str, typer.Option(metavar="SIZE", help="The most that one file holds, such as 500MB.")]

_SIDE_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "*.md", "LICENSE*", "NOTICE*"]
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def quantize(
    model: ModelArgument,
    out: OutArgument,
    scheme: Annotated[str, typer.Option(metavar="S", help=f"{one_of(list(PRESETS))}.")],
    format: Annotated[
        str | None,
        typer.Option(metavar="F", help=f"{one_of(FORMATS)}; the last two for int4. [default: the scheme's usual one]"),
    ] = None,
    group_size: Annotated[
        int | None,
        typer.Option(
            metavar="G",
            min=16,
            help="Of int4's groups, or of square blocks. [default: 128; int4 takes less if the model needs it]",
        ),
    ] = None,
    symmetric: Annotated[
        bool | None,
        typer.Option(
            "--symmetric/--zero-points",
            help="For int4. [default: zero points, unless other tools could not read experts with them]",
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave layers with this in their name, such as layers.0. May be repeated."),
    ] = None,
    shard_size: ShardOption = "2GB",
    trust_remote_code: RemoteCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a quantized checkpoint in a standard format, one tensor at a time."""
    require_models_extra("octad quantize", "safetensors", "transformers")
    # Options are checked before a model is fetched.
    request = Request(Scheme(scheme), format, group_size, symmetric, skip or ())
    shard_bytes = _parse_size("quantize", shard_size)
    checkpoint = _open("quantize", model, out)
    if checkpoint.config.method is not None:
        got = f"{checkpoint.folder}, in {checkpoint.config.method}"
        refuse("quantize", "MODEL", "one that is not quantized yet (octad dequantize makes one)", got)
    quiet_transformers()
    skeleton = Skeleton(checkpoint.folder, checkpoint.model_config, trust_remote_code=trust_remote_code)
    plan = make_plan(survey(checkpoint, skeleton), skeleton, request)
    total = sum(entry.nbytes for entry in checkpoint.tensors.values())
    with write_folder(out, shard_bytes=shard_bytes) as folder, progress("quantizing", total) as advance:
        folder.copy_side_files(checkpoint.folder)
        write_quantized(checkpoint, plan, folder, advance)

    activations = plan.scheme.activations
    report = _report(model, out, checkpoint, folder) | {
        "scheme": scheme,
        "method": plan.writer.method,
        "weights": str(plan.scheme.weights),
        "activations": None if activations is None else str(activations),
        "quantized_layers": len(plan.matrices),
        "kept_layers": plan.kept,
        "notes": plan.notes,
    }
    rows = {
        "quantized": f"{len(plan.matrices)} layers, as {plan.writer.method}: weights {plan.scheme.weights}, "
        f"activations {activations or 'as they arrive'}",
        "kept": "\n".join(_kept_lines(plan.kept)) or "none",
    }
    _print(report, rows | ({"note": "\n".join(plan.notes)} if plan.notes else {}), as_json)


def dequantize(
    model: ModelArgument, out: OutArgument, shard_size: ShardOption = "2GB", as_json: JsonOption = False
) -> None:
    """Write a quantized checkpoint's values as a plain one of bfloat16."""
    require_models_extra("octad dequantize", "safetensors", "transformers")
    shard_bytes = _parse_size("dequantize", shard_size)
    checkpoint = _open("dequantize", model, out)
    if not checkpoint.layers:
        refuse("dequantize", "MODEL", "a quantized checkpoint", f"{checkpoint.folder}, with no quantized layer")
    quiet_transformers()
    refuse_faults(of_checkpoint(checkpoint))
    skeleton = Skeleton(checkpoint.folder, checkpoint.model_config) if is_known(checkpoint.model_config) else None
    total = sum(entry.nbytes for entry in checkpoint.tensors.values())
    with write_folder(out, shard_bytes=shard_bytes) as folder, progress("dequantizing", total) as advance:
        folder.copy_side_files(checkpoint.folder)
        write_dequantized(checkpoint, skeleton, folder, advance)
    method, count = checkpoint.config.method, len(checkpoint.layers)
    report = _report(model, out, checkpoint, folder) | {"method": method, "dequantized_layers": count}
    _print(report, {"dequantized": f"{count} layers, from {method}"}, as_json)


def _parse_size(command: str, text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?([kmg]i?)?b?", text.strip().lower())
    size = 0 if match is None else int(float(match[1]) * _UNITS[match[2] or ""])
    if size == 0:
        refuse(command, "--shard-size", "a size such as 500MB or 2GiB", repr(text))
    return size


def _open(command: str, model: str, out: Path) -> Checkpoint:
    from huggingface_hub import is_offline_mode

    source = checked_source(command, model)
    check_destination(out.expanduser())
    # Offline, the Hub's client would refuse a cached model that lacks only its README.
    if not is_offline_mode():
        download(source, [*_SIDE_FILES, ADAPTER_WEIGHTS])
    checkpoint = Checkpoint(model_folder(source))
    if checkpoint.presharded_ranks:
        refuse(command, "MODEL", "a whole model", f"{checkpoint.folder}, cut for {checkpoint.presharded_ranks} ranks")
    return checkpoint


def _report(model: str, out: Path, checkpoint: Checkpoint, folder: FolderWriter) -> dict[str, Any]:
    return {
        "model": model,
        "out": str(out),
        "source_bytes": sum(entry.nbytes for entry in checkpoint.tensors.values()),
        "written_bytes": folder.tensor_bytes,
        "shards": folder.shard_count,
    }


def _kept_lines(kept: dict[str, str]) -> list[str]:
    examples = {reason: name for name, reason in reversed(kept.items())}
    return [
        f"{examples[reason]}{f' and {count - 1} more' if count > 1 else ''}: {reason}"
        for reason, count in Counter(kept.values()).items()
    ]


def _print(report: dict[str, Any], rows: dict[str, str], as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    files = "1 file" if report["shards"] == 1 else f"{report['shards']} files"
    sizes = f"{report['written_bytes'] / 1e6:.1f} MB in {files}, from {report['source_bytes'] / 1e6:.1f} MB"
    print_rows({"wrote": f"{report['out']}: {sizes}", **rows}, sys.stdout)
