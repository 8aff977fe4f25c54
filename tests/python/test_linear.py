"""The layer as a torch module. Its products are checked in test_matmul.py."""

import copy
import io
import pickle

import pytest
import torch

import octad
import operands
import reference
from reference import BLOCKS, GROUPS, assert_same_bits

N, K = 136, 272


def make_layer(device, n=N, k=K):
    w, bias = operands.weights(n, k, device=device), operands.floats(n, device=device)
    return octad.nn.Linear(w, bias, GROUPS), w, bias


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
    backend.assert_product(layer(x), x, reference.quantize(linear.weight, BLOCKS))


def test_weights_are_kept_once_at_a_byte_each(device):
    layer, _, bias = make_layer(device, 512, 1024)
    tensors = [*layer.parameters(), *(value for value in vars(layer).values() if isinstance(value, torch.Tensor))]
    assert 512 * 1024 <= sum(tensor.nbytes for tensor in tensors) - bias.nbytes <= 1.01 * 512 * 1024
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


def test_explain_names_the_selected_family(backend):
    layer, _, _ = make_layer(backend.device)
    for tokens in (1, 16, 4096):
        kernel, _, reason = octad.explain(layer, tokens=tokens).partition(": ")
        assert kernel.startswith(backend.name)
        assert reason


def test_a_backward_pass_is_not_cut_silently():
    y = make_layer("cpu")[0](torch.ones(1, K, requires_grad=True))
    with pytest.warns(UserWarning, match="octad::linear"):
        y.sum().backward()
