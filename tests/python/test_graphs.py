"""CUDA graphs, streams and the current device. Capture fails on any call that synchronizes or leaves its stream."""

import pytest
import torch

import octad
import operands
from reference import BLOCKS, GROUPS, assert_same_bits


def every_operation(x, w, layer):
    a = octad.quantize(x, GROUPS)
    blocks = octad.quantize(x, BLOCKS)
    uneven_rows = x.view(2, -1, x.shape[-1]).transpose(0, 1)
    return [a, blocks, a.dequantize(), octad.matmul(a, w), octad.matmul(x, w), layer(x), layer(uneven_rows)]


def problem(device, m):
    w = operands.weights(256, 256, device=device)
    return operands.floats(m, 256, device=device), w, octad.nn.Linear(w, operands.floats(256, device=device), GROUPS)


@pytest.mark.parametrize("m", [4, 300])
def test_replay_reads_the_new_input(gpu_backend, m):
    x, w, layer = problem(gpu_backend.device, m)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = every_operation(x, w, layer)
    for _ in range(2):
        x.copy_(operands.floats(m, 256, device=x.device))
        graph.replay()
        for replayed, eager in zip(captured, every_operation(x, w, layer), strict=True):
            assert_same_bits(replayed, eager)


FIRST_CALL_CAPTURED = """
import torch, octad
x = torch.zeros(4, 256, dtype=torch.bfloat16, device="cuda")
codes = torch.ones(256, 256, device="cuda").to(torch.float8_e4m3fn)
w = octad.QTensor.from_codes(codes, torch.full((2, 2), 0.5, device="cuda"), "e4m3:128x128")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    results = [octad.matmul(octad.quantize(x, "e4m3:1x128"), w), octad.nn.Linear(w, None, "e4m3:1x128")(x)]
x.fill_(1)
graph.replay()
print(torch.cat(results).unique().tolist())
"""


@pytest.mark.slow
@pytest.mark.usefixtures("gpu")
def test_the_first_call_of_a_process_can_be_captured(python):
    process = python("-c", FIRST_CALL_CAPTURED)
    assert process.stdout == "[128.0]\n", process.stderr


def test_a_graph_sees_reloaded_weights(gpu_backend):
    ones = torch.ones(128, 128, device=gpu_backend.device)
    layer, x = octad.nn.Linear(operands.from_numbers(ones, 1.0), activations=GROUPS), ones[:4].bfloat16()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)

    def replay():
        graph.replay()
        return y.unique().tolist()

    assert replay() == [128]
    for _ in range(2):
        layer.load(operands.from_numbers(ones, 2.0))
        assert replay() == [256]
    layer.load_state_dict({"weight": ones.cpu().to(torch.float8_e4m3fn), "weight_scale_inv": torch.full((1, 1), 4.0)})
    assert replay() == [512]


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_call_synchronizes(gpu_backend):
    x, w, layer = problem(gpu_backend.device, 4)
    expected = every_operation(x, w, layer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer = octad.nn.Linear(w, layer.bias, GROUPS)
        layer.load(w)
        layer.load_state_dict(layer.state_dict())
        results = every_operation(x, w, layer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for result, before in zip(results, expected, strict=True):
        assert_same_bits(result, before)


def test_work_goes_to_the_tensors_gpu(gpu_backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, w, layer = problem(gpu_backend.device, 4)
    expected = every_operation(x, w, layer)
    with pytest.raises(ValueError, match="x: expected device cuda:0, got cuda:1"):
        layer(x.to("cuda:1"))
    results = every_operation(x.to("cuda:1"), w.to("cuda:1"), layer.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    assert results[-1].device == torch.device("cuda:1")
    for result, on_first in zip(results, expected, strict=True):
        assert_same_bits(result, on_first)
