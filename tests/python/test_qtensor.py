import pytest
import torch

import octad
import operands
import reference
from backends import WAYS, multiply
from reference import BLOCKS, GROUPS, assert_same_bits


def test_from_codes_wraps_without_copying():
    codes, scales = torch.ones(130, 256).to(torch.float8_e4m3fn), torch.full((2, 2), 0.75)
    q = octad.QTensor.from_codes(codes, scales, BLOCKS)
    assert q.codes is codes
    assert q.scales is scales
    assert (q.zeros, q.format, q.shape) == (None, octad.Format(BLOCKS), (130, 256))
    assert_same_bits(q.dequantize(), torch.full((130, 256), 0.75))


def test_to_keeps_the_bits(device):
    q = operands.weights(130, 200, device="cpu")
    moved = q.to(device)
    assert moved.codes.device == moved.scales.device == device
    assert_same_bits(moved, q)


@pytest.mark.parametrize(
    ("format", "dim", "start", "length"),
    [
        (BLOCKS, 0, 1, 1),
        (BLOCKS, 1, 128, 172),
        (BLOCKS, -2, 0, 130),
        (BLOCKS, -1, -144, 1),
        (BLOCKS, 1, 300, 0),
        (GROUPS, 1, 37, 100),
        (GROUPS, 2, 128, 200),
    ],
)
def test_narrow_is_a_view_of_the_same_values(format, dim, start, length):
    q = octad.quantize(operands.floats(2, 300, 400, device="cpu"), format)
    part = q.narrow(dim, start, length)
    assert part.codes.untyped_storage().data_ptr() == q.codes.untyped_storage().data_ptr()
    assert_same_bits(part.dequantize(), reference.values(q).float().narrow(dim, start, length))


@pytest.mark.parametrize("way", WAYS)
def test_shards_keep_their_own_scales(backend, way):
    scales = torch.tensor([[1.0, 2.0, 4.0]], device=backend.device)
    x = torch.ones(1, 384, dtype=torch.bfloat16, device=backend.device)
    tall = operands.from_numbers(torch.ones(384, 128, device=backend.device), scales.T)
    wide = operands.from_numbers(torch.ones(128, 384, device=backend.device), scales)
    assert multiply(way, x[:, :128], tall.narrow(0, 0, 192)).tolist() == [[128] * 128 + [256] * 64]
    assert multiply(way, x[:, :128], tall.narrow(0, 128, 256)).tolist() == [[256] * 128 + [512] * 128]
    assert multiply(way, x[:, :192], wide.narrow(1, 0, 192)).tolist() == [[256] * 128]
    assert multiply(way, x[:, :256], wide.narrow(1, 128, 256)).tolist() == [[768] * 128]
