"""Each format's own reader loads what `octad quantize` writes, and finds the values that octad does."""

import functools
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import float_models
import makers_reading
from float_models import convert, parameters_in, tensors_in

pytestmark = pytest.mark.slow

_COMPRESSED = ["fp8", "fp8-tensor", "int8", "fp8-weights", "int8-weights", "int4", "mxfp4", "nvfp4"]
_ANOTHER_FORMAT = ["fp8-block --format compressed-tensors", "mxfp8 --format compressed-tensors"]
_WORDS = [
    f"int4 --format {name}{more}"
    for name in ("gptq", "awq")
    for more in ("", " --symmetric --group-size 32 --skip down_proj")
]

# For each reader, architectures and options.
CASES = {
    "transformers": [
        *(f"{model} {scheme}" for model in ("qwen2", "qwen3_moe", "mixtral") for scheme in ("fp8-block", "mxfp8")),
        "qwen2 fp8-block --group-size 64 --skip q_proj",
        "gpt_oss mxfp4",
    ],
    "compressed_tensors": [
        *(f"qwen2 {options}" for options in [*_COMPRESSED, *_ANOTHER_FORMAT, "int4 --group-size 32 --skip o_proj"]),
        *(f"qwen3_moe {options}" for options in _COMPRESSED if options not in ("int8", "nvfp4")),
        "mixtral fp8",
    ],
    "compressors": ["qwen3_moe int8", "qwen3_moe nvfp4", "mixtral int4 --zero-points"],
    "auto_round": ["qwen2 int4 --format gptq --symmetric", *(f"qwen2 {options}" for options in _WORDS[1:])],
    "gptqmodel": [
        "qwen3_moe int4 --format gptq",
        *(f"llama {options}" for options in _WORDS),
        "gpt2 int4 --format gptq",
    ],
}


@pytest.mark.parametrize("reader", CASES)
def test_the_reader_finds_our_values(python, tiny_llama, tmp_path, reader):
    package = "compressed_tensors" if reader == "compressors" else reader
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")

    import transformers

    # gptqmodel insists on a padding token.
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama, pad_token="<unknown>", eos_token="<user>")

    @functools.cache
    def source(architecture):
        folder = float_models.save(tmp_path / architecture, architecture)
        tokenizer.save_pretrained(folder)
        return folder

    folders = {}
    for place, case in enumerate(CASES[reader]):
        architecture, *options = case.split()
        folders[case] = convert("quantize", source(architecture), tmp_path / str(place), "--scheme", *options)
    program = str(Path(makers_reading.__file__).resolve())
    process = python(
        program,
        reader,
        *map(str, folders.values()),
        CUDA_VISIBLE_DEVICES="",
        HF_HUB_OFFLINE="1",
        GPTQMODEL_CPU_WORKERS="2",
        TORCHDYNAMO_DISABLE="1",
    )
    assert process.returncode == 0, process.stderr

    problems = []
    for case, folder in folders.items():
        theirs = torch.load(folder / makers_reading.VALUES_FILE)
        if isinstance(theirs, str):
            problems.append(f"{case}: {theirs[:3000]}")
            continue
        plain = convert("dequantize", folder, folder.with_suffix(".plain"))
        # These two readers keep each expert as a layer of its own.
        for name, ours in (tensors_in if reader in ("compressors", "gptqmodel") else parameters_in)(plain).items():
            is_conv1d = case.startswith("gpt2") and ".c_" in name and name.endswith("weight")
            # Either side rounds to 16 bits, and not always to the same type or only once.
            expected = (ours.T if is_conv1d else ours).float()
            if name not in theirs or not torch.allclose(theirs[name].float(), expected, rtol=2**-7, atol=1e-6):
                problems.append(f"{case}: {name} differs")
    assert not problems, "\n".join(problems)
