"""Tensors of more than 2^31 elements: zero but for their last rows, which a 32-bit offset cannot reach."""

import pytest
import torch

import octad
import operands
import reference
from backends import WAYS, multiply
from reference import BLOCKS, GROUPS, assert_same_bits

ROWS, COLS = 61696, 34816

pytestmark = pytest.mark.slow


@pytest.fixture
def roomy(gpu_backend):
    if torch.cuda.get_device_properties(gpu_backend.device).total_memory < 16e9:
        pytest.skip("needs 16 GB of GPU memory")
    yield gpu_backend
    torch.cuda.empty_cache()


def ending_in(tail, rows=ROWS):
    whole = torch.zeros(rows, tail.shape[1] * tail.element_size(), dtype=torch.uint8, device=tail.device)
    whole = whole.view(tail.dtype)
    whole[-len(tail) :] = tail
    return whole


@pytest.mark.parametrize("format", [GROUPS, BLOCKS])
def test_quantizer(roomy, format):
    tail = operands.floats(128, COLS, device=roomy.device)
    expected = reference.quantize(tail, format)
    q = octad.quantize(ending_in(tail), format)
    assert_same_bits(q.narrow(0, ROWS - 128, 128), expected)
    assert_same_bits(q.dequantize(torch.bfloat16)[-128:], reference.values(expected).float().bfloat16())


def test_activations(roomy):
    tail, w = operands.floats(16, COLS, device=roomy.device), operands.weights(16, COLS, device=roomy.device)
    x = ending_in(tail)
    for way in WAYS:
        y = multiply(way, x, w)
        roomy.assert_result(way, y[-16:], tail, w)
        assert not y[:-16].any()


def test_output(roomy):
    tail, w = operands.floats(16, 128, device=roomy.device), operands.weights(COLS, 128, device=roomy.device)
    for way in ("codes", "layer"):
        roomy.assert_result(way, multiply(way, ending_in(tail), w)[-16:].clone(), tail, w)


@pytest.mark.parametrize("m", [4, 130])
def test_weights(roomy, m):
    x, tail = operands.floats(m, COLS, device=roomy.device), operands.weights(128, COLS, device=roomy.device)
    w = octad.QTensor.from_codes(ending_in(tail.codes), ending_in(tail.scales, ROWS // 128), BLOCKS)
    for way in WAYS:
        y = multiply(way, x, w)
        roomy.assert_result(way, y[:, -128:], x, tail)
        assert not y[:, :-128].any()
    assert_same_bits(octad.nn.Linear(w).state_dict()["weight"][-128:], tail.codes)
