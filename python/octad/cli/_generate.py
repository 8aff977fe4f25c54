"""`octad generate`."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer

import octad
from octad._checks import one_of, refuse
from octad._extras import require_models_extra
from octad._load import PARALLEL_KINDS
from octad._scheme import PRESETS
from octad.checkpoint._error import printable
from octad.cli._options import DeviceOption, ModelArgument, RemoteCodeOption, quiet_transformers, read_tokenizer
from octad.cli._report import JsonOption, print_json, print_rows

_Layer = octad.nn.Linear | octad.nn.Experts

# What a terminal would obey, but for tabs and line ends.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A question, or text for a base model to continue.")],
    scheme: Annotated[
        str | None,
        typer.Option(metavar="S", help=f"Quantize the linear layers: {one_of(list(PRESETS))}. [default: leave them]"),
    ] = None,
    device: DeviceOption = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Stop after this many new tokens.")] = 128,
    adapter: Annotated[
        str | None, typer.Option(metavar="A", help="A LoRA adapter that PEFT saved: a folder or a Hub id.")
    ] = None,
    parallel: Annotated[
        str | None,
        typer.Option(metavar="P", help=f"How torchrun's ranks share it: {one_of(PARALLEL_KINDS)}. [default: tensor]"),
    ] = None,
    trust_remote_code: RemoteCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Stream a greedy answer, then report memory, speed and kernels on stderr. It also runs under torchrun."""
    require_models_extra("octad generate", "transformers")
    import transformers

    from octad.integrations.transformers._adopting import packed_bytes

    quiet_transformers()
    if parallel is None and dist.is_torchelastic_launched():
        parallel = "tensor"
    is_quiet = parallel is not None and os.environ.get("RANK", "0") != "0"
    if is_quiet:
        transformers.logging.disable_progress_bar()

    with contextlib.nullcontext() if parallel is None else _native_output_on_stderr():
        network = octad.load(
            model, scheme, device, adapter=adapter, parallel=parallel, trust_remote_code=trust_remote_code
        )
    # The checkpoint's own settings may ask for sampling or penalties.
    settings = network.generation_config
    network.generation_config = transformers.GenerationConfig(
        bos_token_id=settings.bos_token_id, eos_token_id=settings.eos_token_id, pad_token_id=settings.pad_token_id
    )
    tokenizer = read_tokenizer("generate", str(network.name_or_path), network.config, trust_remote_code)
    prompt_ids = _encode(tokenizer, prompt)
    room = _room_for_answer(network, len(prompt_ids), max_tokens)
    printer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    vars(printer)["on_finalized_text"] = _print_text
    answer_ids, rate = _decode_greedily(network, prompt_ids, room, None if as_json or is_quiet else printer)
    if is_quiet:
        return

    layers = [module for module in network.modules() if isinstance(module, _Layer)]
    quantized_bytes = packed_bytes(network)
    report = {
        "model": model,
        "scheme": scheme or getattr(network.config, "quantization_config", {}).get("quant_method"),
        "device": str(network.device),
        "ranks": 1 if parallel is None else dist.get_world_size(),
        "text": tokenizer.decode(answer_ids, skip_special_tokens=True),
        "prompt_tokens": len(prompt_ids),
        "new_tokens": len(answer_ids),
        "tokens_per_second": rate,
        "weight_bytes": quantized_bytes + sum(parameter.nbytes for parameter in network.parameters()),
        "quantized_layers": len(layers),
        "quantized_bytes": quantized_bytes,
        "prompt_kernels": _kernel_names(layers, len(prompt_ids)),
        "decode_kernels": _kernel_names(layers, 1),
    }
    if as_json:
        print_json(report)
    else:
        _print_summary(report)


def _print_text(text: str, stream_end: bool = False) -> None:
    print(_CONTROLS.sub(lambda match: printable(match[0]), text), end="\n" if stream_end else "", flush=True)


class _Stopwatch:
    """A transformers streamer that notes when the prompt and each new token pass, and hands them on."""

    def __init__(self, printer: Any) -> None:
        self.printer = printer
        self.times: list[float] = []

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.printer is not None:
            self.printer.put(ids)

    def end(self) -> None:
        if self.printer is not None:
            self.printer.end()


def _encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        encoding = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    else:
        encoding = tokenizer(prompt)
    if not encoding["input_ids"]:
        refuse("generate", "PROMPT", "text in which the model's tokenizer finds a token", repr(prompt))
    return list(encoding["input_ids"])


def _room_for_answer(network: Any, prompt_tokens: int, max_tokens: int) -> int:
    positions: int | None = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    if positions is None:
        return max_tokens
    if prompt_tokens >= positions:
        refuse("generate", "PROMPT", f"fewer than the model's {positions} tokens", prompt_tokens)
    return min(max_tokens, positions - prompt_tokens)


def _decode_greedily(network: Any, prompt_ids: list[int], limit: int, printer: Any) -> tuple[list[int], float | None]:
    """The new tokens, and their rate after the first, which also pays for the prompt."""
    ids = torch.tensor([prompt_ids], device=network.device)
    stopwatch = _Stopwatch(printer)
    with torch.inference_mode():
        output = network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=limit,
            do_sample=False,
            streamer=stopwatch,
        )
    times = stopwatch.times[1:]
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    return output[0, len(prompt_ids) :].tolist(), rate


def _kernel_names(layers: list[_Layer], tokens: int) -> list[str]:
    return sorted({octad.explain(layer, tokens).partition(":")[0] for layer in layers})


def _print_summary(report: dict[str, Any]) -> None:
    rate = report["tokens_per_second"]
    rows = {
        "weights": f"{report['weight_bytes'] / 1e6:.1f} MB on {report['device']}",
        "speed": "too few tokens to tell" if rate is None else f"{rate:.1f} tokens/s",
        "kernels": "torch's: no layer is quantized",
    }
    if report["ranks"] > 1:
        rows["weights"] += f" for each of {report['ranks']} ranks"
    if report["quantized_layers"]:
        rows["weights"] += (
            f", of which {report['quantized_bytes'] / 1e6:.1f} MB in "
            f"{report['quantized_layers']} {report['scheme']} layers"
        )
        rows["kernels"] = (
            f"prompt: {', '.join(report['prompt_kernels'])}\ndecode: {', '.join(report['decode_kernels'])}"
        )
    print(file=sys.stderr)
    print_rows(rows, sys.stderr)


@contextlib.contextmanager
def _native_output_on_stderr() -> Iterator[None]:
    """The gloo of torch 2.9 greets each rank on stdout, which is for the answer alone."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
