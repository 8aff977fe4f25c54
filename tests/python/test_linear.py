"""The layer as a torch module. Its products are checked in test_matmul.py."""

import copy
import io
import pickle

import pytest
import torch

import octad
import operands
import reference
from backends import activations_for
from reference import BLOCKS, GROUPS, SCHEMES, assert_same_bits

N, K = 136, 272


def make_layer(device):
    w, bias = operands.weights(N, K, device=device), operands.floats(N, device=device)
    return octad.nn.Linear(w, bias, GROUPS), w, bias


def make_static_layer(device, input_scale=0.0123):
    w = operands.weights(N, K, device=device, format="int8:row")
    return octad.nn.Linear(w, operands.floats(N, device=device), "int8:tensor", input_scale=input_scale)


def assert_holds(layer, w):
    state = layer.state_dict()
    assert_same_bits(state["weight"], w.codes)
    assert_same_bits(state["weight_scale_inv"], w.scales)


def test_from_float_quantizes_a_copy(backend):
    linear = torch.nn.Linear(K, N, device=backend.device, dtype=torch.float16).eval()
    layer = octad.nn.Linear.from_float(linear, "fp8-block")
    w, bias = reference.quantize(linear.weight, BLOCKS), linear.bias.detach().clone()
    torch.nn.init.zeros_(linear.bias)
    x = operands.floats(5, K, device=backend.device, dtype=torch.float16)
    assert_holds(layer, w)
    backend.assert_result("layer", layer(x), x, w, bias)
    assert (layer.in_features, layer.out_features, layer.training) == (K, N, False)
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device) == ((N, K), torch.float16, backend.device)


def test_a_scheme_without_activations_leaves_them_alone(backend):
    linear = torch.nn.Linear(K, N, bias=False, device=backend.device)
    layer = octad.nn.Linear.from_float(linear, octad.Scheme(BLOCKS, None))
    x = operands.floats(5, K, device=backend.device)
    backend.assert_weight_only(layer(x), x, reference.quantize(linear.weight, BLOCKS))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_are_kept_once_at_a_byte_each(device, scheme):
    layer = octad.nn.Linear.from_float(torch.nn.Linear(1024, 512, bias=False, device=device), scheme)
    tensors = [*layer.parameters(), *(value for value in vars(layer).values() if isinstance(value, torch.Tensor))]
    assert 512 * 1024 <= sum(tensor.nbytes for tensor in tensors) <= 1.01 * 512 * 1024
    assert not list(layer.buffers()), "other libraries would save or broadcast a buffer"


def test_the_weight_cannot_be_mistaken_for_values():
    layer, _, _ = make_layer("cpu")
    with pytest.raises(TypeError, match="is packed"):
        torch.nn.functional.linear(torch.ones(1, K), layer.weight)


@pytest.mark.parametrize(("n", "k"), [(0, 5), (5, 0), (1, 1), (7, 127), (128, 128), (129, 129), (264, 400)])
def test_state_dict_has_the_standard_layout(backend, n, k):
    codes = torch.randint(256, (n, k), dtype=torch.uint8, device=backend.device).view(torch.float8_e4m3fn)
    w = octad.QTensor.from_codes(codes, operands.weights(n, k, device=backend.device).scales, BLOCKS)
    layer = octad.nn.Linear(w, torch.ones(n, device=backend.device))
    assert list(layer.state_dict()) == ["weight", "weight_scale_inv", "bias"]
    assert_holds(layer, w)


@pytest.mark.parametrize(
    ("format", "key", "shape"),
    [
        ("e4m3:row", "weight_scale", (N, 1)),
        ("e4m3:tensor", "weight_scale", (1,)),
        ("int8:row", "weight_scale", (N, 1)),
        ("int8:128x128", "weight_scale_inv", (2, 3)),
        ("e4m3fnuz:64x64", "weight_scale_inv", (3, 5)),
        ("mxfp8", "weight_scale_inv", (N, 9)),
    ],
    ids=str,
)
def test_each_format_is_saved_and_loaded_as_checkpoints_have_it(backend, format, key, shape):
    w, other = (operands.weights(N, K, device=backend.device, format=format) for _ in range(2))
    source, target = (octad.nn.Linear(each, None, activations_for(w)) for each in (w, other))
    state = source.state_dict()
    assert list(state) == ["weight", key]
    assert_same_bits(state["weight"], w.codes)
    assert_same_bits(state[key], w.scales.view(shape))

    target.load_state_dict({"weight": state["weight"], key: state[key].squeeze().cpu()})
    x = operands.floats(3, K, device=backend.device)
    assert_same_bits(target(x), source(x))
    assert_same_bits(saved_and_loaded(source)(x), source(x))


def test_input_scale_is_saved_and_loaded_in_place(device):
    source, target = make_static_layer("cpu"), make_static_layer(device, torch.tensor(2.0, device=device).half())
    state, address = source.state_dict(), target.input_scale.data_ptr()
    assert list(state) == ["weight", "weight_scale", "input_scale", "bias"]
    target.load_state_dict(state)
    assert target.input_scale.data_ptr() == address
    assert_same_bits(target.input_scale, torch.tensor([0.0123]))

    with pytest.raises(RuntimeError, match=r"input_scale: expected one element, got shape \[2\]"):
        target.load_state_dict(make_static_layer("cpu").state_dict() | {"input_scale": torch.ones(2)})
    assert_same_bits(target.state_dict()["weight"], state["weight"])
    del state["input_scale"]
    assert target.load_state_dict(state, strict=False).missing_keys == ["input_scale"]


def test_input_scale_is_a_copy_that_moves_with_the_layer_and_is_never_cast(device):
    given = torch.tensor(0.0123)
    layer = make_static_layer("cpu", given)
    given.zero_()
    for each in (layer.to(device, torch.bfloat16), layer.half(), copy.deepcopy(layer), saved_and_loaded(layer)):
        assert each.input_scale.device == device
        assert_same_bits(each.input_scale, torch.tensor([0.0123]))


@pytest.mark.parametrize("assign", [False, True])
def test_a_static_layer_on_the_meta_device_can_be_filled(assign):
    source, layer, x = make_static_layer("cpu"), make_static_layer("cpu", 1).to("meta"), torch.randn(3, K)
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    assert_same_bits(layer(x), source(x))


def test_a_pickle_may_lack_the_options():
    layer, x = make_layer("cpu")[0], torch.randn(3, K)
    state = {name: value for name, value in layer.__getstate__().items() if name not in ("_input_scale", "_amax_cap")}
    bare = object.__new__(octad.nn.Linear)
    bare.__setstate__(state)
    assert_same_bits(bare(x), layer(x))


def test_load_state_dict_writes_in_place_from_any_device(device):
    (target, _, _), (source, w, bias) = make_layer(device), make_layer("cpu")
    addresses = (target._packed.data_ptr(), target.bias.data_ptr())
    torch.nn.Sequential(target).load_state_dict(torch.nn.Sequential(source).state_dict())
    assert_holds(target, w)
    assert_same_bits(target.bias, bias)
    assert (target._packed.data_ptr(), target.bias.data_ptr()) == addresses


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(N, K)}, "codes: expected dtype float8_e4m3fn, got float32"),
        ({"weight": torch.ones(N + 1, K).to(torch.float8_e4m3fn)}, r"expected shape \[136, 272\], got \[137, 272\]"),
        ({"weight_scale_inv": torch.ones(3, 2)}, r"scales: expected shape \[2, 3\], got \[3, 2\]"),
        ({"weight_scale_inv": None}, "weight_scale_inv: .*scales: expected a tensor"),
    ],
)
def test_a_bad_state_dict_changes_nothing(change, message):
    layer, w, bias = make_layer("cpu")
    state = {key: value for key, value in (make_layer("cpu")[0].state_dict() | change).items() if value is not None}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_holds(layer, w)
    assert_same_bits(layer.bias, bias)


def test_missing_and_unexpected_keys_are_reported():
    layer, _, bias = make_layer("cpu")
    result = layer.load_state_dict({"bias": bias, "input_scale": torch.ones(())}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["weight", "weight_scale_inv"], ["input_scale"])


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_on_the_meta_device_can_be_filled(assign):
    source, w, _ = make_layer("cpu")
    layer = octad.nn.Linear.from_float(torch.nn.Linear(K, N, device="meta"), "fp8-block")
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    assert_holds(layer, w)


def saved_and_loaded(layer, **options):
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    return torch.load(file, weights_only=False, **options)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), saved_and_loaded]
)
def test_a_copy_is_equal_and_independent(device, duplicate):
    layer, w, _ = make_layer(device)
    x = operands.floats(3, K, device=device)
    twin, expected = duplicate(layer), layer(x)
    layer.load(operands.weights(N, K, device=device))
    assert_holds(twin, w)
    assert_same_bits(twin(x), expected)


def test_moving_between_devices_packs_anew(gpu_backend):
    layer, w, bias = make_layer("cpu")
    x = operands.floats(3, K, device="cpu")
    on_cpu = layer(x)
    device = gpu_backend.device
    y = torch.nn.Sequential(layer).cuda()(x.to(device))
    gpu_backend.assert_result("layer", y, x.to(device), w.to(device), bias.to(device))
    assert_same_bits(saved_and_loaded(layer, map_location="cpu")(x), on_cpu)
    assert_same_bits(layer.to("cpu")(x), on_cpu)


def test_casts_leave_codes_and_scales_alone(device):
    layer, w, _ = make_layer(device)
    address = layer._packed.data_ptr()
    for cast, dtype in [(layer.half, torch.float16), (lambda: layer.to(device, torch.float32), torch.float32)]:
        assert cast() is layer
        assert layer.bias.dtype == layer.weight.dtype == dtype
        assert layer._packed.data_ptr() == address
        assert_holds(layer, w)


def test_load_is_seen_by_the_very_next_call(backend):
    layer, _, bias = make_layer(backend.device)
    x = operands.floats(4, K, device=backend.device)
    versions = [operands.weights(N, K, device=backend.device) for _ in range(4)]
    results = []
    for w in versions:
        layer.load(w)
        results.append(layer(x))
    for y, w in zip(results, versions, strict=True):
        backend.assert_result("layer", y, x, w, bias)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_explain_names_the_selected_family(backend, scheme):
    layer = octad.nn.Linear.from_float(torch.nn.Linear(K, N, device=backend.device), scheme)
    for tokens in (1, 16, 4096):
        kernel, _, reason = octad.explain(layer, tokens=tokens).partition(": ")
        assert kernel.startswith(backend.name)
        assert ("activations quantized" in reason) == backend.has_arithmetic(SCHEMES[scheme])


def test_a_backward_pass_is_not_cut_silently():
    y = make_layer("cpu")[0](torch.ones(1, K, requires_grad=True))
    with pytest.warns(UserWarning, match="octad::linear"):
        y.sum().backward()
