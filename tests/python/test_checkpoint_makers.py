"""Checkpoints that the formats' own makers write dequantize to the values that those makers read from them."""

from importlib.util import find_spec

import pytest
import torch

import makers
import tiny_models
from octad.checkpoint._checkpoint import Checkpoint

pytestmark = pytest.mark.slow

# No downloads and no compiling. gptqmodel does not start with the one worker that it gives a machine of two cores.
QUIET_SETTINGS = {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1", "GPTQMODEL_CPU_WORKERS": "2"}


@pytest.fixture(scope="module")
def float_model(tmp_path_factory):
    import transformers

    folder = tiny_models.save(tmp_path_factory.mktemp("float"), "llama")
    config = transformers.LlamaConfig(vocab_size=len(tiny_models.VOCABULARY), num_key_value_heads=2, **makers.SIZES)
    transformers.LlamaForCausalLM(config).half().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="<unknown>").save_pretrained(folder)
    return folder


@pytest.mark.parametrize("package", makers.EXPORTS)
def test_a_maker_s_checkpoints_read_to_its_values(package, float_model, python, tmp_path):
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    result = python(makers.__file__, package, str(float_model), str(tmp_path), **QUIET_SETTINGS)
    assert result.returncode == 0, result.stderr[-4000:]
    for export in makers.EXPORTS[package]:
        checkpoint, values = Checkpoint(tmp_path / export), torch.load(tmp_path / export / makers.VALUES_FILE)
        assert set(checkpoint.layers) == set(values), export
        assert len(values) >= 6, export
        for name in checkpoint.plain:
            assert checkpoint.config.scheme_for(name.removesuffix(".weight")) is None, (export, name)
        for path, layer in checkpoint.layers.items():
            assert layer.scheme == checkpoint.config.scheme_for(path), (export, path)
            ours, theirs = layer.read().weight.dequantize(values[path].dtype), values[path]
            # The maker divides by nvfp4's global scale, and rounds to bfloat16 on the way.
            tolerance = 2**-7 if layer.scheme.weights == "nvfp4" else 0
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=0, msg=lambda text: f"{export}: {text}")  # noqa: B023
