"""A layer of experts as a torch module: making, loading, saving, moving and compiling it."""

import copy
import io

import pytest
import torch

import mixtures
import octad
import reference
from mixtures import routing, stack, tokens
from octad import QTensor
from octad.nn import Experts
from reference import BLOCKS, GROUPS, assert_same_bits

FORMATS = [BLOCKS, "int8:row", "e4m3:tensor", "e4m3fnuz:128x128", "mxfp8", "uint4:1x128", "int3:1x32*", "mxfp4"]
FORMATS += ["nvfp4", "bfloat16"]
EXPERTS, HIDDEN, INNER = 3, 136, 40


def stacks(format, device="cpu"):
    return stack(EXPERTS, 2 * INNER, HIDDEN, format, device), stack(EXPERTS, HIDDEN, INNER, format, device)


def make(format, device="cpu"):
    """With every option that the format can have."""
    options = {"limit": 3, "alpha": 1.702, "first_expert": 1}
    options["biases"] = tuple(torch.randn(EXPERTS, n).to(device, torch.bfloat16) for n in (2 * INNER, HIDDEN))
    if format == "int8:row":
        options |= {"activations": "int8:tensor", "input_scales": tuple((torch.rand(2) / 50 + 0.01).tolist())}
    return Experts(*stacks(format, device), **({"activations": GROUPS} if format == BLOCKS else {}), **options)


def inputs(device="cpu", count=5, dtype=torch.bfloat16):
    return tokens(count, HIDDEN, device, dtype), *routing(count, EXPERTS + 1, 2, device)


def assert_same_state(actual, expected):
    actual, expected = actual.state_dict(), expected.state_dict()
    assert list(actual) == list(expected)
    for key, tensor in expected.items():
        assert torch.equal(actual[key].cpu().view(torch.uint8), tensor.cpu().view(torch.uint8)), key


def assert_same_layer(actual, expected, device="cpu"):
    assert_same_state(actual, expected)
    given = inputs(device)
    assert_same_bits(actual(*given), expected(*given))


@pytest.mark.parametrize("format", FORMATS)
def test_state_is_that_of_a_linear_for_each_expert(device, format):
    weights = stacks(format, device)
    state = Experts(*weights).state_dict()
    for name, w in zip(("gate_up_proj", "down_proj"), weights, strict=True):
        if format == "bfloat16":
            assert_same_bits(state.pop(name), w)
            continue
        each = [octad.nn.Linear(w._matrix(expert)).state_dict() for expert in range(EXPERTS)]
        for key in each[0]:
            expected = torch.stack([own[key] for own in each])
            assert torch.equal(state.pop(key.replace("weight", name)).view(torch.uint8), expected.view(torch.uint8))
    assert not state


def test_the_keys_are_those_of_transformers():
    assert list(make(BLOCKS).state_dict()) == [
        *("gate_up_proj", "gate_up_proj_scale_inv", "down_proj", "down_proj_scale_inv"),
        *("gate_up_proj_bias", "down_proj_bias"),
    ]
    assert "down_proj_input_scale" in make("int8:row").state_dict()


@pytest.mark.parametrize("format", FORMATS)
def test_copies_and_loaded_state_give_the_same_bits(device, format):
    layer, file = make(format, device), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    loaded, assigned, emptied = make(format, device), make(format).to("meta"), make(format).to("meta")
    loaded.load_state_dict({key: tensor.cpu() for key, tensor in layer.state_dict().items()})
    assigned.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    emptied.to_empty(device=device).load_state_dict(layer.state_dict())
    twin = copy.deepcopy(layer)
    for other in (torch.load(file, weights_only=False), loaded, assigned, emptied, twin, copy.deepcopy(layer).cpu()):
        assert_same_layer(other.to(device), layer, device)
    twin.load(*stacks(format))
    assert_same_layer(layer, loaded, device)


@pytest.mark.parametrize("format", FORMATS)
def test_load_keeps_the_buffers_and_leaves_the_callers_tensors(device, format):
    first, second = stacks(format, device), stacks(format)
    before = mixtures.values(first[0])
    layer = Experts(*first)
    places = [each.buffer.data_ptr() for each in layer._stacks]
    layer.load(*second)
    assert [each.buffer.data_ptr() for each in layer._stacks] == places
    assert_same_layer(layer, Experts(*second).to(device), device)
    assert torch.equal(mixtures.values(first[0]), before)


def test_weights_take_little_more_than_their_bits():
    for format, bits in ((BLOCKS, 8), ("uint4:1x128", 4), ("bfloat16", 16)):
        layer = Experts(stack(1, 1024, 512, format), stack(1, 512, 512, format))
        assert sum(each.buffer.nbytes for each in layer._stacks) <= 1.1 * 1536 * 512 * bits / 8


def test_making_a_layer_takes_no_second_copy(gpu):
    floats = [torch.randn(32, n, 512, device=gpu, dtype=torch.bfloat16) for n in (1024, 512)]
    codes = [octad.quantize(each, "uint4:1x128") for each in floats]
    for build in (lambda: Experts(*codes), lambda: Experts.from_float(*floats, "int4")):
        torch.cuda.reset_peak_memory_stats()
        layer = build()
        spare = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        assert spare <= sum(each.buffer.nbytes for each in layer._stacks) / 4
        del layer


@pytest.mark.parametrize("scheme", mixtures.SCHEMES)
def test_from_float_quantizes_each_expert(device, scheme):
    floats, (format, activations) = stacks("bfloat16", device), mixtures.formats_of(scheme)
    expected = Experts(*(octad.quantize(each, format) for each in floats), activations, limit=2)
    assert_same_layer(Experts.from_float(*floats, scheme, limit=2), expected, device)


def test_casts_touch_only_biases_and_float_weights():
    layer = make("int8:row")
    scales = [scale.clone() for scale in layer.input_scales]
    assert [bias.dtype for bias in layer.half().biases] == [torch.float16] * 2
    assert all(map(torch.equal, layer.input_scales, scales))
    layer = make("bfloat16")
    assert layer.float().state_dict()["down_proj"].dtype == torch.bfloat16
    assert layer.half()(*inputs(dtype=torch.float16)).dtype == torch.float16
    with pytest.raises(ValueError, match=r"Experts\.to: dtype: expected .*, got float64"):
        layer.double()


def test_a_layer_on_the_meta_device_gives_shapes():
    layer = Experts(*(each.to("meta") for each in stacks("uint4:1x32*")))
    assert layer(*inputs("meta")).shape == (5, HIDDEN)
    assert layer.state_dict()["down_proj_g_idx"].shape == (EXPERTS, INNER)


def test_a_layer_without_experts_has_no_state():
    layer = Experts(*(each.narrow(0, 0, 0) for each in stacks("uint4:1x32*")))
    layer.load_state_dict(copy.deepcopy(layer).state_dict())
    assert not layer(*inputs()).any()


@pytest.mark.parametrize("format", ["int8:row", "uint4:1x128", "bfloat16"])
def test_compiles_as_one_graph(device, format):
    torch.compiler.reset()
    layer = make(format, device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (3, 130):
        given = inputs(device, count)
        assert_same_bits(compiled(*given), layer(*given))


def test_explain_and_repr(backend):
    layer = make(BLOCKS, backend.device)
    assert ": " in octad.explain(layer, 1, top_k=2)
    assert octad.explain(layer, 0) == "none: the result is empty"
    assert octad.explain(layer, top_k=0) == "none: the result is zero"
    assert repr(layer) == (
        "Experts(num_experts=3, hidden_size=136, intermediate_size=40, bias=True, weights=e4m3:128x128, "
        "activations=e4m3:1x128, limit=3, alpha=1.702, first_expert=1)"
    )
    with pytest.raises(ValueError, match="explain: top_k: expected an integer from 0"):
        octad.explain(layer, top_k=-1)


def test_values_out_of_range_name_their_tensor():
    gate_up, down = stacks("uint4:1x32*")
    down.zeros[2, 5, 1] = 16
    with pytest.raises(
        ValueError, match=r"Experts: down\[2\]\.zeros: expected values from 0 to 15, got 16 at \[5, 1\]"
    ):
        Experts(gate_up, down)
    gate_up, down = stacks("mxfp4")
    layer = Experts(gate_up, down)
    gate_up.codes[1, 2, 3] = 99
    with pytest.raises(ValueError, match=r"load: gate_up\.codes: expected values from 0 to 15, got 99 at \[1, 2, 3\]"):
        layer.load(gate_up, down)


def test_a_refused_load_changes_nothing():
    layer = make("uint4:1x32*")
    before, (gate_up, down) = copy.deepcopy(layer), stacks("uint4:1x32*")
    with pytest.raises(ValueError, match=r"load: down: expected shape \[3, 136, 40\], got \[2, 136, 40\]"):
        layer.load(gate_up, down.narrow(0, 0, 2))
    down.group_index[-1] = 0
    with pytest.raises(ValueError, match="group_index: expected groups that fit 64 columns"):
        layer.load(gate_up, down)
    state = make("uint4:1x32*").state_dict()
    del state["down_proj_scale"]
    with pytest.raises(RuntimeError, match=r"down_proj_scale.*expected a tensor"):
        layer.load_state_dict(state, strict=False)
    assert_same_layer(layer, before)
    assert layer.load_state_dict({"other": 1}, strict=False).missing_keys == list(layer.state_dict())


@pytest.mark.parametrize(("format", "part"), [("int4:1x32*", "group_index"), ("uint4:1x32", "zero_point")])
def test_parts_without_room_are_never_dropped(format, part):
    with pytest.raises(RuntimeError, match=part):
        make("int4:1x32").load_state_dict(make(format).state_dict(), strict=False)


def test_experts_whose_groups_need_different_room():
    gate_up, down = stacks("uint4:1x32*")
    down.group_index[1] = 0
    given = inputs(dtype=torch.float32)
    expected = Experts(gate_up, QTensor.from_codes(**_per_column(down)))(*given)
    assert reference.relative_l2(Experts(gate_up, down)(*given), expected.double()) <= 1e-5


def _per_column(w):
    index = w.group_index.long()[:, None].expand(w.shape)
    parts = {"scales": w.scales.gather(2, index), "zeros": w.zeros.gather(2, index)}
    return {"codes": w.codes, "format": "uint4:1x1", **parts}


_GATE_UP, _DOWN = (octad.quantize(torch.ones(2, n, k), "int8:row") for n, k in ((8, 16), (16, 4)))
_FLOATS = {"gate_up": torch.ones(2, 8, 16).half(), "down": torch.ones(2, 16, 4).half()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gate_up": _GATE_UP.narrow(1, 0, 7)}, r"gate_up: expected shape \[E, 2I, H\], got \[2, 7, 16\]"),
        ({"down": _GATE_UP}, r"down: expected shape \[2, 16, 4\], got \[2, 8, 16\]"),
        ({"down": _DOWN.to("meta")}, "down: expected device cpu, got meta"),
        ({"down": torch.ones(2, 16, 4)}, "down: expected dtype float16 or bfloat16, got float32"),
        ({**_FLOATS, "down": _FLOATS["down"].bfloat16()}, "down: expected dtype float16, got bfloat16"),
        ({**_FLOATS, "activations": GROUPS}, "activations: expected none for float weights"),
        ({"activations": GROUPS}, "activations: expected a format of int8"),
        ({"input_scales": (1, 1)}, "input_scale: expected none without a format for the activations"),
        ({"input_scales": 1.0}, "input_scales: expected a pair"),
        ({"biases": (None, torch.ones(16))}, r"biases: expected shape \[2, 16\], got \[16\]"),
        ({"limit": 0}, "limit: expected a positive number, got 0"),
        ({"limit": "7"}, "limit: expected a number, got str"),
        ({"alpha": torch.nan}, "alpha: expected a finite number, got nan"),
        ({"first_expert": -1}, "first_expert: expected an integer from 0"),
        ({"total_experts": 1}, "total_experts: expected an integer from the layer's 2"),
        (
            {"gate_up": torch.ones(4097, 2, 1).half(), "down": torch.ones(4097, 1, 1).half()},
            "gate_up: expected at most 4096 experts, got 4097",
        ),
    ],
)
def test_refused_layers(changes, message):
    with pytest.raises(ValueError, match=f"^Experts: {message}"):
        Experts(**{"gate_up": _GATE_UP, "down": _DOWN, **changes})


_CALL = {"x": torch.ones(3, 16), "expert_ids": torch.zeros(3, 2).int(), "expert_weights": torch.ones(3, 2)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(3, 8)}, r"x: expected shape \[\.\.\., 16\], got \[3, 8\]"),
        ({"x": torch.ones(3, 16).double()}, "x: expected dtype .*, got float64"),
        ({"x": torch.ones(3, 16).to_sparse()}, "x: expected a dense tensor"),
        ({"expert_ids": [[0, 1]] * 3}, "expert_ids: expected a tensor, got list"),
        ({"expert_ids": torch.zeros(3, 2).short()}, "expert_ids: expected dtype int32 or int64, got int16"),
        ({"expert_ids": torch.zeros(4, 2).int()}, r"expert_ids: expected shape \[3, 2\], got \[4, 2\]"),
        ({"expert_weights": torch.ones(3, 1)}, r"expert_weights: expected shape \[3, 2\], got \[3, 1\]"),
        ({"expert_weights": torch.ones(3, 2, device="meta")}, "expert_weights: expected device cpu, got meta"),
    ],
)
def test_refused_calls(changes, message):
    with pytest.raises(ValueError, match=f"^experts: {message}"):
        Experts(_GATE_UP, _DOWN)(**{**_CALL, **changes})
