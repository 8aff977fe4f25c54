import pickle

import pytest
import torch

import octad
import operands
import reference
import weight_operands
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
        ("int8:row", 1, 37, 100),
        ("int8:row", 2, 37, 100),
        ("e4m3:tensor", 0, 1, 1),
        ("e4m3:tensor", -2, 37, 0),
        ("mxfp8", 2, 96, 50),
        ("mxfp8", 2, 99, 50),
        (BLOCKS, 1, 37, 100),
        (BLOCKS, 2, 200, 0),
    ],
)
def test_narrow_is_a_view_of_the_same_values(format, dim, start, length):
    q = octad.quantize(operands.floats(2, 300, 400, device="cpu"), format)
    part = q.narrow(dim, start, length)
    assert part.codes.untyped_storage().data_ptr() == q.codes.untyped_storage().data_ptr()
    assert_same_bits(part.dequantize(), reference.values(q).float().narrow(dim, start, length))


@pytest.mark.parametrize("format", ["nvfp4", "uint4:16x48", "uint8:tensor"])
def test_narrow_cuts_every_part_of_a_stack(device, format):
    q = octad.quantize(operands.floats(3, 40, 100, device=device), format)
    part = q.narrow(0, 1, 2).narrow(1, 21, 15).narrow(2, 50, 49)
    assert_same_bits(part.dequantize(), q.dequantize()[1:, 21:36, 50:99])
    assert part.dequantize().cpu().double().allclose(weight_operands.values(part), rtol=2**-22, atol=0)


@pytest.mark.parametrize("element", ["e4m3", "int8"])
def test_8_bit_shards_on_both_sides_of_a_product(backend, element):
    a, w = (
        operands.weights(200, 400, device=backend.device, format=f"{element}:128x128")
        .narrow(0, row, 70)
        .narrow(1, col, 200)
        for row, col in ((96, 48), (101, 160))
    )
    exact = (weight_operands.values(each) for each in (a, w))
    reference.assert_within_bound(octad.matmul(a, w).cpu(), *exact, c=reference.FP8_TENSOR_CORES)
    state = octad.nn.Linear(w, None, f"{element}:row").state_dict()
    assert_same_bits(state["weight_scale_inv"], w.scales)
    assert_same_bits(w.to(format=f"{element}:8x64").dequantize(), w.dequantize())


def test_narrow_keeps_a_shared_scale():
    q = octad.QTensor.from_codes(torch.ones(3, 2, 4, dtype=torch.int8), torch.tensor(0.5), "int8:tensor")
    assert_same_bits(q.narrow(0, 1, 2).dequantize(), torch.full((2, 2, 4), 0.5))


def test_a_pickle_keeps_the_layout_and_may_lack_one():
    q = octad.quantize(torch.randn(5, 64), "int8:1x32", scale_layout="expert", offsets=torch.tensor([0, 2, 5]))
    assert_same_bits(pickle.loads(pickle.dumps(q)).dequantize(), q.dequantize())
    plain = octad.quantize(torch.randn(5, 64), GROUPS)
    bare = object.__new__(octad.QTensor)
    vars(bare).update(_codes=plain.codes, _scales=plain.scales, _format=plain.format)
    assert_same_bits(bare.dequantize(), plain.dequantize())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("finer", [False, True])
def test_a_shard_may_start_inside_a_block(backend, way, finer):
    scales = torch.tensor([[1.0, 2.0, 4.0]], device=backend.device)
    x = torch.ones(1, 192, dtype=torch.bfloat16, device=backend.device)
    tall = operands.from_numbers(torch.ones(384, 128, device=backend.device), scales.T)
    wide = operands.from_numbers(torch.ones(128, 384, device=backend.device), scales)
    if finer:
        tall, wide = tall.to(format="e4m3:64x128"), wide.to(format="e4m3:128x64")
    assert multiply(way, x[:, :128], tall.narrow(0, 0, 192)).tolist() == [[128] * 128 + [256] * 64]
    assert multiply(way, x[:, :128], tall.narrow(0, 192, 192)).tolist() == [[256] * 64 + [512] * 128]
    assert multiply(way, x, wide.narrow(1, 0, 192)).tolist() == [[256] * 128]
    assert multiply(way, x, wide.narrow(1, 192, 192)).tolist() == [[640] * 128]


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
