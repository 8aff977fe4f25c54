"""Scale layouts: written by the quantizer, read by everything, and converted without rounding."""

import itertools

import pytest
import torch

import layouts
import octad
import operands
import reference
from layouts import arranged, assert_arranged
from octad import QTensor
from reference import BLOCKS, GROUPS, assert_same_bits

POWERS = "e4m3:1x128:e8m0"

each_case = pytest.mark.parametrize(
    ("format", "layout"),
    [
        (GROUPS, "column"),
        (GROUPS, "tma"),
        ("int8:row", "tma"),
        ("e4m3:2x64", "tma"),
        (POWERS, "tma"),
        (POWERS, "packed"),
        ("e4m3:1x16:e8m0", "packed"),
        ("int8:4x64:e8m0", "packed"),
        ("e4m3:tensor:e8m0", "packed"),
        ("mxfp8", "swizzled"),
        ("int8:row:e8m0", "swizzled"),
        ("e4m3:2x32:e8m0", "swizzled"),
    ],
)


@each_case
def test_each_layout_is_written_and_read(backend, format, layout):
    for shape in [(1, 128), (7, 640), (130, 200), (128, 512), (8, 5, 640), (2, 3, 33, 96), (0, 256), (2, 0, 8), (3, 0)]:
        x = operands.floats(*shape, device="cpu")
        plain = reference.quantize(x, format)
        q = octad.quantize(x.to(backend.device), format, scale_layout=layout)
        assert_arranged(q, plain, layout)
        assert_same_bits(q.dequantize(), reference.values(plain).float())


@pytest.mark.parametrize(
    ("format", "layout", "shape", "strides"),
    [
        (GROUPS, "row", (8, 5, 5), (25, 5, 1)),
        (GROUPS, "column", (8, 5, 5), (25, 1, 5)),
        (GROUPS, "tma", (8, 5, 5), (40, 1, 8)),
        (POWERS, "packed", (8, 5, 2), (16, 1, 8)),
        ("mxfp8", "swizzled", (8, 1, 5, 512), (2560, 2560, 512, 1)),
    ],
)
def test_shapes_and_strides_survive_a_move(device, format, layout, shape, strides):
    q = octad.quantize(torch.ones(8, 5, 640), format, scale_layout=layout)
    for each in (q, q.to(device), q.to("meta")):
        assert (each.scale_layout, each.scales.shape, each.scales.stride()) == (layout, shape, strides)


def test_from_any_layout_to_any_other(backend):
    plain = reference.quantize(operands.floats(2, 131, 200, device="cpu"), "mxfp8")
    for source, target in itertools.product(layouts.ARRANGE, repeat=2):
        q = arranged(plain, source).to(backend.device)
        converted = q.to(scale_layout=target)
        assert converted.codes is q.codes
        assert_arranged(converted, plain, target)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (BLOCKS, GROUPS),
        (BLOCKS, "e4m3:64x32"),
        ("int8:tensor", "int8:row"),
        ("int8:tensor", "int8:7x9"),
        ("int8:row", "int8:1x128"),
        ("e4m3:128x128:e8m0", "mxfp8"),
        ("mxfp8", "e4m3:1x32"),
        (BLOCKS, "e4m3fnuz:128x128"),
        ("mxfp8", "e4m3fnuz:1x16:e8m0"),
    ],
)
def test_another_format_holds_the_same_values(backend, source, target):
    for shape in [(300,), (130, 272), (2, 130, 140), (2, 128, 8), (0, 8), (8, 0)]:
        q = reference.quantize(operands.floats(*shape, device="cpu"), source)
        converted = q.to(backend.device, format=target).to("cpu")
        assert converted.format == target
        assert torch.equal(reference.values(converted), reference.values(q))


@pytest.mark.parametrize(
    ("format", "source", "target"),
    [
        (GROUPS, torch.bfloat16, torch.float32),
        (GROUPS, torch.float16, torch.float32),
        (POWERS, torch.uint8, torch.float32),
        (POWERS, torch.float32, torch.uint8),
    ],
    ids=str,
)
def test_scales_change_type_only_on_request(backend, format, source, target):
    q = reference.quantize(operands.floats(5, 272, device="cpu"), format, scale_dtype=source)
    assert_arranged(q.to(backend.device, scale_layout="tma"), q, "tma")
    converted = q.to(backend.device, scale_dtype=target).to("cpu")
    assert converted.scales.dtype == target
    assert torch.equal(reference.values(converted), reference.values(q))


def test_e4m3_becomes_fnuz_under_doubled_scales(backend):
    codes = torch.arange(256).to(torch.uint8)[None]
    q = QTensor.from_codes(codes.view(torch.float8_e4m3fn), torch.tensor([[40000.0]]).half(), "e4m3:row")
    fnuz = q.to(backend.device, format="e4m3fnuz:row").to("cpu")
    expected = codes.clone()
    expected[0, [0x7F, 0x80, 0xFF]] = torch.tensor([0x80, 0, 0x80], dtype=torch.uint8)
    assert_same_bits(fnuz.codes, expected.view(torch.float8_e4m3fnuz))
    assert_same_bits(fnuz.scales, torch.tensor([[80000.0]]))


@pytest.mark.parametrize("format", [GROUPS, "int8:row", "mxfp8"])
@pytest.mark.parametrize(
    ("offsets", "counts"),
    [([0, 5, 5, 6, 40], None), ([2, 7, 33], None), ([0, 8, 8, 24], [5, 0, 16, 9]), ([4, 20, 40], [1, 20])],
    ids=str,
)
def test_each_experts_scales_are_transposed(backend, format, offsets, counts):
    device = backend.device
    sizes = counts or [end - first for first, end in itertools.pairwise(offsets)]
    firsts = offsets[: len(sizes)]
    rows = [row for first, size in zip(firsts, sizes, strict=True) for row in range(first, first + size)]
    others = sorted(set(range(40)) - set(rows))
    x = operands.floats(40, 300, device="cpu")
    plain = reference.quantize(x, format)
    experts = {"offsets": torch.tensor(offsets, dtype=torch.int32, device=device)}
    experts["row_counts"] = counts and torch.tensor(counts, device=device)

    def blank(part, device):
        return operands.unwritten(*part.shape, dtype=part.dtype, device=device)

    out = QTensor.from_codes(
        blank(plain.codes, device), blank(plain.scales, device), format, scale_layout="expert", **experts
    )
    octad.quantize(x.to(device), format, out=out)
    assert_same_bits(out.scales, layouts.per_expert(plain.scales, firsts, sizes, into=blank(plain.scales, "cpu")))
    assert operands.is_unwritten(out.codes.view(torch.uint8)[others])

    fresh = octad.quantize(x.to(device), format, scale_layout="expert", **experts)
    converted = plain.to(device, scale_layout="expert", **experts)
    for q in (out, fresh, converted, converted.to("cpu"), converted.to(scale_layout="row")):
        values = q.dequantize().cpu()
        assert_same_bits(values[rows], reference.values(plain).float()[rows])
        assert values[others].isnan().all()


@each_case
def test_a_product_reads_each_layout(backend, format, layout):
    w = operands.weights(136, 272, device="cpu", format=format)
    laid_out = arranged(w, layout).to(backend.device)
    w = w.to(backend.device)
    for shape in [(5, 272), (130, 272), (3, 7, 272)]:
        a = reference.quantize(operands.floats(*shape, device=backend.device), format)
        backend.assert_product(octad.matmul(arranged(a, layout).to(backend.device), laid_out), a, w)
    x = operands.floats(3, 272, device=backend.device)
    backend.assert_weight_only(octad.nn.Linear(laid_out)(x), x, w)


def test_a_product_reads_scales_per_expert(backend):
    x, w = operands.floats(20, 272, device=backend.device), operands.weights(24, 272, device=backend.device)
    a = octad.quantize(x, GROUPS, scale_layout="expert", offsets=torch.tensor([0, 3, 20], device=backend.device))
    backend.assert_product(octad.matmul(a, w), reference.quantize(x, GROUPS), w)


@pytest.mark.parametrize(
    ("layout", "cut", "result"),
    [
        ("column", (1, 3, 100), "column"),
        ("tma", (1, 16, 100), "tma"),
        ("tma", (1, 3, 100), "column"),
        ("tma", (2, 32, 50), "tma"),
        ("packed", (1, 3, 100), "packed"),
        ("packed", (2, 128, 120), "packed"),
        ("packed", (2, 256, 44), "packed"),
        ("swizzled", (0, 1, 1), "swizzled"),
        ("swizzled", (1, 128, 128), "swizzled"),
        ("swizzled", (1, 128, 172), "swizzled"),
    ],
)
def test_narrow_in_a_layout(layout, cut, result):
    plain = reference.quantize(operands.floats(2, 300, 300, device="cpu"), "mxfp8")
    part = arranged(plain, layout).narrow(*cut)
    assert part.scale_layout == result
    assert_same_bits(part.dequantize(), reference.values(plain).float().narrow(*cut))
