"""Every refusal is a ValueError that names the argument, what was expected and what arrived."""

from types import SimpleNamespace

import pytest
import torch

import octad
import operands
from octad import Format, QTensor, Scheme, matmul, quantize
from octad.nn import Linear
from reference import BLOCKS, GROUPS

FLOAT = "dtype float32, float16 or bfloat16"
FORMATS = "format e4m3:1x128 or e4m3:128x128"


def arguments_on(device):
    w = operands.weights(8, 256, device=device)
    x = operands.floats(4, 256, device=device)
    out = torch.full((4, 8), 7.0, device=device)
    return SimpleNamespace(x=x, w=w, bias=x[0, :8], out=out, layer=Linear(w, activations=GROUPS))


REFUSALS = {
    "quantize: x: expected a tensor, got list": lambda t: quantize([1.0], GROUPS),
    f"quantize: x: expected {FLOAT}, got float64": lambda t: quantize(t.x.double(), GROUPS),
    f"quantize: x: expected {FLOAT}, got float8_e4m3fn": lambda t: quantize(t.w.codes, GROUPS),
    "quantize: x: expected a dense tensor, got torch.sparse_coo": lambda t: quantize(t.x.cpu().to_sparse(), GROUPS),
    "quantize: x: expected at least 1 dimension, got shape []": lambda t: quantize(t.x[0, 0], GROUPS),
    f"quantize: format: expected {FORMATS}, got int8:row": lambda t: quantize(t.x, "int8:row"),
    f"quantize: format: expected {FORMATS}, got nvfp4": lambda t: quantize(t.x, Format("nvfp4")),
    "quantize: format: expected a format such as 'e4m3:1x128', got NoneType": lambda t: quantize(t.x, None),
    f"dequantize: dtype: expected {FLOAT}, got int8": lambda t: t.w.dequantize(torch.int8),
    "from_codes: codes: expected dtype float8_e4m3fn, got float8_e4m3fnuz": lambda t: QTensor.from_codes(
        t.w.codes.view(torch.float8_e4m3fnuz), t.w.scales, BLOCKS
    ),
    "from_codes: scales: expected dtype float32, got bfloat16": lambda t: QTensor.from_codes(
        t.w.codes, t.w.scales.bfloat16(), BLOCKS
    ),
    "from_codes: scales: expected shape [8, 2], got [1, 2]": lambda t: QTensor.from_codes(
        t.w.codes, t.w.scales, GROUPS
    ),
    f"from_codes: format: expected {FORMATS}, got mxfp8": lambda t: QTensor.from_codes(t.w.codes, t.w.scales, "mxfp8"),
    "to: device: expected a device, got torch.float16": lambda t: t.w.to(torch.float16),
    "narrow: dim: expected an integer from -2 to 1, got 2": lambda t: t.w.narrow(2, 0, 1),
    "narrow: length: expected an integer from 0 to 128, got 129": lambda t: t.w.narrow(1, 128, 129),
    f"narrow: start: expected a multiple of 128, where a block of {BLOCKS} begins, got 192": lambda t: t.w.narrow(
        1, 192, 64
    ),
    "matmul: a: expected a tensor, got NoneType": lambda t: matmul(None, t.w, out=t.out),
    f"matmul: a: expected {FLOAT}, got int64": lambda t: matmul(t.x.long(), t.w, out=t.out),
    "matmul: a: expected at least 1 dimension, got shape []": lambda t: matmul(t.x[0, 0], t.w),
    "matmul: a: expected shape [..., 256] to match w [8, 256], got [4, 255]": lambda t: matmul(
        t.x[:, 1:], t.w, out=t.out
    ),
    "matmul: w: expected a QTensor, got Tensor": lambda t: matmul(t.x, t.x, out=t.out),
    "matmul: w: expected shape [N, K], got [256]": lambda t: matmul(t.x, quantize(t.x[0], GROUPS)),
    "matmul: bias: expected shape [8], got [7]": lambda t: matmul(t.x, t.w, t.bias[1:], out=t.out),
    f"matmul: bias: expected {FLOAT}, got float64": lambda t: matmul(t.x, t.w, t.bias.double(), out=t.out),
    f"matmul: out_dtype: expected {FLOAT}, got 'bfloat16'": lambda t: matmul(t.x, t.w, out_dtype="bfloat16"),
    "matmul: out: expected shape [4, 8], got [3, 8]": lambda t: matmul(t.x, t.w, out=t.out[1:]),
    "matmul: out: expected dtype float16, got float32": lambda t: matmul(t.x, t.w, out_dtype=torch.half, out=t.out),
    "matmul: out: expected memory of its own, got memory that overlaps bias": lambda t: matmul(
        t.x, t.w, t.out[1], out=t.out
    ),
    "matmul: out: expected elements that do not share memory, got shape [4, 8] with strides [0, 1]": lambda t: matmul(
        t.x, t.w, out=t.out[:1].expand(4, 8)
    ),
    "Linear: weight: expected a QTensor, got Tensor": lambda t: Linear(t.x),
    "Linear: weight: expected shape [N, K], got [256]": lambda t: Linear(quantize(t.x[0], BLOCKS)),
    f"Linear: weights: expected format {BLOCKS}, got {GROUPS}": lambda t: Linear(quantize(t.x, GROUPS)),
    f"Linear: activations: expected format {GROUPS} or None, got int8:row": lambda t: Linear(t.w, None, "int8:row"),
    "Linear: bias: expected shape [8], got [7]": lambda t: Linear(t.w, t.bias[1:]),
    "Linear: x: expected a tensor, got QTensor": lambda t: t.layer(t.w),
    f"Linear: x: expected {FLOAT}, got float64": lambda t: t.layer(t.x.double()),
    "Linear: x: expected shape [..., 256], got [4, 255]": lambda t: t.layer(t.x[:, 1:]),
    f"Linear.to: dtype: expected {FLOAT}, got float64": lambda t: t.layer.double(),
    "load: weight: expected shape [8, 256], got [8, 128]": lambda t: t.layer.load(t.w.narrow(1, 0, 128)),
    f"load: weight: expected format {BLOCKS}, got {GROUPS}": lambda t: t.layer.load(quantize(t.x, GROUPS)),
    "from_float: linear: expected a torch.nn.Linear, got QTensor": lambda t: Linear.from_float(t.w, "fp8-block"),
    "scheme: expected fp8-block, got 'int4'": lambda t: Scheme("int4"),
    f"from_float: weights: expected format {BLOCKS}, got int8:row": lambda t: Linear.from_float(
        torch.nn.Linear(2, 2), Scheme("int8:row", None)
    ),
    "explain: tokens: expected an integer from 0 to 2147479552, got -1": lambda t: octad.explain(t.layer, tokens=-1),
    "set_batch_invariant: enabled: expected True or False, got str": lambda t: octad.set_batch_invariant("no"),
}


def assert_refused(call, message):
    with pytest.raises(ValueError, match="expected") as refusal:
        call()
    assert str(refusal.value) == message


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal_comes_before_any_write(device, message):
    t = arguments_on(device)
    assert_refused(lambda: REFUSALS[message](t), message)
    assert t.out.unique().tolist() == [7]


def assert_mixtures_are_refused(here, there):
    t = arguments_on(here)
    calls = {
        "matmul: a": lambda: matmul(t.x.to(there), t.w, out=t.out),
        "matmul: bias": lambda: matmul(t.x, t.w, t.bias.to(there), out=t.out),
        "matmul: out": lambda: matmul(t.x, t.w, out=t.out.to(there)),
        "from_codes: scales": lambda: QTensor.from_codes(t.w.codes, t.w.scales.to(there), BLOCKS),
        "Linear: bias": lambda: Linear(t.w, t.bias.to(there)),
        "Linear: x": lambda: t.layer(t.x.to(there)),
    }
    for argument, call in calls.items():
        assert_refused(call, f"{argument}: expected device {here}, got {there}")
    assert t.out.unique().tolist() == [7]


def test_a_meta_tensor_among_real_ones():
    assert_mixtures_are_refused("cpu", "meta")


def test_operands_on_different_devices(gpu):
    assert_mixtures_are_refused("cpu", gpu)
    assert_mixtures_are_refused(gpu, "cpu")


def test_unknown_kernel_family(device, monkeypatch):
    t = arguments_on(device)
    variable = "OCTAD_CPU_ISA" if device.type == "cpu" else "OCTAD_CUDA_ARCH"
    monkeypatch.setenv(variable, "abacus")
    with pytest.raises(ValueError, match=f"^{variable}: expected .*, got '?abacus"):
        t.layer(t.x)
