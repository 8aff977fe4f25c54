import math

import pytest
import torch

import octad
import operands
import reference
from reference import FLOATS, assert_same_bits

each_pairing = pytest.mark.parametrize("pairing", ["halves", "neighbours"])

DEEPSEEK = {"factor": 40, "original_positions": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}


def yarn(
    positions,
    d,
    base=10000,
    factor=1,
    original_positions=4096,
    extrapolation_factor=1,
    attention_factor=1,
    beta_fast=32,
    beta_slow=1,
    mscale=1,
    mscale_all_dim=0,
):
    """The angles and the magnitude, in float64."""

    def pair_with(turns):
        return d * math.log(original_positions / (2 * math.pi * turns)) / (2 * math.log(base))

    def stretch(scale):
        return 0.1 * scale * math.log(factor) + 1 if factor > 1 else 1

    low, high = max(math.floor(pair_with(beta_fast)), 0), min(math.ceil(pair_with(beta_slow)), d - 1)
    i = torch.arange(d // 2, dtype=torch.float64)
    kept = (1 - ((i - low) / (high - low or 0.001)).clamp(0, 1)) * extrapolation_factor
    speeds = ((1 - kept) / factor + kept) / base ** (2 * i / d)
    return torch.arange(positions)[:, None] * speeds, stretch(mscale) / stretch(mscale_all_dim) * attention_factor


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"base": 1e6},
        DEEPSEEK,
        {"factor": 4.0, "original_positions": 512, "mscale": 0.707, "attention_factor": 1.2},
        {"factor": 8.0, "extrapolation_factor": 0.5, "beta_fast": 16, "beta_slow": 2},
        {"factor": 2.0, "original_positions": 6},
        {"factor": 0.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_table_follows_yarn(device, options, dtype):
    table = octad.rotary_table(3000, 64, dtype=dtype, device=device, **options)
    angles, magnitude = yarn(3000, 64, **options)
    assert (table.dtype, table.device) == (dtype, device)
    # Angles are float32, so their error grows with them.
    slack = magnitude * 2.0**-20 * (1 + angles).repeat(1, 2)
    reference.assert_rounded(table, magnitude * torch.cat([angles.cos(), angles.sin()], 1), slack)


def test_an_empty_table():
    assert octad.rotary_table(0, 64).shape == (0, 64)
    assert octad.rotary_table(5, 0).shape == (5, 0)


def assert_turned(new, old, rows, pairing):
    """`old` is `[tokens, heads, size]`, and `rows` are its tokens' rows of the table. Both are on the CPU."""
    d = rows.shape[1]
    first = torch.arange(d // 2) * (1 if pairing == "halves" else 2)
    second = first + (d // 2 if pairing == "halves" else 1)
    cos, sin = rows.double()[:, None].chunk(2, -1)
    u, v, new = old.double()[..., first], old.double()[..., second], new.cpu()
    slack = 2.0**-22 * (u.abs() + v.abs()) * (cos.abs() + sin.abs())
    reference.assert_rounded(new[..., first], u * cos - v * sin, slack)
    reference.assert_rounded(new[..., second], v * cos + u * sin, slack)
    assert_same_bits(new[..., d:], old[..., d:])


@each_pairing
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_pair_turns(backend, pairing, dtype):
    device = backend.device
    for tokens, heads, size, d in [(1, 128, 64, 64), (37, 5, 128, 128), (9, 3, 80, 20), (4, 2, 7, 6), (0, 2, 8, 8)]:
        for table_dtype, index_dtype in [(torch.float32, torch.int64), (dtype, torch.int32)]:
            table, positions = torch.randn(50, d).to(table_dtype), torch.randint(50, (tokens,), dtype=index_dtype)
            old = [operands.floats(tokens, count, size, device="cpu", dtype=dtype) for count in (heads, 1)]
            query, key = (each.to(device, copy=True) for each in old)
            octad.rotary(positions.to(device), query, key, table.to(device), pairing=pairing)
            assert_turned(query, old[0], table[positions], pairing)
            assert_turned(key, old[1], table[positions], pairing)


@each_pairing
def test_flat_heads_cut_from_one_projection_with_offsets(backend, pairing):
    device, table = backend.device, octad.rotary_table(100, 32, **DEEPSEEK)
    positions, offsets = torch.randint(10, 50, (11,)), torch.randint(-10, 50, (11,), dtype=torch.int32)
    old = operands.floats(11, 8 * 64, device="cpu")
    new = old.to(device, copy=True)
    query, key, value = new.split([4 * 64, 2 * 64, 2 * 64], -1)
    octad.rotary(
        positions.to(device), query, key, table.to(device), pairing=pairing, offsets=offsets.to(device), head_size=64
    )
    assert_turned(new.view(11, 8, 64)[:, :6], old.view(11, 8, 64)[:, :6], table[positions + offsets], pairing)
    assert_same_bits(value, old[:, 6 * 64 :])


@each_pairing
@pytest.mark.parametrize(
    "cut",
    [
        lambda t: t[..., 128:],
        lambda t: t[..., 1:65],
        lambda t: t[:, ::2, :128:2],
        lambda t: t.transpose(0, 1)[..., :64],
    ],
)
def test_a_view_is_turned_where_it_lies(backend, pairing, cut):
    old, table = operands.floats(6, 6, 192, device="cpu"), octad.rotary_table(12, 64)
    new = old.to(backend.device, copy=True)
    octad.rotary(
        torch.arange(12, device=backend.device)[::2], cut(new), None, table.to(backend.device), pairing=pairing
    )
    assert_turned(cut(new), cut(old), table[::2], pairing)
    cut(old).copy_(cut(new))
    assert_same_bits(new, old)


def test_a_position_outside_the_table_gives_nan(backend):
    query = torch.ones(5, 2, 72, device=backend.device)
    positions = torch.tensor([0, -1, 10, 2**32, 9], device=backend.device)
    octad.rotary(positions, query, None, octad.rotary_table(10, 64, device=backend.device))
    expected = torch.zeros(5, 2, 72, dtype=torch.bool)
    expected[1:4, :, :64] = True
    assert torch.equal(query.isnan().cpu(), expected)
