"""Times the decoding of a whole transformers model on a GPU: python benchmarks/decode_gpu.py --help

The model has Qwen3-8B's sizes and random weights. One step, from a token to the next, is captured in a CUDA graph over
transformers' static cache and replayed. Attention is transformers' `sdpa`, and the head stays in bf16.
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterator

import torch
import transformers
from torch import Tensor

import octad
from octad.integrations.transformers import fuse

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
STEPS = 16
REPEATS = 7
WARM_UPS = 2

# Between the logits of a model and of the same model fused. Random layers amplify each rounding that differs, and
# unrelated logits are 1.4 apart.
TOLERANCE = 0.5


class FloatPart(torch.nn.Module):
    """Gives the bf16 model one product for q, k and v too: the first part computes the outputs of all."""

    def __init__(self, weight: Tensor | None, sizes: list[int], outputs: list[Tensor]) -> None:
        super().__init__()
        self.weight, self.sizes, self.outputs = weight, sizes, outputs

    def forward(self, x: Tensor) -> Tensor:
        if self.weight is not None:
            self.outputs[:] = torch.nn.functional.linear(x, self.weight).split(self.sizes, dim=-1)
        return self.outputs.pop(0)


def fuse_floats(model: transformers.PreTrainedModel) -> None:
    for layer in model.model.layers:
        for parent, names in (layer.self_attn, ["q_proj", "k_proj", "v_proj"]), (layer.mlp, ["gate_proj", "up_proj"]):
            weights, outputs = [getattr(parent, name).weight for name in names], []
            for name in names:
                whole = torch.cat(weights) if name == names[0] else None
                setattr(parent, name, FloatPart(whole, [len(weight) for weight in weights], outputs))


def variants(stock: transformers.PreTrainedModel, schemes: list[str]) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each model as transformers has it, then fused."""
    for scheme in ["bf16", *schemes]:
        model = copy.deepcopy(stock)
        if scheme != "bf16":
            octad.quantize_model(model, scheme)
        yield scheme, model
        fuse(model)
        if scheme == "bf16":
            fuse_floats(model)
        yield f"{scheme}, fused", model


def captured(model: torch.nn.Module, prompt: Tensor, cache_length: int) -> tuple[Callable[[], None], Tensor]:
    """A function that decodes one more token, and the logits that follow the prompt's last."""
    cache = transformers.StaticCache(model.config, max_cache_len=cache_length)
    model(prompt[:, :-1], past_key_values=cache, logits_to_keep=1)
    token = prompt[:, -1:].clone()

    def step() -> Tensor:
        logits = model(token, past_key_values=cache).logits
        token.copy_(logits.argmax(-1))
        return logits

    first_logits = step().float()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # A graph keeps no tensor alive but those that it made.
    graph.inputs = (cache, token)
    return graph.replay, first_logits


def milliseconds(replay: Callable[[], None]) -> list[float]:
    samples = []
    for _ in range(WARM_UPS + REPEATS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(STEPS):
            replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / STEPS)
    return samples[WARM_UPS:]


def print_kernels(replay: Callable[[], None]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        replay()
        torch.cuda.synchronize()
    for kernel in sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)[:20]:
        print(f"    {kernel.device_time_total:8.0f} us {kernel.count:5} x {kernel.key[:150]}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=["fp8-block", "int4"])
    parser.add_argument("--batch", type=int, default=1, help="sequences that are decoded together")
    parser.add_argument("--prompt", type=int, default=256, help="tokens in the cache before the first step")
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--profile", action="store_true", help="list the kernels that take longest")
    options = parser.parse_args()
    cache_length = options.prompt + 256

    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.Qwen3Config(num_hidden_layers=options.layers, **QWEN3_8B)
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (options.batch, options.prompt))
    print(torch.cuda.get_device_name(), "| torch", torch.__version__, "| transformers", transformers.__version__)
    print(f"{'':18}{'ms a step':>10}{'spread':>8}{'tokens/s':>10}{'over bf16':>11}{'over bf16, fused':>18}{'error':>7}")

    times, logits = {}, {}
    for name, model in variants(stock, options.schemes):
        replay, logits[name] = captured(model, prompt, cache_length)
        unfused = logits[name.removesuffix(", fused")]
        error = float((logits[name] - unfused).norm() / unfused.norm())
        if not error <= TOLERANCE:
            raise SystemExit(f"{name}: the logits are off by {error:.2g}")
        samples = milliseconds(replay)
        time = times[name] = statistics.median(samples)
        row = f"{name:18}{time:10.2f}{(max(samples) - min(samples)) / time:8.1%}{1000 * options.batch / time:10.0f}"
        print(f"{row}{times['bf16'] / time:11.2f}{times.get('bf16, fused', float('nan')) / time:18.2f}{error:7.3f}")
        if options.profile:
            print_kernels(replay)


if __name__ == "__main__":
    main()
