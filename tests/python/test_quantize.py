import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import octad
import operands
import reference
from reference import BLOCKS, FLOATS, GROUPS, assert_same_bits

# Each element and each scale type, in each kind of block: groups that vectors divide or not, rows, tiles, everything.
FORMATS = [
    GROUPS,
    BLOCKS,
    "e4m3:row",
    "e4m3:tensor",
    "mxfp8",
    "int8:row",
    "int8:1x128",
    "int8:64x64",
    "int8:tensor:e8m0",
    "e4m3fnuz:1x7",
    "e4m3fnuz:3x200:e8m0",
]
ELEMENTS = list(reference.ELEMENTS)

each_format = pytest.mark.parametrize("format", FORMATS)
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def assert_quantizes_as_the_reference(x, format):
    """The reference always runs on the CPU, so all devices are held to the same bits."""
    q = octad.quantize(x, format)
    assert q.codes.device == q.scales.device == x.device
    assert_same_bits(q, reference.quantize(x.cpu(), format))


@each_format
def test_shapes_around_the_block_edges(backend, format):
    edges = [(1, 1), (1, 127), (2, 128), (3, 129), (127, 8), (128, 256), (129, 257), (257, 576), (33, 1040)]
    for shape in [*edges, (200,), (2, 130, 130), (2, 3, 128, 16), (2, 1, 2, 1, 1, 2, 1, 1, 3, 130)]:
        for dtype in FLOATS:
            x = operands.floats(*shape, device="cpu", dtype=dtype)
            assert_quantizes_as_the_reference(x.to(backend.device), format)


@pytest.mark.parametrize("format", ["e4m3:row", "int8:row", "e4m3:tensor", "int8:1x4096", "mxfp8", "int8:300x24"])
def test_long_rows_and_many_rows(fast_backend, format):
    for shape in [(3, 7168), (2, 18432), (2, 70_001), (3000, 264)]:
        assert_quantizes_as_the_reference(operands.floats(*shape, device=fast_backend.device), format)


@pytest.mark.parametrize("format", [GROUPS, BLOCKS, "mxfp8", "int8:row", "e4m3fnuz:1x128"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(backend, format, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    finite = every[every.isfinite()]
    for x in (every, finite[torch.randperm(len(finite))]):
        assert_quantizes_as_the_reference(x.view(-1, 128).to(backend.device), format)


def test_ties_go_to_the_even_code(backend):
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    midpoints = torch.cat([(codes[:-1] + codes[1:]) / 2, torch.tensor([448.0])])
    q = octad.quantize(torch.stack([midpoints, -midpoints]).to(backend.device), GROUPS)
    evens = [code + code % 2 for code in range(126)] + [126]
    assert q.scales.tolist() == [[1.0], [1.0]]
    assert q.codes.view(torch.uint8).tolist() == [evens, [code | 0x80 for code in evens]]


def test_integer_ties_go_to_the_even_code(backend):
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5, 125.5, 126.5, -127], device=backend.device)
    assert octad.quantize(x, "int8:row").codes.tolist() == [0, 2, 2, 0, -2, 126, 126, -127]


def test_a_power_of_two_scale_is_rounded_before_the_codes_are_made(backend):
    just_above = torch.tensor(448.0).nextafter(torch.tensor(449.0)).item()
    q = octad.quantize(torch.tensor([[3.0], [448.0], [just_above]], device=backend.device).expand(3, 32), "mxfp8")
    assert q.scales.tolist() == [[127 - 7], [127], [128]]
    assert q.codes.float()[:, 0].tolist() == [384, 448, 224]
    q = octad.quantize(torch.full((1, 128), 3.0, dtype=torch.bfloat16, device=backend.device), f"{GROUPS}:e8m0")
    assert (q.scales.tolist(), q.codes.float().unique().tolist()) == ([[127 - 7]], [384])


@each_format
def test_all_zeros_decode_to_zero(backend, format):
    x = torch.zeros(2, 256, dtype=torch.bfloat16, device=backend.device)
    q = octad.quantize(x, format)
    assert reference.scale_values(q.scales).isfinite().all()
    assert_same_bits(q.dequantize(torch.bfloat16), x)


@pytest.mark.parametrize(
    ("format", "scale", "code"),
    [*((format, 1 / 64, 448) for format in (GROUPS, BLOCKS, "e4m3:row", "mxfp8")), ("int8:row", 7 / 127, 127)],
)
def test_zero_blocks_beside_another(backend, format, scale, code):
    x = torch.zeros(2, 256, dtype=torch.bfloat16)
    x[1, 200] = 7
    q = octad.quantize(x.to(backend.device), format).to("cpu")
    scales = reference.scale_values(q.scales)
    assert scales.isfinite().all()
    assert (scales.max().item(), q.codes[1, 200].item()) == (torch.tensor(scale).item(), code)
    assert_same_bits(q.to(backend.device).dequantize(torch.bfloat16), x)


@pytest.mark.parametrize("format", [GROUPS, "e4m3:row", "int8:row", "mxfp8"])
@pytest.mark.parametrize("padding", [0.0, torch.nan, torch.inf])
def test_padding_rows_do_not_reach_real_ones(backend, format, padding):
    x = operands.floats(8, 256, device=backend.device)
    x[5:] = padding
    assert_same_bits(octad.quantize(x, format).narrow(0, 0, 5), reference.quantize(x[:5], format))


@each_format
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_nan_or_infinity_spoils_only_its_own_block(backend, format, poison):
    x = operands.floats(200, 300, device=backend.device)
    x[130, 140] = poison
    block = [max(index // extent, 0) for index, extent in zip((130, 140), reference.parts(format)[1], strict=True)]
    assert reference.scale_values(octad.quantize(x, format).scales).isnan().nonzero().tolist() == [block]
    assert_quantizes_as_the_reference(x, format)


@each_format
def test_strided_input(backend, format):
    x = operands.floats(8, 576, device=backend.device)
    views = [x[:, :512], x[:, 64:], x[::2], x[:, :512:2], x[:, 1:], x.T, x[:1].expand(5, -1), x[:, :1].expand(-1, 130)]
    views += [x.view(2, 4, 576)[:, :3], x.view(2, 4, 576).transpose(0, 1), x.view(2, 2, 2, 2, 2, 2, 2, 2, 18)[..., ::2]]
    views += [x.view(2, 4, 3, 192).permute(2, 0, 1, 3), x.view(4, 2, 3, 192)[:3, :1].mT]
    for view in views:
        assert_quantizes_as_the_reference(view, format)


@pytest.mark.parametrize(
    ("shape", "format", "scales"),
    [
        ((0, 256), GROUPS, (0, 2)),
        ((0, 256), BLOCKS, (0, 2)),
        ((3, 0), GROUPS, (3, 0)),
        ((2, 0, 5), BLOCKS, (2, 0, 1)),
        ((3, 0, 4, 5), "int8:1x4", (3, 0, 4, 2)),
        ((0, 256), "int8:row", (0, 1)),
        ((3, 0), "int8:row", (3, 1)),
        ((0,), "e4m3:row", (1,)),
        ((0, 256), "e4m3:tensor", (1, 1)),
        ((2, 0, 5), "e4m3:tensor", (2, 1, 1)),
        ((0, 2, 5), "e4m3:tensor", (0, 1, 1)),
    ],
)
def test_empty_input(backend, shape, format, scales):
    x = torch.empty(shape, dtype=torch.bfloat16, device=backend.device)
    q = octad.quantize(x, format)
    assert (q.shape, q.scales.shape) == (shape, scales)
    assert_quantizes_as_the_reference(x, format)
    assert q.dequantize().shape == shape


@pytest.mark.parametrize("format", ["e4m3:tensor", "uint4:tensor"])
def test_rows_without_columns_are_not_visited(backend, format):
    q = octad.quantize(torch.empty(1000, 2**30, 0, device=backend.device), format)
    assert torch.equal(q.scales, octad.quantize(torch.zeros(1000, 1, 1, device=backend.device), format).scales)


BLOCK_NAMES = st.sampled_from(["row", "tensor", "1x32", "1x128", "128x128"]) | st.builds(
    "{}x{}".format, st.just(1) | st.integers(1, 150), st.integers(1, 450)
)


@settings(max_examples=100)
@given(
    shape=st.tuples(st.integers(1, 140), st.integers(1, 400)),
    format=st.builds("{}:{}{}".format, st.sampled_from(ELEMENTS), BLOCK_NAMES, st.sampled_from(["", ":e8m0"])),
    dtype=st.sampled_from(FLOATS),
    exponent=st.integers(-140, 127),
    layout=st.fixed_dictionaries(
        {"offset": st.integers(0, 8), "row_gap": st.integers(0, 16), "step": st.integers(1, 2)}
    ),
)
def test_any_format_shape_layout_and_magnitude(backend, shape, format, dtype, exponent, layout):
    torch.manual_seed(exponent)
    x = (torch.randn(shape, dtype=torch.float64) * 2.0**exponent).to(dtype)
    assert_quantizes_as_the_reference(operands.embedded(x.to(backend.device), **layout), format)


@each_format
@each_dtype
def test_dequantize_rounds_the_float32_product(backend, format, dtype):
    q = operands.weights(130, 272, device=backend.device, format=format)
    expected = reference.values(q.to("cpu")).float().to(dtype)
    assert_same_bits(q.dequantize(dtype), expected)
    assert_same_bits(operands.embedded_quantized(q, offset=1, row_gap=3).dequantize(dtype), expected)


@pytest.mark.parametrize("element", ELEMENTS)
def test_dequantize_every_code(backend, element):
    codes = torch.arange(256).to(torch.uint8).view(reference.ELEMENTS[element][0])
    q = octad.QTensor.from_codes(codes, torch.ones(2), f"{element}:1x128").to(backend.device)
    assert q.dequantize().cpu().allclose(codes.float(), rtol=0, atol=0, equal_nan=True)


def test_dequantize_every_e8m0_scale(backend):
    scales = torch.arange(256).to(torch.uint8)[:, None]
    q = octad.QTensor.from_codes(
        torch.ones(256, 1, dtype=torch.int8), scales.view(torch.float8_e8m0fnu), "int8:row:e8m0"
    )
    expected = reference.scale_values(scales).float()
    assert q.to(backend.device).dequantize().cpu().allclose(expected, rtol=0, atol=0, equal_nan=True)


def test_codes_of_a_parameter_need_no_gradient():
    q = octad.quantize(torch.nn.Linear(4, 4).weight, BLOCKS)
    assert not q.codes.requires_grad
    assert not q.scales.requires_grad
