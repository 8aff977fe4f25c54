import pytest
import torch

import octad
import operands
from calls import EveryOperation, tensors_of
from octad import _quirks
from reference import assert_same_bits


def assert_compiles(function, device, tokens, **options):
    """All but the first of each list of `tokens` must reuse its graph."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, **options)
    for first, *others in tokens:
        for m in (first, *others):
            x = operands.floats(m, 256, device=device)
            with torch.no_grad(), torch.compiler.set_stance("default" if m == first else "fail_on_recompile"):
                results = compiled(x)
            for result, eager in zip(tensors_of(results), tensors_of(function(x)), strict=True):
                assert_same_bits(result, eager)
                assert 1 in result.shape or result.stride() == eager.stride()


@pytest.mark.slow
def test_one_graph_serves_any_number_of_tokens(fast_backend):
    device = fast_backend.device
    model = EveryOperation(device)

    def step(x):
        a = octad.quantize(x, "e4m3:1x128", scale_layout="tma")
        hidden = octad.silu_mul_quantize(octad.matmul(a, model.w), "e4m3:1x16:e8m0", scale_layout="packed")
        return a, hidden, octad.quantize(x, "int8:row"), model.layers[5](model.layers[0](x))

    # Inductor compiles a size of 1 apart, and those sizes whose scales need no padding.
    assert_compiles(step, device, [[130, 301, 3, 5], [1]])


@pytest.mark.slow
def test_every_operation_traces(device):
    # Inductor would only spend long on the test's own copies and ranges.
    assert_compiles(EveryOperation(device), device, [[130, 300]], backend="aot_eager")


@pytest.mark.slow
def test_writes_reach_the_inputs_of_a_graph(device):
    def step(x, residual, gains, qkv, positions, table, out):
        octad.rms_norm(x, gains, residual=residual, out=x)
        octad.rotary(positions, qkv[:, :128], qkv[:, 128:192], table, pairing="neighbours", head_size=64)
        _quirks.quantize(x, "e4m3:tensor", scale_floor=out.scales, out=out)

    def run(function):
        torch.manual_seed(1)
        x, residual, qkv = (operands.floats(5, 256, device=device) for _ in range(3))
        out, table = octad.quantize(x / 4, "e4m3:tensor"), octad.rotary_table(5, 64, device=device)
        function(x, residual, torch.ones(256, device=device), qkv, torch.arange(5, device=device), table, out)
        return x, residual, qkv, out

    torch.compiler.reset()
    for result, eager in zip(run(torch.compile(step, fullgraph=True)), run(step), strict=True):
        assert_same_bits(result, eager)


@pytest.mark.slow
def test_a_compiled_layer_follows_load_and_the_mode(device):
    torch.compiler.reset()
    modes = []

    def note_mode(graph, _inputs):
        modes.extend(node.args[-1] for node in graph.graph.nodes if node.target is torch.ops.octad.linear.default)
        return graph

    layer, x = EveryOperation(device).layers[0], operands.floats(4, 256, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend=note_mode)
    compiled(x)
    layer.load(operands.weights(256, 256, device=device))
    assert_same_bits(compiled(x), layer(x))
    octad.set_batch_invariant(True)
    try:
        assert_same_bits(compiled(x), layer(x))
    finally:
        octad.set_batch_invariant(False)
    assert modes == [False, True]


@pytest.mark.parametrize("shape", [(256,), (0, 256), (1, 256), (130, 256), (2, 3, 256)], ids=str)
def test_fake_results_have_the_real_shapes_and_strides(shape):
    def layouts(device):
        model = EveryOperation("cpu").move(device)
        x = torch.ones(shape[::-1], dtype=torch.bfloat16, device=device).permute(list(reversed(range(len(shape)))))
        tensors = [*tensors_of(model(x)), *model.state_dict().values()]
        return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]

    assert layouts("meta") == layouts("cpu")
