"""SGLang's quantizers: their codes against the reference's, and their layouts against upstream's."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

import layouts
import operands
import reference
from octad import QTensor
from octad.compat.sglang import fp8_kernel, int8_kernel, sgl_kernel
from reference import GROUPS, assert_same_bits

FP8 = torch.float8_e4m3fn
TMA = {"column_major_scales": True, "scale_tma_aligned": True}
PACKED = {**TMA, "scale_ue8m0": True}


def assert_quantized(result, x, format, layout="row", **options):
    """To the strides of the scales."""
    codes, scales = result
    options["reciprocal"] = format.startswith("e4m3:1x") and not format.endswith("e8m0")
    expected = layouts.arranged(reference.quantize(x.cpu(), format, **options), layout)
    assert_same_bits(codes, expected.codes)
    assert_same_bits(scales, expected.scales)
    assert codes.is_contiguous()
    strides = zip(scales.shape, scales.stride(), expected.scales.stride(), strict=True)
    assert scales.numel() == 0 or all(size == 1 or got == wanted for size, got, wanted in strides)


def test_calls_recorded_from_upstream_replay(device, monkeypatch, capsys):
    if "OCTAD_REFERENCE_DATA" not in os.environ:
        pytest.skip("OCTAD_REFERENCE_DATA is not set")
    script = Path(os.environ["OCTAD_REFERENCE_DATA"], "golden", "replay.py")
    monkeypatch.setattr(sys, "argv", [script.name, "--device", device.type])
    assert runpy.run_path(str(script))["main"]() == 0, capsys.readouterr().out


@pytest.mark.parametrize("function", ["per_token_group_quant_fp8", "sglang_per_token_group_quant_fp8"])
@pytest.mark.parametrize("shape", [(7, 640), (0, 256), (8, 5, 640)], ids=str)
@pytest.mark.parametrize(
    ("flags", "scale", "layout", "dtype"),
    [
        ({}, "", "row", None),
        ({"scale_tma_aligned": True}, "", "row", None),
        (TMA, "", "tma", None),
        (PACKED, ":e8m0", "packed", None),
        ({"scale_ue8m0": True}, ":e8m0", "row", torch.float32),
    ],
)
@pytest.mark.parametrize("group", [32, 128])
def test_flags_choose_the_layout_at_any_rank_and_group(device, function, shape, flags, scale, layout, dtype, group):
    x = operands.floats(*shape, device=device)
    result = getattr(fp8_kernel, function)(x, group, **flags)
    assert_quantized(result, x, f"e4m3:1x{group}{scale}", layout, scale_dtype=dtype)

    every_flag = dict.fromkeys(PACKED, False) | flags
    empty = fp8_kernel.create_per_token_group_quant_fp8_output_scale(x.shape, device, group, **every_flag)
    assert (empty.dtype, empty.shape, empty.stride()) == (result[1].dtype, result[1].shape, result[1].stride())


def test_the_fourth_argument_is_a_dtype_or_a_flag(device):
    x, quantize = operands.floats(7, 256, device=device), fp8_kernel.per_token_group_quant_fp8
    assert_quantized(quantize(x, 128, 1e-10, torch.int8, True), x, "int8:1x128", "column", truncate=True)
    assert_quantized(quantize(x, 128, 1e-10, True), x, GROUPS, "column")
    assert_quantized(quantize(x, 128, 1e-10, True, scale_tma_aligned=True), x, GROUPS, "tma")
    assert_quantized(quantize(x, 128, 1e-10, True, True, True), x, f"{GROUPS}:e8m0", "packed")
    assert quantize(x, 128, 1e-10, False, False, False, True)[0].shape == (7, 128)


def test_the_triton_spellings_keep_powers_of_two_in_float32(device):
    x = operands.floats(7, 256, device=device)
    for result in (
        fp8_kernel.per_token_group_quant_8bit(x, 128, FP8, **PACKED),
        fp8_kernel.per_token_group_quant_fp8(x, 128, column_major_scales=True, scale_ue8m0=True),
    ):
        assert_quantized(result, x, f"{GROUPS}:e8m0", "tma", scale_dtype=torch.float32)


@pytest.mark.parametrize("dtype", reference.FLOATS, ids=str)
@pytest.mark.parametrize("group", [12, 128])
def test_int8_groups_are_truncated_to_their_last_element(device, dtype, group):
    x = operands.floats(5, 384, device=device, dtype=dtype)
    x[1] *= 1e-3
    for result in (
        int8_kernel.per_token_group_quant_int8(x, group, 0.5),
        int8_kernel.sglang_per_token_group_quant_int8(x, group, 0.5),
        fp8_kernel.per_token_group_quant_8bit(x, group, torch.int8, 0.5),
        fp8_kernel.sglang_per_token_group_quant_8bit(x, group, torch.int8, 0.5, scale_ue8m0=True),
    ):
        assert_quantized(result, x, f"int8:1x{group}", amax_floor=0.5, truncate=True)


def test_a_tie_among_subnormal_codes_falls_as_upstreams_does(device):
    x = torch.zeros(1, 128, dtype=torch.bfloat16, device=device)
    x[0, :2] = torch.tensor([1, 2.0**-16]) * 255 / 256
    assert fp8_kernel.per_token_group_quant_fp8(x, 128)[0].float()[0, :2].tolist() == [448, 3 * 2.0**-9]


def test_a_scale_just_above_a_power_of_two_rounds_up_and_is_stored_as_used(device):
    x = torch.zeros(3, 128, device=device)
    x[:, 0] = torch.tensor([448 * 2.0**-20, 448.0001 * 2.0**-20, 3.0])
    codes, scales = fp8_kernel.sglang_per_token_group_quant_fp8_ue8m0(x, 128)
    assert scales.flatten().tolist() == [127 - 20, 127 - 19, 127 - 7]
    assert codes.float()[:, 0].tolist() == [448, 224, 384]


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(("flags", "layout"), [({}, "row"), (PACKED, "packed")])
def test_the_mask_and_the_fusion_work_in_any_layout_and_apart(device, is_fused, flags, layout):
    x, counts = operands.floats(3, 6, 1024, device=device), [2, 0, 6]
    masked_m = torch.tensor(counts, dtype=torch.int32, device=device)
    shape = (3, 6, 512 if is_fused else 1024)
    codes = operands.unwritten(*shape, dtype=FP8, device=device)
    every_flag = dict.fromkeys(PACKED, False) | flags
    scales = fp8_kernel.create_per_token_group_quant_fp8_output_scale(shape, device, 128, **every_flag)
    sgl_kernel.sgl_per_token_group_quant_fp8(x, codes, scales, 128, 1e-10, -448, 448, bool(flags), is_fused, masked_m)
    fresh = fp8_kernel.sglang_per_token_group_quant_fp8(x, 128, **flags, fuse_silu_and_mul=is_fused, masked_m=masked_m)

    format = f"{GROUPS}:e8m0" if flags else GROUPS
    for expert, count in enumerate(counts):
        rows = x[expert, :count].cpu()
        expected = reference.quantize(reference.silu_mul(rows) if is_fused else rows, format, reciprocal=not flags)
        assert operands.is_unwritten(codes[expert, count:])
        for q, s in ((codes, scales), fresh):
            got = QTensor.from_codes(q[expert, :count], s[expert, :count], format, scale_layout=layout)
            reference.assert_nearly_same_codes(got.to(scale_layout="row"), expected, x.dtype)


def test_the_triton_fusion_zeroes_the_rows_beyond_its_mask(device):
    x, masked_m = operands.floats(2, 6, 512, device=device), torch.tensor([2, 0], dtype=torch.int32, device=device)
    codes, scales = fp8_kernel.per_token_group_quant_8bit(
        x, 128, FP8, **PACKED, fuse_silu_and_mul=True, masked_m=masked_m
    )
    format = f"{GROUPS}:e8m0"
    expected = reference.quantize(reference.silu_mul(x[0, :2].cpu()), format, scale_dtype=torch.float32)
    reference.assert_nearly_same_codes(QTensor.from_codes(codes[0, :2], scales[0, :2], format), expected, x.dtype)
    assert scales.stride() == (16, 1, 8)
    assert not codes.view(torch.uint8).flatten(0, 1)[2:].any()
    assert not scales.flatten(0, 1)[2:].any()


def test_padded_rows_are_zeros(device):
    x = operands.floats(5, 256, device=device)
    codes, scales = fp8_kernel.sglang_per_token_group_quant_fp8_row_padded(x, 128, row_alignment=8)
    assert (codes.shape, scales.shape, scales.stride()) == ((8, 256), (8, 2), (1, 8))
    assert_quantized((codes[:5], scales[:5].contiguous()), x, GROUPS)
    assert not codes[5:].view(torch.uint8).any()
    assert not scales[5:].any()


def test_the_low_level_entry_packs_by_rows_or_aligned_columns(device):
    x, format = operands.floats(7, 640, device=device), f"{GROUPS}:e8m0"
    quantize = fp8_kernel.per_token_group_quant
    assert_quantized(quantize(x, column_major_scales=True), x, GROUPS, "tma")
    assert_quantized(quantize(x, group_size=64, out_dtype=torch.int8), x, "int8:1x64", truncate=True)
    assert_quantized(quantize(x, scale_ue8m0=True, column_major_scales=True), x, format, "packed")
    codes, words = quantize(x, scale_ue8m0=True)
    assert words.is_contiguous()
    assert_quantized((codes, layouts.columns(words, 4)), x, format, "packed")
    again = quantize(x / 4, codes, words, scale_ue8m0=True)
    assert again[0] is codes
    assert_quantized((codes, layouts.columns(words, 4)), x / 4, format, "packed")


@pytest.mark.parametrize("rows", [0, 5])
def test_rows_and_tensors_have_no_epsilon(device, rows):
    x = operands.floats(rows, 96, device=device) * 1e-20
    x[1:2] = 0
    assert_quantized(fp8_kernel.sglang_per_token_quant_fp8(x), x, "e4m3:row", amax_floor=0)
    assert_quantized(fp8_kernel.scaled_fp8_quant(x, use_per_token_if_dynamic=True), x, "e4m3:row", amax_floor=0)
    for values in (x, x * 0):
        codes, scale = fp8_kernel.scaled_fp8_quant(values)
        assert scale.shape == (1,)
        assert_quantized((codes, scale[None]), values, "e4m3:tensor", amax_floor=0)
    assert scale.item() == 0
    assert not codes.float().any()


@pytest.mark.parametrize("mode", ["static", "tensor", "token"])
def test_padding_keeps_the_first_rows(device, mode):
    x, given = operands.floats(5, 64, device=device), torch.tensor(0.01, device=device) if mode == "static" else None
    codes, scale = fp8_kernel.scaled_fp8_quant(x, given, 17, mode == "token")
    expected = reference.quantize(x, "e4m3:row" if mode == "token" else "e4m3:tensor", scale=given)
    assert codes.shape == (17, 64)
    assert_same_bits(codes[:5], expected.codes)
    assert scale is given if mode == "static" else scale.shape == ((17, 1) if mode == "token" else (1,))
    assert_same_bits(scale.reshape(-1, 1)[:5], expected.scales)


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64)], ids=str)
def test_a_static_scale_comes_back_itself_or_repeated(device, shape):
    x, scale = operands.floats(*shape, device=device), torch.tensor(0.004, dtype=torch.half, device=device)
    (codes, same), (again, repeated) = (
        fp8_kernel.static_quant_fp8(x, scale),
        fp8_kernel.static_quant_fp8(x, scale, True),
    )
    assert same is scale
    assert_same_bits(repeated, scale.float().expand(x.numel() // 64, 1))
    assert_same_bits(codes, reference.quantize(x, "e4m3:row", scale=scale.float()).codes)
    assert_same_bits(again, codes)


def test_junk_never_becomes_a_nan_code_or_scale(device):
    x = operands.floats(4, 256, device=device)
    x[0, 3], x[1, 130], x[2] = torch.nan, torch.inf, torch.nan
    for codes, scales, *_ in (
        fp8_kernel.sglang_per_token_group_quant_fp8(x, 128),
        fp8_kernel.sglang_per_token_group_quant_fp8(x, 128, fuse_silu_and_mul=True),
        fp8_kernel.sglang_per_token_quant_fp8(x),
        fp8_kernel.scaled_fp8_quant(x),
        fp8_kernel.static_quant_fp8(x, torch.ones(1, device=device)),
        fp8_kernel.per_tensor_quant_mla_fp8(x[None]),
        int8_kernel.per_token_quant_int8(x),
    ):
        assert codes.float().isfinite().all()
        assert scales.isfinite().all()


@pytest.mark.parametrize("dtype", reference.FLOATS, ids=str)
def test_int8_tokens_round_to_nearest_and_can_give_their_sums(device, dtype):
    x = operands.floats(2, 3, 200, device=device, dtype=dtype)
    assert_quantized(int8_kernel.per_token_quant_int8(x), x, "int8:row")
    codes, scales, sums = int8_kernel.per_token_quant_int8(x, torch.half, cal_sum=True)
    expected = reference.quantize(x, "int8:row")
    assert_same_bits(codes, expected.codes)
    assert_same_bits(scales, expected.scales.half())
    assert sums.dtype == dtype
    reference.assert_rounded(sums, x.cpu().double().sum(-1), torch.tensor(1e-4))


def test_the_mla_scale_is_a_running_maximum(device):
    x, scale = operands.floats(7, 4, 256, device=device).transpose(0, 1)[..., :192], torch.zeros(1, device=device)
    expected = reference.quantize(x.flatten(0, 1), "e4m3:tensor")
    for codes, found in (fp8_kernel.per_tensor_quant_mla_fp8(x), fp8_kernel.per_tensor_quant_mla_fp8(x, scale)):
        assert_same_bits(codes.view(28, 192), expected.codes)
        assert_same_bits(found, expected.scales[0])
    assert fp8_kernel.per_tensor_quant_mla_fp8(x / 2, scale)[1] is scale
    assert_same_bits(scale, expected.scales[0])


@pytest.mark.parametrize(("rows", "padded"), [(0, 0), (7, 256), (257, 512)])
def test_mla_groups_are_padded_and_masked(device, rows, padded):
    x = operands.floats(rows, 2, 320, device=device).transpose(0, 1)[..., :256]
    codes, scales, masked_m, *sizes = fp8_kernel.per_token_group_quant_mla_deep_gemm_masked_fp8(x)
    assert (codes.shape, scales.shape, sizes) == ((2, padded, 256), (2, padded, 2), [rows, padded])
    assert rows == 0 or scales.stride() == (2 * padded, 1, padded)
    assert (masked_m.dtype, masked_m.tolist()) == (torch.int32, [rows, rows])
    got = QTensor.from_codes(codes[:, :rows], scales[:, :rows], GROUPS)
    assert_same_bits(got, reference.quantize(x, GROUPS, amax_floor=1e-12, reciprocal=True))


def test_each_experts_scales_are_transposed(device):
    x, firsts, counts = operands.floats(16, 384, device=device), [0, 4, 4, 9], [4, 0, 5, 7]
    x[3] = 0
    offsets = torch.tensor([*firsts, 16], dtype=torch.int32, device=device)
    problems = torch.tensor([[m, 64, 384] for m in counts], dtype=torch.int32, device=device)
    plain = reference.quantize(x.cpu(), GROUPS, amax_floor=1e-4)
    expected = layouts.per_expert(plain.scales, firsts, counts, into=torch.empty(16, 3))

    for given in (offsets, offsets[:-1]):
        codes, scales = fp8_kernel.per_token_group_quant_fp8_hopper_moe_mn_major(x, given, problems, 128)
        assert_same_bits(codes, plain.codes)
        assert_same_bits(scales, expected)
    assert_same_bits(fp8_kernel.per_group_transpose(plain.scales.to(device), offsets), expected)
    words = torch.randint(-(2**31), 2**31, (16, 3), dtype=torch.int32)
    words[0] = torch.tensor([-1, 1, 0x7F800001])
    expected = layouts.per_expert(words, firsts, counts, into=torch.empty_like(words))
    assert_same_bits(fp8_kernel.per_group_transpose(words.to(device), offsets), expected)


@pytest.mark.slow
def test_offsets_pass_32_bits(gpu):
    x = torch.zeros(2**19 + 8, 4096, dtype=torch.bfloat16, device=gpu)
    x[-8:] = operands.floats(8, 4096, device=gpu)
    codes, scales = fp8_kernel.per_token_group_quant_fp8(x, 128)
    assert_quantized((codes[-8:], scales[-8:]), x[-8:], GROUPS)
    codes, scales = int8_kernel.per_token_quant_int8(x)
    assert_quantized((codes[-8:], scales[-8:]), x[-8:], "int8:row")
