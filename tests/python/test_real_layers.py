import functools
import os

import pytest

import octad
import real_model
import reference
from backends import WAYS, activations_for, multiply
from reference import SCHEMES, assert_same_bits


@functools.cache
def real_layers(path):
    from safetensors.torch import load_file

    return load_file(path) if path else real_model.record_layers()


@pytest.mark.parametrize("name", real_model.LAYERS)
@pytest.mark.parametrize("format", SCHEMES.values())
def test_real_weights_and_activations(fast_backend, name, format):
    path, device = os.environ.get("OCTAD_REAL_LAYERS"), fast_backend.device
    if not path and device.type == "cuda":
        pytest.skip("GPU tests use no network: set OCTAD_REAL_LAYERS as real_model.py describes")
    weight, x = (real_layers(path)[f"{name}.{part}"] for part in ("weight", "input"))
    w = octad.quantize(weight.to(device), format)
    assert_same_bits(w, reference.quantize(weight, format))
    assert_same_bits(octad.quantize(x.to(device), activations_for(w)), reference.quantize(x, activations_for(w)))
    for m in (1, 16, len(x)):
        tokens = x[:m].to(device)
        for way in WAYS:
            fast_backend.assert_result(way, multiply(way, tokens, w), tokens, w)
