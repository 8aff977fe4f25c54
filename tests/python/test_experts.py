"""What a layer of experts computes, against a float64 loop."""

import pytest
import torch

import mixtures
import octad
import operands
import weight_operands
from mixtures import OTHER_FORMATS, PLAIN, SCHEMES, TILE_EDGES, Mixture, routing, stacked, tokens
from octad import QTensor
from octad._experts import run_experts
from octad.nn import Experts
from reference import BLOCKS, FLOATS, GROUPS, assert_same_bits

# One for each family of kernels.
KINDS = ("fp8-block", "int8", "int4", "bfloat16")


def dtypes_for(name):
    return [dtype for dtype in FLOATS if name not in PLAIN or dtype in (torch.float32, getattr(torch, name))]


def biases(experts, hidden, inner, device, dtype=torch.bfloat16):
    return tuple(torch.randn(experts, n).to(device, dtype) for n in (2 * inner, hidden))


@pytest.mark.parametrize("name", [*SCHEMES, *PLAIN, *OTHER_FORMATS])
@pytest.mark.parametrize(("hidden", "inner"), [(256, 128), (139, 75)])
def test_every_format(backend, name, hidden, inner):
    mixture = Mixture(backend, name, 4, hidden, inner)
    for dtype, count in zip(dtypes_for(name), (5, 1, 3), strict=False):
        mixture.check(tokens(count, hidden, backend.device, dtype), *routing(count, 4, 2, backend.device))


@pytest.mark.parametrize("name", [*SCHEMES, *PLAIN])
@pytest.mark.parametrize(("hidden", "inner"), [(1024, 384), (720, 360), (528, 1040)])
def test_any_number_of_tokens_on_wide_weights(gpu_backend, name, hidden, inner):
    device = gpu_backend.device
    mixture = Mixture(gpu_backend, name, 16, hidden, inner)
    for count in (1, 2, 9, 33, 64, 130, 700):
        dtype = dtypes_for(name)[count % 3 == 0]
        mixture.check(tokens(count, hidden, device, dtype), *routing(count, 16, 4, device))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("total_experts", [None, 4096])
def test_both_sides_of_each_tile_height(fast_backend, name, total_experts):
    device = fast_backend.device
    ids = mixtures.ids_of([*TILE_EDGES, 1])  # With one id that the layer does not have.
    ids = ids[torch.randperm(len(ids))].view(-1, 2).to(device)
    mixture = Mixture(fast_backend, name, len(TILE_EDGES), 128, 128, total_experts=total_experts)
    mixture.check(tokens(len(ids), 128, device), ids, torch.rand(ids.shape, device=device) + 0.25)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("choices", [[2], [1, 1, 1], [3, 0, 3, 0], list(range(4)) * 5], ids=str)
def test_all_tokens_choose_alike(fast_backend, name, choices):
    device = fast_backend.device
    ids = torch.tensor(choices, device=device).expand(70, -1)
    Mixture(fast_backend, name, 4, 128, 64).check(tokens(70, 128, device), ids, torch.rand(ids.shape, device=device))


@pytest.mark.parametrize("name", KINDS)
def test_many_experts(fast_backend, name):
    mixture = Mixture(fast_backend, name, 300, 64, 32)
    for count in (1, 40):
        mixture.check(tokens(count, 64, fast_backend.device), *routing(count, 300, 8, fast_backend.device))


@pytest.mark.parametrize("name", [*KINDS, "mxfp4"])
@pytest.mark.parametrize("options", [{"limit": 0.5}, {"alpha": 1.702}, {"limit": 1, "alpha": 1.702}], ids=str)
def test_gating_and_biases(backend, name, options):
    device = backend.device
    first, second = biases(3, 136, 72, device, torch.float32 if "limit" in options else torch.bfloat16)
    pair = (first, second) if len(options) == 2 else (first, None) if "limit" in options else (None, second)
    Mixture(backend, name, 3, 136, 72, biases=pair, **options).check(tokens(6, 136, device), *routing(6, 3, 2, device))


def test_the_limit_caps_the_gate_only_from_above(backend):
    gate_up = torch.tensor([[[5.0], [-5], [5], [-5]]]).to(backend.device, torch.bfloat16)
    layer = Experts(gate_up, torch.tensor([[[1.0, 64]]]).to(gate_up), limit=2)
    one = torch.ones(1, 1, device=backend.device)
    silu = torch.nn.functional.silu(torch.tensor([2.0, -5])).tolist()
    assert layer(one, torch.zeros_like(one).int(), one).item() == pytest.approx(2 * silu[0] - 128 * silu[1], rel=1e-5)


@pytest.mark.parametrize("element", ["e4m3", "int8"])
@pytest.mark.parametrize("options", [{"input_scales": (1, 2)}, {"input_scales": (None, 2)}, {"amax_cap": 0.1}], ids=str)
def test_static_and_capped_scales_saturate(backend, element, options):
    if "input_scales" in options:
        unit = 0.15 / (448 if element == "e4m3" else 127)
        options = {"input_scales": tuple(each and each * unit for each in options["input_scales"])}
    mixture = Mixture(backend, f"{element}:row", 3, 144, 80, activations=f"{element}:tensor", **options)
    mixture.check(tokens(9, 144, backend.device), *routing(9, 3, 2, backend.device))


@pytest.mark.parametrize(("weights", "activations"), [("int8:row", "int8:tensor"), (BLOCKS, BLOCKS)])
def test_dynamic_scales_never_span_rows(backend, weights, activations):
    mixture = Mixture(backend, weights, 2, 128, 128, activations=activations)
    x = tokens(6, 128, backend.device)
    x[0] *= 1000
    inputs = x, *routing(6, 2, 2, backend.device)
    by_row = Experts(mixture.gate_up, mixture.down, mixtures.by_row(activations))
    assert_same_bits(mixture.check(*inputs), by_row(*inputs))


@pytest.mark.parametrize("activations", [f"{GROUPS}:e8m0", "e4m3:1x64", "e4m3:row"])
def test_other_activations(backend, activations):
    mixture = Mixture(backend, BLOCKS, 3, 256, 128, activations=activations)
    mixture.check(tokens(5, 256, backend.device), *routing(5, 3, 2, backend.device))


def test_the_two_products_may_differ_in_format(backend):
    mixture = Mixture(backend, "mxfp4", 3, 128, 64)
    for format in ("int8:row", "bfloat16"):
        mixture.down = mixtures.stack(3, 128, 64, format, backend.device)
        mixture.layer = Experts(mixture.gate_up, mixture.down)
        mixture.check(tokens(5, 128, backend.device), *routing(5, 3, 2, backend.device))


@pytest.mark.parametrize("name", KINDS)
def test_parts_of_the_experts_add_up(backend, name):
    device = backend.device
    mixture = Mixture(backend, name, 6, 128, 64)
    x, (ids, weights) = tokens(7, 128, device, torch.float32), routing(7, 6, 3, device)
    y = 0
    for first, count in ((0, 1), (1, 0), (1, 5)):
        stacks = (w.narrow(0, first, count) for w in (mixture.gate_up, mixture.down))
        y += Experts(*stacks, mixture.activations, first_expert=first, total_experts=6)(x, ids, weights)
    mixture.assert_result(y, x, ids, weights)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_other_ids_add_nothing(backend, name, dtype):
    device, info = backend.device, torch.iinfo(dtype)
    mixture = Mixture(backend, name, 3, 128, 64, first_expert=2, biases=biases(3, 128, 64, device))
    wrong = [-1, 1, 5, info.max, info.min, 2**32 + 2 if dtype == torch.int64 else 2**16 + 2]
    ids = torch.tensor([wrong, [2, *wrong[:4], 4], wrong[::-1], [*wrong[1:], 3]], dtype=dtype, device=device)
    weights = torch.rand(ids.shape, device=device).where((ids >= 2) & (ids < 5), torch.nan)
    x = tokens(4, 128, device)
    x[::2] = torch.nan
    assert not mixture.check(x, ids, weights)[::2].any()
    assert not mixture.layer(x[:1], ids[:1], weights[:1]).any()


@pytest.mark.parametrize("name", [*KINDS, "fp8-tensor"])
def test_padding_never_leaks(backend, name):
    device = backend.device
    layer = Mixture(backend, name, 2, 128, 64).layer
    x, inputs = tokens(8, 128, device), routing(8, 2, 2, device)
    results = []
    for filler in (0, torch.nan, torch.inf):
        x[5:] = filler
        results.append(layer(x, *inputs))
        assert_same_bits(results[-1][:5], results[0][:5])
    assert not results[0][5:].any()
    assert results[1][5:].isnan().all()


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("count", "hidden", "inner", "top_k"), [(0, 256, 64, 2), (3, 0, 8, 2), (3, 8, 0, 2), (3, 8, 8, 0)]
)
def test_empty_extents(backend, name, count, hidden, inner, top_k):
    layer = Mixture(backend, name, 2, hidden, inner).layer
    y = layer(tokens(count, hidden, backend.device), *routing(count, 2, top_k, backend.device))
    assert_same_bits(y, torch.zeros(count, hidden, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("layout", [(0, 16, 1), (1, 3, 1), (0, 0, 2)], ids=str)
def test_strided_and_unaligned_inputs(backend, name, layout):
    mixture = Mixture(backend, name, 4, 128, 64)
    ids, weights = routing(6, 4, 2, backend.device)
    inputs = tokens(6, 128, backend.device), ids.int(), weights.half()
    offset, row_gap, step = layout
    mixture.check(*(operands.embedded(each, offset=offset, row_gap=row_gap, step=step) for each in inputs))


def test_leading_dimensions(device):
    layer = Experts(mixtures.stack(4, 64, 32, "mxfp4", device), mixtures.stack(4, 32, 32, "mxfp4", device))
    inputs = tokens(6, 32, device), *routing(6, 4, 2, device)
    y = layer(*inputs).view(2, 3, 32)
    assert_same_bits(layer(*(each.view(2, 3, -1) for each in inputs)), y)
    assert_same_bits(layer(*(each.view(2, 3, -1).transpose(0, 1) for each in inputs)), y.transpose(0, 1))
    assert_same_bits(layer(*(each[0] for each in inputs)), layer(*(each[:1] for each in inputs))[0])


def test_choices_are_summed_in_their_order(backend):
    # silu(32) is 32, so that each expert gives 1.
    gate_up = torch.tensor([[32.0], [2**-5]]).expand(3, 2, 1).to(backend.device, torch.bfloat16)
    layer = Experts(gate_up, gate_up.new_ones(3, 1, 1))
    weights = torch.tensor([[2.0**25, 1, -(2.0**25)], [2.0**25, -(2.0**25), 1]], device=backend.device)
    ids = torch.tensor([[0, 2, 1], [1, 2, 0]], device=backend.device)
    assert layer(weights.new_ones(2, 1), ids, weights).flatten().tolist() == [0, 1]


@pytest.mark.parametrize("name", ["int4", "fp8-block", "int8", "fp8-tensor", "bfloat16"])
@pytest.mark.usefixtures("two_threads")
def test_bits_repeat_and_can_be_batch_invariant(fast_backend, name, request):
    device = fast_backend.device
    # On a CPU, a large call takes half a second.
    is_large = device.type == "cuda" or name in ("int4", "fp8-block")
    count, hidden, inner, repeats = (2048, 1024, 512, 19) if is_large else (200, 256, 128, 2)
    layer = Mixture(fast_backend, name, 16, hidden, inner).layer
    inputs = tokens(count, hidden, device), *routing(count, 16, 4, device)
    y = layer(*inputs)
    for _ in range(repeats):
        assert_same_bits(layer(*inputs), y)
    request.getfixturevalue("batch_invariant")
    y = layer(*inputs)
    for rows in (torch.randperm(count), torch.tensor([7]), torch.arange(32), torch.arange(33)):
        assert_same_bits(layer(*(each[rows.to(device)] for each in inputs)), y[rows.to(device)])


@pytest.mark.parametrize("name", ["fp8-block", "int4"])
def test_long_prompts_go_in_chunks(fast_backend, name, request):
    device = fast_backend.device
    mixture = Mixture(fast_backend, name, 8, 32, 32, first_expert=8)
    assert octad.explain(mixture.layer, 2049, top_k=64).endswith("in chunks of 683 tokens")
    inputs = tokens(2049, 32, device), *routing(2049, 128, 64, device)
    mixture.check(*inputs)
    request.getfixturevalue("batch_invariant")
    across_chunks = slice(681, 685)
    assert_same_bits(mixture.layer(*(each[across_chunks] for each in inputs)), mixture.layer(*inputs)[across_chunks])


@pytest.mark.parametrize("name", KINDS)
def test_workspace_grows_with_choices_up_to_a_cap(gpu_backend, name):
    device = gpu_backend.device

    def extra_bytes(experts, count, hidden=256):
        layer = Mixture(gpu_backend, name, experts, hidden, 128).layer
        inputs = torch.zeros(count, hidden, dtype=torch.bfloat16, device=device), *routing(count, experts, 4, device)
        torch.cuda.reset_peak_memory_stats()
        result_bytes = layer(*inputs).nbytes
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() - result_bytes

    assert extra_bytes(128, 8192) <= 2 * extra_bytes(4, 8192)
    assert extra_bytes(4, 40_000, 8192) <= 2**30 + 2**21


@pytest.mark.parametrize("name", [*KINDS, "mxfp4", "e4m3:64x64", "uint4:1x64*"])
def test_weights_that_are_not_packed(backend, name):
    device = backend.device
    options = {"limit": 2, "alpha": 1.702, "biases": biases(3, 136, 72, device), "first_expert": 1}
    mixture = Mixture(backend, name, 3, 136, 72, **options)
    x, (ids, weights) = tokens(5, 136, device), routing(5, 4, 2, device)
    y = run_experts(x, mixture.gate_up, mixture.down, ids, weights, mixture.activations, **options)
    mixture.assert_result(y, x, ids, weights)


def _gate_up_of_ones(down):
    """For tokens of ones: silu(32) is 32, so that each hidden value is 1."""
    _, hidden, inner = down.shape
    device = down.codes.device
    scales = torch.tensor([32.0, 2**-5], device=device).repeat_interleave(inner).view(1, -1, 1)
    codes = torch.zeros(1, 2 * inner, hidden, device=device).index_fill(2, torch.tensor(0, device=device), 1)
    return QTensor.from_codes(codes.to(torch.float8_e4m3fn), scales, "e4m3:row")


def _of_ones(layer, dtype=torch.bfloat16):
    one = torch.ones(1, 1, device=layer._stacks[0].buffer.device)
    return layer(one.expand(1, layer.hidden_size).to(dtype), 0 * one.int(), one)


def _through_down(down, activations=None):
    """The product of ones and `down`, `[1, N, K]`."""
    layer = Experts(_gate_up_of_ones(down), down, activations)
    return lambda dtype=torch.bfloat16: _of_ones(layer, dtype).unique().tolist()


def test_fp8_weights_on_any_hardware(backend):
    down = operands.from_numbers(torch.ones(1, 128, 128, device=backend.device), 0.5)
    layer = Experts(_gate_up_of_ones(down), down, GROUPS)
    assert _of_ones(layer).unique().tolist() == [64]
    assert layer._stacks[1].buffer.nbytes <= 1.1 * 128 * 128


@pytest.mark.parametrize("activations", [GROUPS, None])
def test_reloading_moves_no_buffer_and_reaches_a_graph(backend, activations):
    first, second = (
        operands.from_numbers(torch.ones(1, 128, 128, device=backend.device), scale) for scale in (1.0, 2.0)
    )
    layer = Experts(_gate_up_of_ones(first), first, activations)
    checkpoint = Experts(_gate_up_of_ones(second), second, activations).cpu().state_dict()
    places = [each.buffer.data_ptr() for each in layer._stacks]
    replay = backend.replayer(lambda: _of_ones(layer))
    assert replay().unique().tolist() == [128]
    for _ in range(2):
        layer.load_state_dict(checkpoint)
        assert replay().unique().tolist() == [256]
    assert [each.buffer.data_ptr() for each in layer._stacks] == places


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_act_order_across_ranks(backend, dtype):
    scales = torch.tensor([[1, 4]], dtype=torch.float16, device=backend.device)
    down = stacked([weight_operands.constant(64, 256, scales, group_index=torch.arange(256, device=scales.device) % 2)])
    assert [_through_down(down.narrow(2, start, 128))(dtype) for start in (0, 128)] == [[320], [320]]


@pytest.mark.parametrize("name", ["fp8-block", "int4", "uint4:1x64*", "nvfp4"])
def test_shards_that_cut_blocks_add_up(backend, name):
    device = backend.device
    mixture = Mixture(backend, name, 3, 128, 192, activations=None)
    x, (ids, weights) = tokens(5, 128, device, torch.float32), routing(5, 3, 2, device)
    whole, y = mixture.gate_up, 0
    whole = whole.to(format=GROUPS) if name == "fp8-block" else whole
    for start, length in ((0, 72), (72, 120)):
        parts = {key: getattr(whole, key) for key in ("codes", "scales", "zeros", "global_scale")}
        parts = {
            key: part if part is None else torch.cat([part.narrow(1, half + start, length) for half in (0, 192)], 1)
            for key, part in parts.items()
        }
        gate_up = QTensor.from_codes(format=whole.format, group_index=whole.group_index, **parts)
        y += Experts(gate_up, mixture.down.narrow(2, start, length))(x, ids, weights)
    mixture.assert_result(y, x, ids, weights)


@pytest.mark.parametrize("name", [*KINDS, "nvfp4", "uint4:1x64*"])
@pytest.mark.parametrize("count", [1, 150])
def test_one_graph_serves_any_routing_and_new_weights(gpu_backend, name, count):
    device = gpu_backend.device
    mixture, other = (Mixture(gpu_backend, name, 8, 256, 128) for _ in range(2))
    x, (ids, weights) = tokens(count, 256, device), routing(count, 8, 2, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = mixture.layer(x, ids, weights)
    for new in (ids.clone(), torch.full_like(ids, 7), torch.full_like(ids, -1), routing(count, 12, 2, device)[0]):
        x.copy_(tokens(count, 256, device))
        ids.copy_(new)
        graph.replay()
        mixture.assert_result(y, x, ids, weights)
        assert_same_bits(y, mixture.layer(x, ids, weights))
    for _ in range(2):
        mixture.layer.load(other.gate_up, other.down)
        graph.replay()
        assert_same_bits(y, other.layer(x, ids, weights))
