"""The private options that give other libraries' results, against their formulas in torch."""

import pytest
import torch

import octad
import operands
import reference
from octad import QTensor, _quirks
from reference import FLOATS, GROUPS, assert_same_bits

# Narrower than a vector, than a team of threads and than a CPU's run, and wider than all.
each_width = pytest.mark.parametrize("cols", [1, 5, 128, 300, 2048, 4099, 9000])


def exact_norm(terms, weight, *, eps=1e-6, bias=0.0, weight_offset=0.0, measured_cols=None, centres=False):
    """The float64 result, and what float32 may be off by on the way to it."""
    t = terms.double()
    mean = t[..., :measured_cols].mean(-1, keepdim=True) * centres
    factor = ((t - mean)[..., :measured_cols].square().mean(-1, keepdim=True) + eps).rsqrt()
    gain, bias = factor * (weight.double() + weight_offset), torch.as_tensor(bias).double()
    size = t.abs() + t.abs().mean(-1, keepdim=True) * centres
    return (t - mean) * gain + bias, 1e-5 * (size * gain.abs() + bias.abs())


@each_width
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_layer_norm_centres_rows_whose_mean_dwarfs_their_spread(backend, dtype, cols):
    x, (weight, bias) = (torch.randn(11, cols) + 30).to(dtype), torch.randn(2, cols)
    y = _quirks.normalize(
        x.to(backend.device), weight.to(backend.device), 0.1, bias=bias.to(backend.device), centres=True
    )
    assert y.dtype == dtype
    expected = torch.layer_norm(x.double(), [cols], weight.double(), bias.double(), 0.1)
    reference.assert_rounded(y, expected, exact_norm(x, weight, eps=0.1, bias=bias, centres=True)[1])


@pytest.mark.parametrize("cols", [128, 9000])
def test_a_layer_norm_takes_rows_whose_sum_overflows_float32(backend, cols):
    if backend.device.type == "cuda":
        pytest.skip("a GPU sums a norm's terms in float32 alone")
    x = (torch.rand(3, cols) + 1) * 1e37
    y = _quirks.normalize(x, None, 1e-6, centres=True)
    reference.assert_rounded(y, *exact_norm(x, torch.ones(cols), centres=True))


@each_width
@pytest.mark.parametrize("centres", [False, True])
def test_a_norm_measures_only_the_first_columns(backend, cols, centres):
    x = operands.floats(3, cols, device="cpu")
    for measured in {1, cols // 2 + 1, cols}:
        options = {"measured_cols": measured, "centres": centres}
        y = _quirks.normalize(x.to(backend.device), None, 0.01, **options)
        reference.assert_rounded(y, *exact_norm(x, torch.ones(cols), eps=0.01, **options))


@each_width
def test_a_norm_overwrites_its_inputs_and_offsets_its_weight(backend, cols):
    (x, residual, addend), weight = operands.floats(3, 37, cols, device="cpu"), torch.randn(cols).bfloat16() / 100
    terms = x.float() + residual + addend
    x, residual, addend, gains = (each.to(backend.device) for each in (x, residual, addend, weight))
    _quirks.normalize(x, gains, 1e-6, residual=residual, addend=addend, weight_offset=1, out=x, sum_out=residual)
    reference.assert_rounded(x, *exact_norm(terms, weight, weight_offset=1))
    assert_same_bits(residual, terms.bfloat16())


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("dtypes", [FLOATS[i:] + FLOATS[:i] for i in range(3)], ids=str)
def test_each_operand_of_a_norm_has_its_own_type_and_strides(backend, dtypes, step):
    def placed(values):
        return operands.embedded(values.to(backend.device), offset=1, row_gap=3, step=step)

    x, residual, weight = (operands.floats(6, 2100, device="cpu", dtype=dtype) for dtype in dtypes)
    out, total = placed(torch.zeros_like(residual)), placed(torch.zeros_like(weight))
    rows, added, normed, summed = (
        each.unflatten(0, (2, 3)).transpose(0, 1) for each in (placed(x), placed(residual), out, total)
    )
    gains, bias = placed(weight)[:2]
    _quirks.normalize(rows, gains, 1e-6, bias=bias, residual=added, out=normed, sum_out=summed)
    terms = x.float() + residual.float()
    reference.assert_rounded(out, *exact_norm(terms, weight[0], bias=weight[1]))
    assert_same_bits(total, terms.to(total.dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_norm_can_round_before_its_weight(backend, dtype):
    x, weight = torch.randn(5, 300, device=backend.device), torch.randn(300, device=backend.device)
    normed = _quirks.normalize(x, None, 1e-6)
    assert_same_bits(_quirks.normalize(x, weight, 1e-6, normed_dtype=dtype), normed.to(dtype) * weight)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("measured_cols: expected a number from 1 to 8, got 9", lambda x: {"measured_cols": 9}),
        ("measured_cols: expected a number from 1 to 8, got 0", lambda x: {"measured_cols": 0}),
        (r"bias: expected shape \[8\], got \[7\]", lambda x: {"bias": x[0, 1:]}),
        (r"addend: expected shape \[8, 8\], got \[8\]", lambda x: {"addend": x[0]}),
        ("out: expected memory of its own, got memory that overlaps x", lambda x: {"out": x.T}),
        ("sum: expected memory of its own, got memory that overlaps out", lambda x: {"out": x, "sum_out": x}),
        ("weight_offset: expected a finite number", lambda x: {"weight_offset": torch.nan}),
        ("normed_dtype: expected dtype", lambda x: {"normed_dtype": torch.int8}),
    ],
)
def test_a_bad_argument_of_a_norm_is_refused(message, options):
    x = torch.ones(8, 8)
    with pytest.raises(ValueError, match=message):
        _quirks.normalize(x, None, 1e-6, **options(x))


@pytest.mark.parametrize("format", [GROUPS, "e4m3:row", "e4m3:tensor", "int8:16x48", "mxfp8"])
@pytest.mark.parametrize("shape", [(37, 272), (3, 40_000)], ids=str)
def test_a_cap_may_stay_on_the_device(backend, format, shape):
    x = operands.floats(*shape, device="cpu")
    x[0] /= 64
    for cap in (1.75, 100.0):
        q = _quirks.quantize(x.to(backend.device), format, amax_caps=torch.tensor([cap], device=backend.device))
        assert_same_bits(q, reference.quantize(x, format, amax_cap=cap))
    caps = torch.tensor([[0.0], [-0.0]], device=backend.device)
    assert_same_bits(*(_quirks.quantize(x.to(backend.device), format, amax_caps=cap) for cap in caps))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("block", "dims"), [("tensor", (0, 1)), ("row", (1,))])
@pytest.mark.parametrize("shape", [(37, 203), (300, 256), (3, 40_000)], ids=str)
def test_multiplying_rounds_each_step_to_the_input_type(backend, dtype, block, dims, shape):
    x = operands.floats(*shape, device="cpu", dtype=dtype)
    q = _quirks.quantize(x.to(backend.device), f"int8:{block}", truncate=True, multiply=True)
    factor = x.abs().amax(dims, keepdim=True).reciprocal() * 127
    assert_same_bits(q.codes, (x * factor).clamp(-128, 127).to(torch.int8))
    assert_same_bits(q.scales, factor.float().reciprocal())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("bits", "width"), [(4, 128), (8, 24), (8, 9000)])
def test_zero_points_can_be_taken_off_after_scaling(backend, dtype, bits, width):
    codes, zeros = (torch.randint(2**bits, (5, 3, cols), dtype=torch.uint8) for cols in (width, 1))
    scales = (torch.rand(5, 3, 1) + 0.1).to(dtype)
    q = QTensor.from_codes(codes.flatten(1), scales[..., 0], f"uint{bits}:1x{width}", zeros[..., 0])
    values = _quirks.dequantize_before_shifting(q.to(backend.device), dtype)
    assert_same_bits(values, (codes.to(dtype) * scales - zeros.to(dtype) * scales).flatten(1))


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("amax_caps: expected none beside a scale", {"amax_caps": torch.ones(1), "scale": 1}),
        ("multiplies: expected truncated codes", {"multiply": True}),
        ("multiplies: expected truncated codes", {"multiply": True, "truncate": True, "scale": 1}),
    ],
)
def test_options_that_contradict_each_other_are_refused(message, options):
    with pytest.raises(ValueError, match=message):
        _quirks.quantize(torch.ones(2, 32), "int8:row", **options)


@pytest.mark.parametrize(
    "keyword", sorted(_quirks.QuirkOptions.__annotations__.keys() - octad._quantize.QuantizeOptions.__annotations__)
)
def test_the_public_quantizer_takes_none_of_them(keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        octad.quantize(torch.ones(2, 32), "int8:row", **{keyword: True})
