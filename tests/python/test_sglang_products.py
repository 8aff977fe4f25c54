"""SGLang's dense products and linear functions, against float64 products of the same operands."""

import pytest
import torch

import layouts
import operands
import reference
from octad import QTensor
from octad.compat.sglang import amx_utils, deep_gemm_wrapper, fp8_kernel, fp8_utils, int8_kernel, int8_utils, sgl_kernel
from reference import BLOCKS, GROUPS, assert_same_bits

BF16 = torch.bfloat16


def assert_product(y, a, w, bias=None, dtype=BF16):
    assert y.dtype == dtype
    assert y.is_contiguous()
    on_fp8_cores = y.is_cuda and isinstance(a, QTensor) and a.format.element == "e4m3"
    reference.assert_within_bound(
        y, a, w, bias, c=reference.FP8_TENSOR_CORES if on_fp8_cores else reference.FLOAT32_SUMS
    )


def quantized(*shape, device, format):
    return reference.quantize(operands.floats(*shape, device=device), format)


def packed(q):
    """The scales of E8M0 blocks, packed for each row."""
    rows = torch.arange(q.shape[-2]) // q.format.block[0]
    return layouts.packed(q.scales.cpu()[..., rows, :]).to(q.codes.device)


@pytest.mark.parametrize("dtype", reference.FLOATS, ids=str)
@pytest.mark.parametrize(("rows", "block"), [((2, 3), (128, 128)), ((0,), (128, 128)), ((70,), (64, 256))], ids=str)
@pytest.mark.parametrize(
    ("element", "function"),
    [("e4m3", fp8_kernel.w8a8_block_fp8_matmul_triton), ("int8", int8_kernel.w8a8_block_int8_matmul)],
)
def test_blocks_may_be_ragged_and_of_any_size(device, dtype, rows, block, element, function):
    a = quantized(*rows, 600, device=device, format=f"{element}:1x{block[1]}")
    w = operands.weights(200, 600, device=device, format=f"{element}:{block[0]}x{block[1]}")
    assert_product(function(a.codes, w.codes, a.scales, w.scales, list(block), dtype), a, w, dtype=dtype)


def test_packed_scales_are_decoded_on_either_side(device):
    a = quantized(7, 640, device=device, format=f"{GROUPS}:e8m0")
    w = operands.weights(200, 640, device=device, format=f"{BLOCKS}:e8m0")
    floats = [reference.scale_values(q.scales).float() for q in (a, w)]
    for scales in ((packed(a), packed(w)), (floats[0], packed(w)), (packed(a), floats[1]), floats):
        arguments = (a.codes, w.codes, *scales, [128, 128])
        assert_product(fp8_kernel.w8a8_block_fp8_matmul(*arguments), a, w, dtype=torch.half)
        assert_product(fp8_kernel.w8a8_block_fp8_matmul_deepgemm(*arguments, BF16), a, w)
        *sizes, out = fp8_kernel.prepare_block_fp8_matmul_inputs(*arguments, BF16)
        assert sizes == [7, 200, 640]
        assert fp8_kernel.deep_gemm_fp8_fp8_bf16_nt(a.codes, scales[0], w.codes, scales[1], out) is None
        assert_product(out, a, w)


def test_scales_are_aligned_for_deep_gemm(device):
    scales = torch.rand(2, 7, 3, device=device)
    aligned = deep_gemm_wrapper.get_mn_major_tma_aligned_tensor(scales)
    assert_same_bits(aligned, scales)
    assert aligned.stride() == (24, 1, 8)


def test_mxfp8_scales_come_swizzled_packed_or_plain(device):
    x, bias = operands.floats(130, 256, device=device), operands.floats(128, device=device)
    x[0, :32] = 0
    a, w = reference.quantize(x, "mxfp8", amax_floor=0), operands.weights(128, 256, device=device, format="mxfp8")
    assert_same_bits(QTensor.from_codes(*fp8_utils.mxfp8_group_quantize(x), "mxfp8"), a)
    assert a.scales[0, 0] == 0

    tiles = [layouts.swizzled(q.scales.cpu()).view(1, -1, 2, 2, 256).to(device) for q in (a, w)]
    assert_product(fp8_kernel.mxfp8_block_scaled_matmul_triton(a.codes, tiles[0], w.codes, tiles[1], BF16), a, w)
    assert_product(fp8_kernel.w8a8_mxfp8_matmul_deepgemm(a.codes, w.codes, packed(a), packed(w), BF16), a, w)
    out = x.new_empty(130, 128)
    fp8_kernel.deep_gemm_mxfp8_fp8_bf16_nt(a.codes, packed(a), w.codes, packed(w), out)
    assert_product(out, a, w)

    linear = fp8_utils.triton_mxfp8_blockscaled_linear
    assert_product(linear(x.view(2, 65, 256), w.codes, w.scales, bias=bias).view(130, 128), a, w, bias)
    assert_product(linear(a.codes, w.codes, w.scales, a.scales), a, w)
    assert_product(linear(x, w.codes, w.scales, output_dtype=torch.float32), a, w, dtype=torch.float32)
    assert_product(fp8_utils.dispatch_w8a8_mxfp8_linear()(x, w.codes, packed(w), bias=bias), a, w, bias)


@pytest.mark.parametrize("element", ["e4m3", "int8"])
@pytest.mark.parametrize("left", ["row", "tensor"])
@pytest.mark.parametrize("right", ["row", "tensor"])
def test_triton_scaled_mm_takes_scales_of_any_shape_and_weights_in_either_order(device, element, left, right):
    a = quantized(7, 72, device=device, format=f"{element}:{left}")
    w, bias = operands.weights(20, 72, device=device, format=f"{element}:{right}"), operands.floats(20, device=device)
    for weight, scales in (
        (w.codes.T, w.scales),
        (w.codes.T.contiguous(), w.scales.T),
        (w.codes.T, w.scales.squeeze()),
    ):
        y = fp8_kernel.triton_scaled_mm(a.codes, weight, a.scales.squeeze(), scales, BF16, bias, use_heuristic=False)
        assert_product(y, a, w, bias)


@pytest.mark.parametrize(
    ("left", "function"),
    [("int8:row", "int8_scaled_mm"), ("e4m3:row", "fp8_scaled_mm"), ("e4m3:tensor", "fp8_scaled_mm")],
)
def test_cutlass_products_take_column_major_weights(device, left, function):
    a, bias = quantized(7, 80, device=device, format=left), operands.floats(24, device=device)
    w = operands.weights(24, 80, device=device, format=f"{a.format.element}:row")
    y = getattr(sgl_kernel, function)(a.codes, w.codes.T, a.scales.flatten(), w.scales, BF16, bias)
    assert_product(y, a, w, bias)


def test_the_cutlass_block_product_takes_transposed_scales(device):
    a, w = quantized(7, 384, device=device, format=GROUPS), operands.weights(256, 384, device=device)
    y = sgl_kernel.fp8_blockwise_scaled_mm(a.codes, w.codes.T, layouts.columns(a.scales, 1), w.scales.T, BF16)
    assert_product(y, a, w)


@pytest.mark.parametrize("shape", [(256,), (0, 256), (2, 3, 256)], ids=str)
@pytest.mark.parametrize(
    ("element", "linear"),
    [
        ("e4m3", fp8_utils.dispatch_w8a8_block_fp8_linear()),
        ("e4m3", fp8_utils.triton_w8a8_block_fp8_linear),
        ("int8", int8_utils.apply_w8a8_block_int8_linear),
    ],
)
def test_block_linears_quantize_their_input(fast_backend, shape, element, linear):
    device = fast_backend.device
    x, bias = operands.floats(*shape, device=device, dtype=torch.half), operands.floats(72, device=device)
    w = operands.weights(72, 256, device=device, format=f"{element}:128x128")
    if element == "e4m3" and device.type == "cuda":
        a = reference.quantize(x, GROUPS) if fast_backend.has_arithmetic(GROUPS) else x
    else:
        a = reference.quantize(x, f"{element}:1x128", truncate=element == "int8", reciprocal=element == "e4m3")
    assert_product(linear(x, w.codes, [128, 128], w.scales, bias=bias), a, w, bias, torch.half)


def test_a_block_linear_takes_codes_and_packed_weight_scales(device):
    a = quantized(7, 256, device=device, format=GROUPS)
    w = operands.weights(192, 256, device=device, format=f"{BLOCKS}:e8m0")
    linear = fp8_utils.cutlass_w8a8_block_fp8_linear_with_fallback
    assert_product(linear(a.codes, w.codes, [128, 128], packed(w), a.scales), a, w)


@pytest.mark.parametrize("weights", ["e4m3:row", "e4m3:tensor"])
@pytest.mark.parametrize(
    ("options", "block", "rule"),
    [
        ({}, "row", {}),
        ({"compressed_tensor_quant": True, "pad_output": True}, "tensor", {}),
        ({"compressed_tensor_quant": True, "use_per_token_if_dynamic": True}, "row", {}),
        ({"input_scale": torch.tensor(0.004)}, "tensor", {"scale": 0.004}),
        ({"input_scale_ub": 1.75}, "row", {"amax_cap": 1.75}),
        ({"input_scale_ub": torch.tensor([1.75])}, "row", {"amax_cap": 1.75}),
    ],
)
def test_apply_fp8_linear_chooses_its_quantizer(device, weights, options, block, rule):
    x, bias = operands.floats(6, 72, device=device), operands.floats(20, device=device)
    x[0] /= 8
    w = operands.weights(20, 72, device=device, format=weights)
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    y = fp8_utils.apply_fp8_linear(x.view(2, 3, 72), w.codes.T, w.scales.squeeze(), bias=bias, **options)
    assert y.shape == (2, 3, 20)
    assert_product(y.view(6, 20), reference.quantize(x, f"e4m3:{block}", **rule), w, bias)


def test_apply_fp8_linear_takes_codes(device):
    a, w = quantized(6, 64, device=device, format="e4m3:tensor"), quantized(16, 64, device=device, format="e4m3:row")
    arguments = (a.codes, w.codes.T, w.scales, a.scales)
    assert_product(fp8_utils.apply_fp8_linear(*arguments), a, w)
    assert_product(fp8_utils.apply_fp8_linear(*arguments, pre_quant_output_dtype=torch.half), a, w, dtype=torch.half)


@pytest.mark.parametrize("is_vnni", [False, True])
@pytest.mark.parametrize("rows", [1, 11])
def test_cpu_products_take_packed_or_plain_weights(device, is_vnni, rows):
    x, bias = operands.floats(rows, 256, device=device), torch.randn(96, device=device)
    pack = sgl_kernel.convert_weight_packed if is_vnni else torch.clone
    w = operands.weights(96, 256, device=device, format="e4m3:64x128")
    assert_product(sgl_kernel.fp8_scaled_mm_cpu(x, pack(w.codes), w.scales, [64, 128], bias, BF16, is_vnni), x, w, bias)

    x[0] = 0
    a = reference.quantize(x, "int8:row", amax_floor=1e-7)
    w = operands.weights(96, 256, device=device, format="int8:row")
    codes, scales = sgl_kernel.per_token_quant_int8_cpu(x)
    assert_same_bits(codes, (a.codes.int() + 128).byte())
    assert_same_bits(scales, a.scales[:, 0])
    rest = (w.scales[:, 0], bias, BF16, is_vnni)
    assert_product(sgl_kernel.int8_scaled_mm_cpu(codes, pack(w.codes), scales, *rest), a, w, bias)
    assert_product(sgl_kernel.int8_scaled_mm_with_quant(x, pack(w.codes), *rest), a, w, bias)


@pytest.mark.parametrize("dtype", [BF16, torch.half], ids=str)
def test_the_cpu_product_decodes_zeros_subnormals_and_nans(device, dtype):
    codes = torch.zeros(16, 128, dtype=torch.uint8, device=device)
    codes[:8, 0], codes[8, 0] = torch.arange(8), 0x7F
    w, x = sgl_kernel.convert_weight_packed(codes.view(torch.float8_e4m3fn)), codes.new_ones(1, 128, dtype=dtype)
    y = sgl_kernel.fp8_scaled_mm_cpu(x, w, torch.ones(1, 1, device=device), [128, 128], None, dtype, True)[0]
    assert y[:8].tolist() == [m * 2.0**-9 for m in range(8)]
    assert y[8].isnan()


def test_packed_weights_have_upstreams_shapes():
    pack = sgl_kernel.convert_weight_packed
    assert pack(torch.ones(2, 32, 64, dtype=torch.int8)).shape == (2, 32, 68)
    assert pack(torch.ones(16, 64, dtype=BF16)).shape == (16, 64)
    few = operands.floats(3, 64, device="cpu")
    assert_same_bits(pack(few), few.float().T)
    assert pack(few).is_contiguous()


def test_a_module_is_packed_whole_or_not_at_all(caplog):
    w, x = operands.weights(32, 64, device="cpu", format="int8:row"), operands.floats(3, 64, device="cpu")
    layer = torch.nn.Linear(64, 32, dtype=BF16)
    layer.codes = torch.nn.Parameter(w.codes.T, requires_grad=False)
    layer.codes.output_dim, layer.odd = 1, torch.nn.Parameter(torch.ones(24, 64, dtype=BF16))

    amx_utils._amx_process_weight_after_loading(layer, ["codes", "odd"], [[0, 1], None])
    assert (layer.use_intel_amx_backend, layer.codes.shape, layer.bias.dtype) == (False, (64, 32), BF16)
    assert "odd (torch.bfloat16, shape [24, 64])" in caplog.text

    amx_utils.PackWeightMethod(["codes"], [[0, 1]]).process_weights_after_loading(layer)
    assert (layer.use_intel_amx_backend, layer.codes.output_dim) == (True, 1)
    y = sgl_kernel.int8_scaled_mm_with_quant(x, layer.codes, w.scales, layer.bias, BF16, True)
    assert_product(y, reference.quantize(x, "int8:row"), w, layer.bias)
