"""`matmul` of MXFP8 weights as they lie. test_schemes.py has its shapes."""

import pytest
import torch

import octad
import operands
import reference
import weight_operands
from octad import QTensor
from reference import assert_same_bits


def with_exponents(rows, cols, exponents):
    """Random codes under scales of 2^exponents, which broadcast."""
    q = weight_operands.random(rows, cols, "mxfp8")
    return QTensor.from_codes(q.codes, (exponents + 127).byte().expand(q.scales.shape).contiguous(), "mxfp8")


def check(backend, a, w):
    y = octad.matmul(a.to(backend.device), w.to(backend.device), out_dtype=torch.float32).cpu()
    left = weight_operands.values(a) if isinstance(a, QTensor) else a
    on_fp8_cores = backend.name == "sm90" and isinstance(a, QTensor) and a.shape[0] <= 32
    c = reference.FP8_TENSOR_CORES if on_fp8_cores else reference.FLOAT32_SUMS
    reference.assert_within_bound(y, left, weight_operands.values(w), c=c)


@pytest.mark.parametrize("m", [3, 140])
@pytest.mark.parametrize(("left", "right"), [(-127, 124), (124, -127), (-127, 60), (124, -60), (-50, -50), (45, 45)])
def test_scales_from_the_ends_of_their_range(backend, m, left, right):
    a = with_exponents(m, 272, left + torch.randint(4, (m, 9)))
    check(backend, a, with_exponents(40, 272, right + torch.randint(4, (40, 9))))


@pytest.mark.parametrize("m", [5, 40])
def test_scales_that_make_up_for_one_another_along_k(backend, m):
    exponents = torch.tensor([100, -100, 0, 77, -3, -90, 90, 50, -50])
    check(backend, with_exponents(m, 272, exponents), with_exponents(40, 272, -exponents))


@pytest.mark.parametrize(("floats", "scales"), [(-120, 124), (100, -127)])
def test_bfloat16_by_extreme_scales(backend, floats, scales):
    x = operands.floats(5, 272, device="cpu") * 2.0**floats
    check(backend, x, with_exponents(40, 272, scales + torch.randint(4, (40, 9))))


@pytest.mark.parametrize("m", [6, 140])
def test_a_nan_spoils_its_own_row_or_token_alone(backend, m):
    def spoiled(rows):
        q = weight_operands.random(rows, 304, "mxfp8")
        codes, scales = q.codes.view(torch.uint8).clone(), q.scales.clone()
        codes[1, 303], codes[rows - 1, 130], scales[3, -1] = 0x7F, 0xFF, 255
        is_bad = torch.isin(torch.arange(rows), torch.tensor([1, 3, rows - 1]))
        return QTensor.from_codes(codes.view(q.codes.dtype), scales, "mxfp8").to(backend.device), is_bad

    (a, bad_tokens), (w, bad_rows) = spoiled(m), spoiled(270)
    y = octad.matmul(a, w).cpu()
    assert y.isnan().equal(bad_tokens[:, None] | bad_rows)
    assert not y.isinf().any()


@pytest.mark.parametrize("layout", ["column", "tma", "packed", "swizzled"])
@pytest.mark.parametrize("tokens", [(15,), (3, 15)], ids=str)
def test_scales_in_any_layout(backend, layout, tokens):
    a = octad.quantize(operands.floats(*tokens, 208, device=backend.device), "mxfp8")
    w = weight_operands.random(130, 208, "mxfp8", backend.device)
    assert_same_bits(octad.matmul(a.to(scale_layout=layout), w.to(scale_layout=layout)), octad.matmul(a, w))


@pytest.mark.parametrize("col", [16, 32, 96])
@pytest.mark.parametrize("m", [5, 35])
def test_views_of_both_operands(fast_backend, col, m):
    a, w = (weight_operands.random(rows, 512, "mxfp8", fast_backend.device) for rows in (40, 150))
    a, w = a.narrow(0, 2, m).narrow(1, col, 331), w.narrow(0, 7, 131).narrow(1, col, 331)
    y = octad.matmul(a, w).cpu()
    reference.assert_within_bound(y, weight_operands.values(a), weight_operands.values(w), c=reference.FP8_TENSOR_CORES)


@pytest.mark.parametrize("m", [16, 48])
def test_a_product_sees_operands_that_were_written_just_before(gpu_backend, m):
    floats = operands.floats(8, 1040, 1024, device=gpu_backend.device)
    a, w = octad.quantize(floats[0, :m], "mxfp8"), octad.quantize(floats[0, m:], "mxfp8")

    def product(each):
        return octad.matmul(octad.quantize(each[:m], "mxfp8", out=a), octad.quantize(each[m:], "mxfp8", out=w))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [product(each) for each in floats]
    graph.replay()
    for each, y in zip(floats, results, strict=True):
        gpu_backend.assert_product(y, reference.quantize(each[:m], "mxfp8"), reference.quantize(each[m:], "mxfp8"))
