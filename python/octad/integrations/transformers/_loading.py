"""The steps of `octad.load`."""

import codecs
import functools
import json
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed import ProcessGroup

from octad._checks import refuse
from octad._quantize_model import quantize_model
from octad._scheme import Scheme
from octad.checkpoint._checkpoint import Checkpoint
from octad.checkpoint._hub import model_folder
from octad.checkpoint._settings import read_json
from octad.checkpoint._survey import is_known, without_own_code
from octad.integrations.transformers import _fusing, _parallel
from octad.integrations.transformers._cuts import Plan
from octad.integrations.transformers._filling import SKIP, Filler
from octad.integrations.transformers._lora import load_adapter
from octad.integrations.transformers._pretrained import read_model
from octad.integrations.transformers._saving import make_savable


def load_model(
    source: Path | str,
    scheme: Scheme | None,
    device: torch.device,
    *,
    adapter: str | os.PathLike[str] | None,
    parallel: str | None,
    group: ProcessGroup | None,
    fuse: bool,
    trust_remote_code: bool,
) -> Any:
    shard = None if parallel is None else _parallel.join_ranks(device, group)
    shard = shard if shard is not None and shard.ranks > 1 else None
    folder = model_folder(source)
    if not any(folder.glob("*.safetensors*")):
        raise FileNotFoundError(f"{folder / 'model.safetensors'}: no such file, and pickled weights are never read")
    checkpoint = Checkpoint(folder)
    if checkpoint.layers and scheme is not None:
        found = f"{source}, with quant_method {checkpoint.config.method!r}"
        refuse("load", "path_or_hub_id", "a checkpoint that is not quantized yet, since there is a scheme", found)

    filler = Filler(
        checkpoint, fuses=fuse, scheme=scheme, device=device, shard=shard, deals_experts=parallel == "expert"
    )
    # Remote code is fetched, and cached, under the repository's name.
    place = str(source if trust_remote_code else folder)
    read = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, place)
    config = _read_config(checkpoint, place, trust_remote_code)
    options = {"dtype": "auto", "generation_config": _marked_generation_config(folder, config)}
    model, _ = read_model(read, config, filler, trust_remote_code=trust_remote_code, **options)
    model.name_or_path = model.config.name_or_path = str(source)

    plan = None if shard is None else filler.plan or Plan(model, shard)
    if plan is not None and not (plan.layers or plan.experts):
        refuse("load", "parallel", "a model whose attention or MLP can be cut", type(model).__name__)
    first_experts = {} if plan is None else _parallel.deal_float_experts(model, plan)
    # What is left is quantized before it moves, so that the GPU never has to hold all the float weights.
    if scheme is not None:
        quantize_model(model, scheme, SKIP)
    if plan is not None:
        _parallel.distribute(model, plan, first_experts, group)
        make_savable(model)  # Which refuses a share.
    torch.nn.Module.to(model, device)
    if fuse and filler.has_work:
        _fusing.fuse(model)
    if adapter is not None:
        load_adapter(model, adapter)
    if sys.modules.get("peft") is not None:
        import_module("octad.integrations.transformers._peft")
    return model


def _marked_generation_config(folder: Path, config: Any) -> Any:
    """None unless its file has a byte order mark: transformers would pass over that, and lose the end tokens."""
    own = folder / "generation_config.json"
    if not (own if own.is_file() else folder / "config.json").read_bytes().startswith(codecs.BOM_UTF8):
        return None
    kind: Any = transformers.GenerationConfig
    return kind.from_dict(dict(read_json(own))) if own.is_file() else kind.from_model_config(config)


def _read_config(checkpoint: Checkpoint, place: str, trust_remote_code: bool) -> Any:
    """From a clean copy where that will do, since transformers cannot read a byte order mark."""
    if trust_remote_code or not is_known(checkpoint.model_config):
        return transformers.AutoConfig.from_pretrained(place, trust_remote_code=trust_remote_code)
    with tempfile.TemporaryDirectory() as clean:
        (Path(clean) / "config.json").write_text(json.dumps(without_own_code(checkpoint.model_config)))
        return transformers.AutoConfig.from_pretrained(clean, trust_remote_code=False)
