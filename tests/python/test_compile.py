import pytest
import torch

import octad
import operands
from reference import BLOCKS, GROUPS, assert_same_bits


class EveryOperation(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.w = operands.weights(256, 256, device=device)
        self.layer = octad.nn.Linear(self.w, operands.floats(256, device=device), GROUPS)

    def forward(self, x):
        a = octad.quantize(x, "e4m3:1x128")
        rebuilt = octad.QTensor.from_codes(a.codes, a.scales, a.format)
        out = x.new_empty(*x.shape[:-1], 256, dtype=torch.float32)
        octad.matmul(x, self.w, self.layer.bias, out=out)
        blocks = octad.quantize(x, octad.Format(BLOCKS))
        return a, blocks.scales, octad.matmul(rebuilt, self.w), a.dequantize(torch.half), out, self.layer(self.layer(x))


@pytest.mark.slow
@torch.no_grad()
def test_one_graph_serves_any_number_of_tokens(device):
    torch.compiler.reset()
    model = EveryOperation(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    # torch compiles a size of 1 apart, and takes a single row of blocks for one.
    for m, stance in [
        (130, "default"),
        (300, "fail_on_recompile"),
        (3, "default"),
        (5, "fail_on_recompile"),
        (1, "default"),
    ]:
        x = operands.floats(m, 256, device=device)
        with torch.compiler.set_stance(stance):
            results = compiled(x)
        for result, eager in zip(results, model(x), strict=True):
            assert_same_bits(result, eager)


@pytest.mark.slow
def test_a_compiled_layer_follows_load_and_the_mode(device):
    torch.compiler.reset()
    modes = []

    def note_mode(graph, _inputs):
        modes.extend(node.args[-1] for node in graph.graph.nodes if node.target is torch.ops.octad.linear.default)
        return graph

    layer, x = EveryOperation(device).layer, operands.floats(4, 256, device=device)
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
        model = EveryOperation("cpu")
        model.w, model.layer = model.w.to(device), model.layer.to(device)
        reversed_dims = list(reversed(range(len(shape))))
        a, *others = model(torch.ones(shape[::-1], dtype=torch.bfloat16, device=device).permute(reversed_dims))
        tensors = [a.codes, a.scales, *others, *model.layer.state_dict().values()]
        return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]

    assert layouts("meta") == layouts("cpu")
