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


@pytest.fixture(autouse=True)
def _needs_room(gpu):
    if torch.cuda.get_device_properties(gpu).total_memory < 16e9:
        pytest.skip("needs 16 GB of GPU memory")
    yield
    torch.cuda.empty_cache()


each_element = pytest.mark.parametrize("format", [BLOCKS, "int8:row"])


def ending_in(tail, rows=ROWS):
    whole = torch.zeros(rows, tail.shape[1] * tail.element_size(), dtype=torch.uint8, device=tail.device)
    whole = whole.view(tail.dtype)
    whole[-len(tail) :] = tail
    return whole


@pytest.mark.parametrize("format", [GROUPS, BLOCKS, "int8:row", "e4m3:tensor", "mxfp8"])
def test_quantizer(gpu, format):
    tail = operands.floats(128, COLS, device=gpu)
    expected = reference.quantize(tail, format)
    q = octad.quantize(ending_in(tail), format)
    assert_same_bits(q.narrow(0, ROWS - 128, 128), expected)
    assert_same_bits(q.dequantize(torch.bfloat16)[-128:], reference.values(expected).float().bfloat16())


def test_masked_matrices_and_their_conversion(gpu):
    tail = operands.floats(128, COLS, device=gpu)
    x = ending_in(tail).view(-1, 128, COLS)
    counts = torch.zeros(len(x), dtype=torch.int32, device=gpu)
    counts[-1] = 128
    q = octad.quantize(x, GROUPS, scale_layout="tma", row_counts=counts)
    del x
    expected = reference.quantize(tail[None], GROUPS)
    assert_same_bits(q.narrow(0, -1, 1), expected)
    fnuz = q.to(format="e4m3fnuz:1x128").narrow(0, -1, 1)
    assert torch.equal(reference.values(fnuz.to("cpu")), reference.values(expected).cpu())


def test_silu_mul_quantize(gpu):
    tail = operands.floats(16, COLS, device=gpu)
    q = octad.silu_mul_quantize(ending_in(tail), GROUPS)
    assert_same_bits(q.narrow(0, -16, 16), octad.silu_mul_quantize(tail, GROUPS))


def test_rms_norm(gpu):
    tail, weight = operands.floats(16, COLS, device=gpu), torch.rand(COLS) + 0.5
    x, exact = ending_in(tail), reference.rms_norm(tail.cpu(), weight)
    q = octad.rms_norm_quantize(x, weight.to(gpu), GROUPS).narrow(0, -16, 16)
    reference.assert_nearly_same_codes(q, reference.quantize(exact.bfloat16(), GROUPS), tail.dtype)
    octad.rms_norm(x, weight.to(gpu), out=x)
    reference.assert_rounded(x[-16:], exact, exact.abs() * 2.0**-18)


def test_rotary(gpu):
    tail, table = operands.floats(16, COLS, device=gpu), octad.rotary_table(ROWS, 64, device=gpu)
    x, positions = ending_in(tail), torch.arange(ROWS, device=gpu)
    octad.rotary(positions, x, None, table, head_size=128)
    octad.rotary(positions[-16:], tail, None, table, head_size=128)
    assert_same_bits(x[-16:], tail)


@each_element
def test_activations(gpu_backend, format):
    tail = operands.floats(16, COLS, device=gpu_backend.device)
    w = operands.weights(16, COLS, device=gpu_backend.device, format=format)
    x = ending_in(tail)
    for way in WAYS:
        y = multiply(way, x, w)
        gpu_backend.assert_result(way, y[-16:], tail, w)
        assert not y[:-16].any()


@each_element
def test_output(gpu_backend, format):
    tail = operands.floats(16, 128, device=gpu_backend.device)
    w = operands.weights(COLS, 128, device=gpu_backend.device, format=format)
    for way in ("codes", "layer"):
        gpu_backend.assert_result(way, multiply(way, ending_in(tail), w)[-16:].clone(), tail, w)


@each_element
@pytest.mark.parametrize("m", [4, 130])
def test_weights(gpu_backend, format, m):
    x = operands.floats(m, COLS, device=gpu_backend.device)
    tail = operands.weights(128, COLS, device=gpu_backend.device, format=format)
    w = octad.QTensor.from_codes(ending_in(tail.codes), ending_in(tail.scales, ROWS // tail.format.block[0]), format)
    for way in WAYS:
        y = multiply(way, x, w)
        gpu_backend.assert_result(way, y[:, -128:], x, tail)
        assert not y[:, :-128].any()
    assert_same_bits(octad.nn.Linear(w).state_dict()["weight"][-128:], tail.codes)
