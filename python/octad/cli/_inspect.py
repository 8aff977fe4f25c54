"""`octad inspect`."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from octad._extras import require_models_extra
from octad.checkpoint import _hub, _inventory, read_config
from octad.checkpoint._config import CONFIG_FILE, SIDE_FILES
from octad.checkpoint._error import printable
from octad.checkpoint._grid import dtype_name
from octad.checkpoint._parallel_sizes import ALIGNED, CUTS_BLOCKS, PADDED, parallel_sizes
from octad.checkpoint._storage import Storage
from octad.cli._options import quiet_transformers
from octad.cli._report import JsonOption, print_json, print_rows, print_table

_TYPICAL_LAYERS = ("model.layers.3.mlp.experts.0.up_proj", "model.layers.3.mlp.up_proj")
_MOST_NAMES = 8


def inspect(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a config file, or an id on the Hub.")],
    as_json: JsonOption = False,
) -> None:
    """Show each layer's format, the memory, and what is missing. Reads no weights."""
    require_models_extra("octad inspect", "safetensors", "transformers")
    quiet_transformers()
    source, has_weights = _locate(model)
    if has_weights:
        checkpoint, found = _inventory.of_folder(source)
        config, is_presharded = checkpoint.config, checkpoint.presharded_ranks != 0
    else:
        config, is_presharded = read_config(source), False
        found = _inventory.of_config(config)

    storages = [item.storage for item in found.items] or [config.storage_for(path) for path in _TYPICAL_LAYERS]
    report = {
        "model": model,
        "method": config.method,
        "has_weights": has_weights,
        "schemes": [_describe(storage) for storage in dict.fromkeys(storages) if storage is not None],
        "bytes": found.total_bytes if found.items or has_weights else None,
        "quantized_bytes": sum(item.nbytes for item in found.items if item.storage is not None),
        "tensor_parallel": parallel_sizes([] if is_presharded else found.items, config._text),
        **{key: list(getattr(found, key)) for key in _inventory.FINDINGS},
        "faults": found.faults,
        "notes": found.notes,
        "layers": [
            {"path": item.path, "shape": list(item.shape), "bytes": item.nbytes, **_describe(item.storage, item.dtype)}
            for item in found.items
        ],
    }
    (print_json if as_json else _print_report)(report)
    _inventory.refuse_faults(found)


def _locate(model: str) -> tuple[Path, bool]:
    """The file or folder, and whether it should have weights. Of a model on the Hub only the settings are fetched."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path, any(file.name not in (CONFIG_FILE, *SIDE_FILES) for file in path.iterdir())
    if path.is_file() and path.suffix == ".safetensors":
        return path.parent, True
    if path.exists() or path.suffix == ".json":
        return path, False
    folder = _hub.settings_folder(_hub.checked_source("inspect", model))
    return folder, any(folder.glob("*.safetensors"))


def _describe(storage: Storage | None, dtype: Any = None) -> dict[str, Any]:
    if storage is None:
        return {"weights": dtype_name(dtype), "activations": None, "layout": None, "static": False, "act_order": False}
    activations = storage.scheme.activations
    return {
        "weights": str(storage.scheme.weights),
        "activations": None if activations is None else str(activations),
        "layout": storage.layout,
        "static": storage.is_static,
        "act_order": storage.has_act_order,
    }


def _format_of(layer: dict[str, Any]) -> str:
    activations = "" if layer["activations"] is None else f", {layer['activations']} activations"
    return f"{layer['weights']}{' act-order' * layer['act_order']}{activations}{' (static)' * layer['static']}"


def _size(count: float) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB"))
    return f"{count / unit:.1f} {name}"


def _pattern(name: str) -> str:
    """One for all layers and experts."""
    return printable(re.sub(r"(?<![^.])\d+(?![^.])", "*", name))


def _print_report(report: dict[str, Any]) -> None:
    rows = {"method": report["method"] or "none: not quantized"}
    if report["schemes"]:
        rows["formats"] = "\n".join(dict.fromkeys(map(_format_of, report["schemes"])))
    if report["bytes"] is not None:
        rows["memory"] = f"{_size(report['bytes'])}, of which {_size(report['quantized_bytes'])} in quantized layers"
    meanings = {ALIGNED: "cut between blocks", CUTS_BLOCKS: "cut inside blocks", PADDED: "padded with zeros"}
    sizes = [(meanings[key], counts) for key, counts in report["tensor_parallel"].items() if counts]
    if sizes:
        lines = (f"{meaning}: {' '.join(map(str, counts))}" for meaning, counts in sizes)
        rows["tensor parallel"] = "\n".join(["any number of ranks works", *lines])
    for key in _inventory.FINDINGS if report["has_weights"] else ():
        names = report[key] if len(report[key]) <= _MOST_NAMES else list(dict.fromkeys(map(_pattern, report[key])))
        shown = [printable(name) for name in names[:_MOST_NAMES]]
        shown += [f"{len(report[key])} in all"] if len(report[key]) > _MOST_NAMES else []
        if shown or key in ("missing", "unused"):
            rows[key.replace("_", " ")] = "\n".join(shown) or "none"
    if report["notes"]:
        rows["note"] = "\n".join(map(printable, report["notes"]))
    if report["layers"]:
        _print_layers(report["layers"])
    print_rows(rows, sys.stdout)


def _print_layers(layers: list[dict[str, Any]]) -> None:
    groups: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for layer in layers:
        groups.setdefault((_pattern(layer["path"]), str(layer["shape"]), _format_of(layer)), []).append(layer)
    rows = []
    for (pattern, shape, format), members in groups.items():
        name = pattern if len(members) > 1 else printable(members[0]["path"])
        rows.append((name, shape, format, str(len(members)), _size(sum(member["bytes"] for member in members))))
    print_table(("layer", "shape", "format", "count", "memory"), rows, sys.stdout, text_columns=3)
    print()
