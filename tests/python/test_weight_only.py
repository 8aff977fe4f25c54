"""Weight-only products of every format against float64, through layers and through `matmul`."""

import itertools

import pytest
import torch

import octad
import operands
import reference
import weight_operands
from octad.nn import Linear
from reference import FLOATS, WEIGHT_SCHEMES, assert_same_bits

TUNED = ["uint4:1x128", "int8:row", "e4m3:128x128", "mxfp8", "mxfp4", "nvfp4"]
OTHERS = ["int4:1x32", "uint4:1x64", "uint4:row", "uint8:1x128", "int8:1x32", "e4m3:tensor", "int2:1x16", "uint2:1x64"]
OTHERS += ["int3:1x256", "uint3:5x24", "uint8:tensor", "e2m1:1x48", "uint4:1x200:e8m0", "e4m3:64x64", "int8:16x32"]

each_tuned = pytest.mark.parametrize("format", TUNED)


def assert_product(backend, y, x, w, bias=None):
    assert (y.dtype, y.device) == (x.dtype, backend.device)
    exact = (x.cpu(), weight_operands.values(w), None if bias is None else bias.cpu())
    reference.assert_within_bound(y.cpu(), *exact, c=backend.weight_only_factor(x.dtype))


def check(backend, w, m, dtype=torch.bfloat16):
    n, k = w.shape
    x = operands.floats(m, k, device=backend.device, dtype=dtype)
    bias = operands.floats(n, device=backend.device) if (m + n + k) % 3 else None
    assert_product(backend, Linear(w, bias)(x), x, w, bias)
    assert_product(backend, octad.matmul(x, w, bias), x, w, bias)


@pytest.mark.parametrize("format", [*TUNED, *OTHERS])
def test_shapes_around_tile_edges(backend, format):
    shapes = [(0, 16, 128), (3, 0, 16), (3, 5, 0), (1, 1, 1), (1, 136, 1040), (8, 63, 129), (17, 129, 272)]
    shapes += [(32, 64, 128), (5, 17, 15), (65, 17, 127), (130, 40, 576)]
    for (m, n, k), dtype, scale_dtype in zip(shapes, itertools.cycle([*FLOATS, FLOATS[0]]), itertools.cycle(FLOATS)):
        check(backend, weight_operands.random(n, k, format, backend.device, scale_dtype=scale_dtype), m, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("format", ["uint4:1x128", "uint4:1x32", "uint2:row"])
def test_a_code_or_zero_point_out_of_range_spoils_only_its_row(backend, format, dtype):
    w = weight_operands.random(32, 256, format, backend.device)
    x = operands.floats(3, 256, device=backend.device, dtype=dtype)
    expected = octad.matmul(x, w)
    w.zeros[[1, 10]] = w.codes[[4, 29]] = 255
    others = [row for row in range(32) if row not in (1, 10, 4, 29)]
    assert_same_bits(octad.matmul(x, w)[:, others], expected[:, others])


@each_tuned
def test_sizes_that_split_across_cores(fast_backend, format):
    for m, n, k in [(1, 1056, 1040), (16, 72, 7168), (200, 264, 512)]:
        check(fast_backend, weight_operands.random(n, k, format, fast_backend.device), m)


@each_tuned
def test_relative_error_is_that_of_rounded_weights(fast_backend, format):
    x = operands.floats(64, 1024, device=fast_backend.device)
    w = weight_operands.random(256, 1024, format, fast_backend.device)
    exact = x.cpu().double() @ weight_operands.values(w).T
    assert reference.relative_l2(Linear(w)(x).cpu(), exact) <= reference.MAX_RELATIVE_L2_ROUNDED


@pytest.mark.parametrize("format", ["uint4:1x128", "int4:1x32", "uint8:1x64", "int8:1x128", "uint3:1x50", "nvfp4"])
def test_act_order_whole_and_in_shards(backend, format):
    w = weight_operands.random(40, 512, format, backend.device, act_order=True)
    for part, m, dtype in zip((w, w.narrow(1, 100, 5), w.narrow(1, 256, 256)), (1, 3, 40), FLOATS, strict=True):
        check(backend, part, m, dtype)


@pytest.mark.parametrize("format", [*TUNED, "uint3:5x24", "uint8:1x256", "int8:32x64"])
def test_a_shard_may_start_and_end_anywhere(backend, format):
    w = weight_operands.random(150, 700, format, backend.device)
    for row, rows, col, cols in [(0, 24, 96, 300), (121, 20, 37, 650), (3, 9, 131, 7), (64, 70, 0, 200)]:
        part = w.narrow(0, row, rows).narrow(1, col - col // 2, cols + col // 2).narrow(1, col // 2, cols)
        assert weight_operands.values(part).equal(weight_operands.values(w)[row : row + rows, col : col + cols])
        check(backend, part, 5)


def test_any_rank_and_strides(backend):
    w = weight_operands.random(24, 144, "uint4:1x32", backend.device)
    parts = (operands.embedded(each, offset=1, row_gap=3, step=2) for each in (w.codes, w.scales, w.zeros))
    layer = Linear(octad.QTensor.from_codes(next(parts), next(parts), w.format, next(parts)))
    x = operands.floats(4, 6, 144, device=backend.device)
    for view in (x[0, 0], x, x[:, :5], x[:, :0], x[0].T.contiguous().T, operands.embedded(x[0], offset=1, row_gap=3)):
        assert_product(backend, layer(view), view, w)


@pytest.mark.parametrize("layout", ["tma", "packed", "swizzled"])
def test_scales_in_any_layout(backend, layout):
    w = weight_operands.random(130, 200, "mxfp4", backend.device)
    x = operands.floats(3, 200, device=backend.device)
    assert_same_bits(Linear(w.to(scale_layout=layout))(x), Linear(w)(x))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_activations_without_arithmetic_stay_as_they_are(backend, format):
    w, x = weight_operands.random(24, 96, format, backend.device), operands.floats(3, 96, device=backend.device)
    assert_same_bits(Linear(w, None, format)(x), Linear(w)(x))


@pytest.mark.parametrize("scheme", WEIGHT_SCHEMES)
def test_from_float_follows_the_scheme(backend, scheme):
    linear = torch.nn.Linear(272, 136, device=backend.device, dtype=torch.bfloat16)
    layer, x = Linear.from_float(linear, scheme), operands.floats(2, 5, 272, device=backend.device)
    assert_product(backend, layer(x), x, octad.quantize(linear.weight, WEIGHT_SCHEMES[scheme]), linear.bias)
    for tokens in (1, 4096):
        assert octad.explain(layer, tokens).startswith(backend.name)


def test_codes_of_one_byte_without_fp8_arithmetic(backend):
    w = operands.from_numbers(torch.ones(128, 128, device=backend.device), 0.5)
    layer = Linear(w)
    assert layer(torch.ones(2, 128, dtype=torch.bfloat16, device=backend.device)).tolist() == [[64] * 128] * 2
    assert layer._packed.nbytes <= 1.1 * 128 * 128


def test_an_int4_shard_that_cuts_a_group(backend):
    w = weight_operands.constant(64, 384, torch.tensor([1.0, 2.0, 4.0], device=backend.device))
    x = torch.ones(1, 96, dtype=torch.bfloat16, device=backend.device)
    for rank, expected in enumerate([96, 160, 256, 384]):
        assert Linear(w.narrow(1, 96 * rank, 96))(x).tolist() == [[expected] * 64]
    check(backend, weight_operands.random(16, 2 * 7392, "uint4:1x128", backend.device).narrow(1, 7392, 7392), 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_act_order_across_ranks(backend, dtype):
    scales, index = torch.tensor([1, 4], device=backend.device).half(), torch.arange(256, device=backend.device) % 2
    w, x = weight_operands.constant(64, 256, scales, group_index=index), scales.new_ones(1, 128, dtype=dtype)
    for rank in range(2):
        assert Linear(w.narrow(1, 128 * rank, 128))(x).tolist() == [[320] * 64]


@each_tuned
@pytest.mark.usefixtures("batch_invariant")
def test_bits_repeat_and_do_not_depend_on_the_batch(fast_backend, format):
    layer = Linear(weight_operands.random(136, 1040, format, fast_backend.device))
    x = operands.floats(2048, 1040, device=fast_backend.device)
    whole = layer(x)
    for _ in range(19):
        assert_same_bits(layer(x), whole)
    for rows in (slice(7, 8), slice(32), slice(1, 34), torch.randperm(2048)):
        assert_same_bits(layer(x[rows]), whole[rows])


@pytest.mark.parametrize(("format", "act_order"), [("uint4:1x128", False), ("uint4:1x128", True), ("nvfp4", False)])
def test_a_graph_sees_new_inputs_and_weights(gpu_backend, format, act_order):
    first, second = (weight_operands.random(256, 256, format, gpu_backend.device, act_order=act_order) for _ in "ab")
    layer, x = Linear(first), operands.floats(4, 256, device=gpu_backend.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
        unpacked = y if act_order else octad.matmul(x, second)
    x.copy_(operands.floats(4, 256, device=gpu_backend.device))
    layer.load(second)
    graph.replay()
    assert_same_bits(y, Linear(second)(x))
    assert_same_bits(unpacked, y)


def test_everything_traces_as_one_graph(device):
    w = weight_operands.random(24, 256, "uint4:1x128", device, act_order=True)
    shard, layer = weight_operands.random(24, 300, "nvfp4", device).narrow(1, 7, 256), Linear(w)

    def run(x, floats):
        fresh = octad.quantize(floats, "uint4:1x64", clip=True)
        return layer(x), octad.matmul(x, w), octad.matmul(x, shard), octad.matmul(x, fresh), shard.dequantize()

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (3, 5):
        inputs = operands.floats(m, 256, device=device), operands.floats(8, 256, device=device)
        for actual, expected in zip(compiled(*inputs), run(*inputs), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("format", ["e4m3:row", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_nan_code_or_scale_spoils_its_own_row_alone(backend, format, dtype):
    w = weight_operands.random(40, 300, format, scale_dtype=torch.float32)
    codes, scales = w.codes.view(torch.uint8).clone(), w.scales.clone()
    spoiled = [3, 21]
    scales[3, -1] = 255 if scales.dtype == torch.uint8 else torch.nan
    if w.format.element == "e4m3":
        codes[21, 130] = 0xFF
    else:
        scales[21, 0] = 255
    x = operands.floats(5, 300, device=backend.device, dtype=dtype)
    layer = Linear(octad.QTensor.from_codes(codes.view(w.codes.dtype), scales, format).to(backend.device))
    y = layer(x).cpu()
    assert y.isnan().tolist() == [[row in spoiled for row in range(40)]] * 5
    # Clean weights in the same buffer leave no trace of them.
    layer.load(w)
    assert_product(backend, layer(x), x, w)


@pytest.mark.parametrize(
    "format", ["uint4:1x128", "int4:1x32", "uint8:1x64", "e4m3:1x128", "e4m3:64x64", "mxfp8", "mxfp4"]
)
def test_float16_activations_meet_scales_that_float16_cannot_hold(backend, format):
    w = weight_operands.random(320, 272, format, scale_dtype=torch.float32)
    exponents = torch.tensor([-90, -22, 0, 14, 90]).repeat(64)[: w.scales.shape[0], None]
    scales = (w.scales + exponents).byte() if w.scales.dtype == torch.uint8 else w.scales * 2.0**exponents
    w = octad.QTensor.from_codes(w.codes, scales, format, w.zeros)
    layer = Linear(w.to(backend.device))
    assert_same_bits(layer._unpack(), w)
    for m in (3, 130):
        x = operands.floats(m, 272, device=backend.device, dtype=torch.float16)
        y = octad.matmul(x, w.to(backend.device), out_dtype=torch.float32)
        reference.assert_within_bound(y.cpu(), x.cpu(), weight_operands.values(w), c=reference.ROUNDED_WEIGHTS)


@pytest.mark.parametrize("format", ["uint4:1x128", "int4:1x32", "uint8:1x64", "e4m3:1x128", "mxfp8", "mxfp4"])
def test_bfloat16_activations_meet_weights_near_the_end_of_its_range(backend, format):
    w = weight_operands.random(48, 272, format, scale_dtype=torch.float32)
    exponents = torch.tensor([125, 0, 118, 123]).repeat(12)[:, None]
    scales = (w.scales + exponents).byte() if w.scales.dtype == torch.uint8 else w.scales * 2.0**exponents
    w = octad.QTensor.from_codes(w.codes, scales, format, w.zeros).to(backend.device)
    for m in (3, 130):
        x = operands.floats(m, 272, device=backend.device) * 2.0**-30
        assert_product(backend, Linear(w)(x), x, w)


@pytest.mark.parametrize("format", ["int8:row", "uint4:row", "e4m3:row", "int8:1x128"])
def test_a_row_may_hold_nothing_but_huge_weights(backend, format):
    w = octad.quantize(torch.full((16, 128), 2e38), format).to(backend.device)
    for m in (3, 130):
        x = operands.floats(m, 128, device=backend.device) * 2.0**-30
        assert_product(backend, Linear(w)(x), x, w)


@pytest.mark.parametrize("format", ["uint4:1x32", "int8:1x32", "e4m3:1x32"])
@pytest.mark.parametrize("exponent", [-14, 17])
def test_a_float16_layer_whose_activations_make_up_for_its_scales(backend, format, exponent):
    w = weight_operands.random(24, 96, format, scale_dtype=torch.float32)
    w = octad.QTensor.from_codes(w.codes, w.scales * 2.0**exponent, format, w.zeros).to(backend.device)
    x = operands.floats(3, 96, device=backend.device, dtype=torch.float16) * 2.0 ** (10 if exponent < 0 else -10)
    assert_product(backend, Linear(w)(x), x, w)


@pytest.mark.parametrize("format", ["uint4:1x32", "int8:1x32", "e4m3:1x32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_scale_of_a_group_without_columns_is_kept_and_never_used(backend, format, dtype):
    clean = weight_operands.random(20, 192, format, scale_dtype=torch.float32, act_order=True)
    last = clean.scales.shape[1] - 1
    index = clean.group_index.where((clean.group_index != 2) & (clean.group_index != last), 1)
    scales = clean.scales.clone()
    if scales.element_size() == 1:
        strange = torch.tensor([255, 254, 0, 127] if format == "mxfp4" else [127, 126, 1, 0]).byte().view(scales.dtype)
    else:
        strange = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38])
    scales[:4, 2] = scales[16:, last] = strange
    parts = {"group_index": index, "global_scale": clean.global_scale}
    w = octad.QTensor.from_codes(clean.codes, scales, format, clean.zeros, **parts).to(backend.device)
    x, layer = operands.floats(3, 192, device=backend.device, dtype=dtype), Linear(w)
    assert_product(backend, layer(x), x, w)
    assert_product(backend, octad.matmul(x, w), x, w)
    assert_same_bits(layer._unpack(), w)
