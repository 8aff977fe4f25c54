"""Weights of every format on their way into and out of layers and checkpoints."""

import copy
import pickle

import pytest
import torch

import octad
import operands
import weight_operands
from octad import QTensor
from octad.nn import Linear
from reference import assert_same_bits

N, K = 40, 384
INT_KEYS = ["weight_packed", "weight_scale", "weight_shape"]
KEYS = {
    "uint4:1x128": [*INT_KEYS, "weight_zero_point"],
    "uint8:row": [*INT_KEYS, "weight_zero_point"],
    "uint3:5x24": [*INT_KEYS, "weight_zero_point"],
    "int4:1x32": INT_KEYS,
    "int2:tensor": INT_KEYS,
    "int8:1x64": ["weight", "weight_scale_inv"],
    "mxfp8": ["weight", "weight_scale_inv"],
    "mxfp4": ["weight_packed", "weight_scale"],
    "nvfp4": ["weight_packed", "weight_scale", "weight_global_scale"],
}


def assert_same_parts(actual, expected):
    assert_same_bits(actual, expected)
    assert actual.origin == expected.origin
    for name in ("zeros", "group_index", "global_scale"):
        if getattr(expected, name) is None:
            assert getattr(actual, name) is None
        else:
            assert_same_bits(getattr(actual, name), getattr(expected, name))


def words(*values, shape):
    return torch.tensor(values).int().expand(shape).contiguous()


@pytest.mark.parametrize("format", KEYS)
def test_dequantizing_is_exact_but_for_float32(backend, format):
    w = weight_operands.random(N, K, format, backend.device)
    for part in (w, w.narrow(0, 3, 20).narrow(1, 37, 300)):
        assert part.dequantize().cpu().double().allclose(weight_operands.values(part), rtol=2**-22, atol=0)


@pytest.mark.parametrize("format", KEYS)
def test_quantizing_is_near_and_clipping_is_nearer(backend, format):
    x = operands.floats(2, 10, 300, device=backend.device, dtype=torch.float32)
    plain, clipped = octad.quantize(x, format), octad.quantize(x, format, clip=True)
    errors = [(weight_operands.values(q) - x.cpu()).norm() / x.cpu().norm() for q in (plain, clipped)]
    assert errors[1] <= errors[0] < {2: 1, 3: 0.3, 4: 0.15, 8: 0.04}[plain.format.bits]
    assert errors[1] < errors[0] or plain.format.bits == 8
    assert_same_parts(octad.quantize(x, format, clip=True, out=plain), clipped)


def test_zero_points_follow_the_rule(backend):
    q = octad.quantize(torch.tensor([[-1.0, 0.2, 6.5], [1.0, 2.0, 7.5]], device=backend.device), "uint4:row")
    assert (q.codes.tolist(), q.scales.tolist()) == ([[0, 2, 15], [2, 4, 15]], [[0.5], [0.5]])
    assert q.zeros.tolist() == [[2], [0]]


@pytest.mark.parametrize(("format", "act_order"), [*((format, False) for format in KEYS), ("uint4:1x128", True)])
@pytest.mark.parametrize("cut", [0, 37])
def test_a_layer_loses_nothing(device, format, act_order, cut):
    w, other = (
        weight_operands.random(N, K, format, device, act_order=act_order).narrow(1, cut, K - cut) for _ in range(2)
    )
    source, target, x = Linear(w), Linear(other), operands.floats(3, K - cut, device=device)
    state, address = source.state_dict(), target._packed.data_ptr()
    assert list(state) == KEYS[format] + ["weight_g_idx"] * act_order
    target.load_state_dict({key: tensor.cpu() for key, tensor in state.items()})
    assert target._packed.data_ptr() == address
    blank = copy.deepcopy(target).to("meta").to_empty(device=device)
    blank.load_state_dict(state)
    for layer in (target, blank, pickle.loads(pickle.dumps(source)), Linear(w.to("cpu")).to(device).half()):
        assert_same_parts(layer._unpack(), w)
        assert_same_bits(layer(x), source(x))


@pytest.mark.parametrize("format", ["e4m3:64x64", "int8:16x32"])
@pytest.mark.parametrize("row", [0, 16, 21])
def test_tall_blocks_lose_nothing(device, format, row):
    w = weight_operands.random(150, K, format, device, scale_dtype=torch.float32).narrow(0, row, 117)
    assert_same_parts(Linear(w)._unpack(), w)


@pytest.mark.parametrize(
    "format",
    ["uint4:1x128", "uint8:1x32", "int4:row", "e4m3:128x128", "e4m3:64x64", "int8:32x32", "mxfp8", "mxfp4", "nvfp4"],
)
def test_a_layer_is_hardly_larger_than_its_weights(device, format):
    w = weight_operands.random(512, 1024, format, device, act_order=format == "uint4:1x128")
    size = w.codes.numel() * w.format.bits // 8 + w.scales.nbytes + (0 if w.zeros is None else w.zeros.nbytes)
    assert Linear(w)._packed.nbytes <= 1.05 * size


@pytest.mark.parametrize(
    ("format", "part", "value", "expected"),
    [
        ("uint4:1x128", "codes", 16, "0 to 15"),
        ("int3:1x128", "codes", -5, "-4 to 3"),
        ("mxfp4", "codes", 16, "0 to 15"),
        ("uint2:1x128", "zeros", 4, "0 to 3"),
        ("uint8:1x128", "group_index", 3, "0 to 2"),
        ("int4:1x128", "group_index", -1, "0 to 2"),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(backend, format, part, value, expected):
    w = weight_operands.random(N, K, format, backend.device, act_order=part == "group_index")
    layer, x = Linear(w), operands.floats(1, K, device=backend.device)
    before, place = layer(x), [7, 2][-getattr(w, part).dim() :]
    getattr(w, part)[tuple(place)] = value
    for operation, call in (("Linear", Linear), ("load", layer.load)):
        with pytest.raises(ValueError, match="expected") as refusal:
            call(w)
        assert (
            str(refusal.value) == f"{operation}: weight.{part}: expected values from {expected}, got {value} at {place}"
        )
    assert_same_bits(layer(x), before)


def test_weights_that_do_not_fit_a_layer_are_refused():
    w, shuffled = (weight_operands.random(N, K, "int4:1x128", act_order=each) for each in (False, True))
    lopsided = QTensor.from_codes(w.codes, w.scales, w.format, group_index=torch.zeros(K, dtype=torch.int32))
    for first, second, message in [
        (w, shuffled, "weight.group_index: expected none"),
        (shuffled, lopsided, "group_index: expected groups that fit 384 columns"),
        (w, w.to(scale_dtype=torch.float32), "weight.scales: expected dtype float16, got float32"),
        (w.narrow(1, 0, 200), w.narrow(1, 8, 200), r"weight.origin: expected \(0, 0\), got \(0, 8\)"),
    ]:
        layer = Linear(first)
        with pytest.raises(ValueError, match=message):
            layer.load(second)
        assert_same_parts(layer._unpack(), first)
    with pytest.raises(RuntimeError, match="group_index: expected none"):
        Linear(w).load_state_dict(Linear(shuffled).state_dict(), strict=False)


@pytest.mark.parametrize(
    ("layout", "format", "bits"),
    [
        *(
            (layout, "uint{}:1x32", bits)
            for layout in ("gptq", "gptq_v2", "compressed-tensors")
            for bits in (2, 3, 4, 8)
        ),
        *((layout, "int{}:1x128", 4) for layout in ("gptq", "awq", "compressed-tensors")),
        ("awq", "uint{}:1x64", 4),
        ("gptq", "int{}:row", 8),
        ("compressed-tensors", "mxfp{}", 4),
        ("compressed-tensors", "e4m3:128x128", 8),
    ],
)
def test_checkpoint_layouts_lose_nothing(device, layout, format, bits):
    w = weight_operands.random(N, K, format.format(bits), device, act_order=format == "uint{}:1x32")
    assert_same_parts(QTensor.from_checkpoint(w.to_checkpoint(layout), w.format, layout), w)


def assert_means(tensors, format, layout, expected):
    q = QTensor.from_checkpoint(tensors, format, layout)
    assert q.dequantize().tolist() == expected
    written = q.to_checkpoint(layout)
    assert all(written[key].tolist() == tensor.tolist() for key, tensor in tensors.items())


@pytest.mark.parametrize(("layout", "zeros"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888)])
@pytest.mark.parametrize("format", ["uint4:1x128", "int4:1x128"])
def test_gptq_words(backend, layout, zeros, format):
    tensors = {"qweight": words(0xF7654321, shape=(1, 8)), "qzeros": words(zeros, shape=(1, 1))}
    row = [-3.5, -3, -2.5, -2, -1.5, -1, -0.5, 3.5]
    assert_means(tensors | {"scales": torch.full((1, 8), 0.5).half()}, format, layout, [row] * 8)

    tensors = {"qweight": words(0x99999999, shape=(16, 64)), "qzeros": words(zeros, shape=(1, 8))}
    tensors |= {"scales": torch.full((1, 64), 0.5).half(), "g_idx": torch.zeros(128, dtype=torch.int32)}
    w = QTensor.from_checkpoint({key: tensor.to(backend.device) for key, tensor in tensors.items()}, format, layout)
    assert w.group_index is None
    assert Linear(w)(w.scales.new_ones(1, 128)).tolist() == [[64] * 64]


def test_a_gptq_zero_point_of_0_borrows_from_the_next():
    tensors = {"qweight": words(0, shape=(1, 8)), "qzeros": words(0x777776F7, shape=(1, 1)), "scales": torch.ones(1, 8)}
    assert_means(tensors, "uint4:row", "gptq", [[-zero] * 8 for zero in (8, 0, 8, 8, 8, 8, 8, 8)])
    with pytest.raises(ValueError, match="qzeros: expected zero points of 8 for int4:row in the layout gptq"):
        QTensor.from_checkpoint(tensors, "int4:row", "gptq")


def test_awq_words():
    tensors = {"qweight": words(0xF6427531, shape=(1, 1)), "qzeros": words(0x98878888, shape=(1, 1))}
    column = [-3.5, -2.5, -2.5, -2, -1.5, -1, -0.5, 3]
    assert_means(tensors | {"scales": torch.full((1, 8), 0.5)}, "uint4:1x128", "awq", [[value] for value in column])


def test_compressed_tensors_words():
    layout, half = "compressed-tensors", torch.tensor([[0.5]])
    tensors = {"weight_packed": words(0xFCBA9870, shape=(1, 1)), "weight_scale": half}
    assert_means(tensors, "int4:1x128", layout, [[-4, -0.5, 0, 0.5, 1, 1.5, 2, 3.5]])
    tensors = {"weight_packed": words(0xFF807F00, shape=(1, 1)), "weight_scale": half}
    assert QTensor.from_checkpoint(tensors, "int8:row", layout).codes.tolist() == [[-128, -1, 0, 127]]

    tensors = {"weight_packed": torch.tensor([[0xB1, 0xE7]]).byte(), "weight_scale": torch.tensor([[125]]).byte()}
    assert_means(tensors, "mxfp4", layout, [[0.125, -0.375, 1.5, -1]])
    tensors |= {"weight_scale": half.to(torch.float8_e4m3fn), "weight_global_scale": torch.tensor([2.0])}
    assert_means(tensors, "nvfp4", layout, [[0.125, -0.375, 1.5, -1]])
