"""On Hopper a kernel starts while the one before it still runs. It must not touch too early what that one uses.

Each test is a short chain of calls. It runs once with a pause after each call, which gives the right bits, and then
back to back on alternating inputs, so that whatever is read too early is the other input's. The first call of a chain
is one of ours where it can be, since only those let the next kernel start early.
"""

import pytest
import torch

import octad
import operands
from backends import activations_for
from octad import QTensor
from reference import BLOCKS, GROUPS, assert_same_bits

ROUNDS = 6
WIDTH = 1024

pytestmark = pytest.mark.parametrize("tokens", [1, 24, 100, 700])


def check_chain(chain):
    """`chain(variant, pause)` returns a tensor, and calls `pause()` between the kernels under test."""
    expected = [chain(variant, torch.cuda.synchronize).clone() for variant in (0, 1)]
    assert expected[0].isfinite().all()
    assert not torch.equal(*expected)

    def back_to_back():
        return [chain(turn % 2, lambda: None).clone() for turn in range(ROUNDS)]

    # The GPU is kept busy until the host has queued everything.
    torch.cuda._sleep(5_000_000)
    queued = back_to_back()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = back_to_back()
    graph.replay()
    for turn, result in enumerate(queued + replayed):
        assert_same_bits(result, expected[turn % 2])


class SlowWriter:
    """A long product on few blocks, which leaves most of the GPU free for the next kernel to start on."""

    def __init__(self, rows, cols, device):
        self.inputs = [octad.quantize(operands.floats(rows, 8192, device=device), GROUPS) for _ in range(2)]
        self.weights = operands.weights(cols, 8192, device=device)

    def write(self, variant, out):
        octad.matmul(self.inputs[variant], self.weights, out=out)


@pytest.mark.parametrize("target", ["x", "a.scales", "w.scales", "bias", "out"])
def test_a_product_just_before_writes_an_argument(gpu, tokens, target):
    x = operands.floats(tokens, WIDTH, device=gpu)
    a, w = octad.quantize(x, GROUPS), operands.weights(WIDTH, WIDTH, device=gpu)
    bias, out = operands.floats(1, WIDTH, device=gpu), torch.empty_like(x)
    layer = octad.nn.Linear(w, None, GROUPS)
    written = {"x": x, "a.scales": a.scales, "w.scales": w.scales, "bias": bias, "out": out}[target]
    writer = SlowWriter(*written.shape, gpu)
    other_bias = -bias

    def chain(variant, pause):
        writer.write(variant, written)
        pause()
        if target == "x":
            return layer(x)
        return octad.matmul(a, w, (other_bias if target == "out" and variant else bias)[0], out=out)

    check_chain(chain)


@pytest.mark.parametrize("target", ["a", "w"])
def test_the_quantizer_just_before_writes_codes_and_scales(gpu, tokens, target):
    """The allocator gives each round the memory of the round before."""
    xs = [operands.floats(tokens, WIDTH, device=gpu) for _ in range(2)]
    ws = [operands.floats(2 * WIDTH, WIDTH, device=gpu) for _ in range(2)]
    a, w = octad.quantize(xs[0], GROUPS), octad.quantize(ws[0], BLOCKS)

    def chain(variant, pause):
        fresh = octad.quantize(xs[variant], GROUPS) if target == "a" else octad.quantize(ws[variant], BLOCKS)
        pause()
        return octad.matmul(fresh, w) if target == "a" else octad.matmul(a, fresh)

    check_chain(chain)


def test_a_product_just_before_writes_the_weights_codes(gpu, tokens):
    """Its bf16 results are read as pairs of codes. They are small whole numbers, in which neither byte is a NaN."""
    a = octad.quantize(operands.floats(tokens, WIDTH, device=gpu), GROUPS)
    buffer = torch.empty(128, WIDTH // 2, dtype=torch.bfloat16, device=gpu)
    w = QTensor.from_codes(buffer.view(torch.float8_e4m3fn), torch.ones(1, WIDTH // 128, device=gpu), BLOCKS)
    picks = [operands.from_numbers(torch.eye(8192, device=gpu)[first : first + 128], 1, GROUPS) for first in (0, 8000)]
    table = operands.from_numbers(torch.randint(1, 8, (WIDTH // 2, 8192), device=gpu).float(), 1)

    def chain(variant, pause):
        octad.matmul(picks[variant], table, out=buffer)
        pause()
        return octad.matmul(a, w, out_dtype=torch.float32)

    check_chain(chain)


def test_the_next_product_overwrites_an_input(gpu, tokens):
    x = operands.floats(tokens, 8192, device=gpu)
    sources = [x.clone(), -x]
    layer = octad.nn.Linear(operands.weights(128, 8192, device=gpu), None, GROUPS)
    short = octad.quantize(operands.floats(tokens, 128, device=gpu), GROUPS), operands.weights(8192, 128, device=gpu)

    def chain(variant, pause):
        y = layer(x.copy_(sources[variant]))
        pause()
        octad.matmul(*short, out=x)
        return y

    check_chain(chain)


def test_a_layer_runs_straight_after_load_and_just_before_the_next(gpu, tokens):
    x = operands.floats(tokens, WIDTH, device=gpu)
    weights = [operands.weights(4 * WIDTH, WIDTH, device=gpu) for _ in range(2)]
    layer = octad.nn.Linear(weights[0], None, GROUPS)

    def chain(variant, pause):
        layer.load(weights[variant])
        pause()
        y = layer(x)
        pause()
        layer.load(weights[1 - variant])
        return y

    check_chain(chain)


@pytest.mark.parametrize("format", ["e4m3:row", "e4m3:tensor", "int8:row", "int8:128x128"])
def test_each_scheme_waits_for_its_input_and_frees_its_workspace_late(gpu, tokens, format):
    x = operands.floats(tokens, WIDTH, device=gpu)
    w = operands.weights(WIDTH, WIDTH, device=gpu, format=format)
    layer, writer = octad.nn.Linear(w, None, activations_for(w)), SlowWriter(tokens, WIDTH, gpu)

    def chain(variant, pause):
        writer.write(variant, x)
        y = x
        for _ in range(3):
            pause()
            y = layer(y)
        return y

    check_chain(chain)


def test_a_product_just_before_writes_the_static_scale(gpu, tokens):
    x, w = operands.floats(tokens, WIDTH, device=gpu), operands.weights(WIDTH, WIDTH, device=gpu, format="int8:row")
    layer, writer = octad.nn.Linear(w, None, "int8:tensor", input_scale=1.0), SlowWriter(1, 1, gpu)
    x *= 1000

    def chain(variant, pause):
        writer.write(variant, layer.input_scale.view(1, 1))
        pause()
        return layer(x)

    check_chain(chain)


@pytest.mark.parametrize("step", ["silu", "norm", "rms_norm", "rotary", "convert"])
def test_a_row_kernel_between_two_products(gpu, tokens, step):
    x, gains = operands.floats(tokens, WIDTH, device=gpu), torch.rand(WIDTH, device=gpu)
    w = operands.weights(WIDTH, WIDTH // 2 if step == "silu" else WIDTH, device=gpu)
    positions, table = torch.arange(tokens, device=gpu), octad.rotary_table(tokens, 64, device=gpu)
    writer = SlowWriter(tokens, WIDTH, gpu)
    steps = {
        "silu": lambda: octad.silu_mul_quantize(x, GROUPS, scale_layout="tma"),
        "norm": lambda: octad.rms_norm_quantize(x, gains, GROUPS),
        "rms_norm": lambda: octad.rms_norm(x, gains, out=x),
        "rotary": lambda: octad.rotary(positions, x, None, table, head_size=64) or x,
        "convert": lambda: octad.quantize(x, f"{GROUPS}:e8m0").to(scale_layout="packed"),
    }

    def chain(variant, pause):
        writer.write(variant, x)
        pause()
        a = steps[step]()
        pause()
        return octad.matmul(a, w)

    check_chain(chain)


def test_a_stack_of_layers_reuses_its_workspace_and_outputs(gpu, tokens):
    xs = [operands.floats(4096 * tokens // 700, 4 * WIDTH, device=gpu) / 2**20 for _ in range(2)]
    layers = [octad.nn.Linear(operands.weights(4 * WIDTH, 4 * WIDTH, device=gpu), None, GROUPS) for _ in range(2)]
    if tokens == 700 and octad.explain(layers[0]).startswith("sm90"):
        assert "quantizing all but" in octad.explain(layers[0], 4096 * tokens // 700), (
            "this case is for that kernel's counters"
        )

    def chain(variant, pause):
        y = xs[variant]
        for layer in layers * 2:
            y = layer(y)
            pause()
        return y

    check_chain(chain)
