"""A real model and real text, and a few of the model's layers with the inputs that they get on that text.

`python tests/python/real_model.py FILE` saves those layers. On a machine without the network, the tests read them from
the file that OCTAD_REAL_LAYERS names.
"""

import sys
from pathlib import Path

import torch

import octad

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The input of that down projection has outliers thousands of times its typical value.
LAYERS = ["0.self_attn.q_proj", "11.mlp.down_proj", "15.mlp.up_proj", "20.self_attn.o_proj", "29.self_attn.k_proj"]


def text_ids(count: int) -> torch.Tensor:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(NAME)((Path(__file__).parent / "data" / "alice.txt").read_text())["input_ids"]
    assert len(ids) >= count
    return torch.tensor(ids[:count])


@torch.no_grad()
def record_layers() -> dict[str, torch.Tensor]:
    """`LAYER.weight` and `LAYER.input`, in bfloat16."""
    model = octad.load(NAME, device="cpu").float()
    names = {model.get_submodule(f"model.layers.{name}"): name for name in LAYERS}
    tensors = {}

    def record(layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        tensors[f"{names[layer]}.weight"] = layer.weight.bfloat16()
        tensors[f"{names[layer]}.input"] = inputs[0][0].bfloat16()

    for layer in names:
        layer.register_forward_pre_hook(record)
    model(text_ids(260)[None])
    return tensors


if __name__ == "__main__":
    from safetensors.torch import save_file

    save_file(record_layers(), sys.argv[1])
