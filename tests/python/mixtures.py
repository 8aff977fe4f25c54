"""Stacks of experts with random parts, routings, and results as loops in float64 work them out."""

import re

import torch
from torch import Tensor

import octad
import reference
import weight_operands
from backends import Backend
from octad import QTensor

SCHEMES = [*reference.SCHEMES, *reference.WEIGHT_SCHEMES]
PLAIN = ("bfloat16", "float16")
# Weights that no named scheme has. `*` stands for act-order.
OTHER_FORMATS = ["int4:1x128", "uint4:1x32", "uint3:1x64", "int2:1x128", "uint8:1x128", "int4:row", "uint4:1x48"]
OTHER_FORMATS += ["e4m3:64x64", "e4m3:1x128", "e4m3fnuz:128x128", "uint4:1x64*", "int8:1x128*"]

# Both sides of each tile height, an empty expert between others, and one at the end.
TILE_EDGES = [1, 0, 7, 8, 9, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257, 600, 0]


def formats_of(name: str) -> tuple[str, str | None]:
    """Of the weights and the activations, for a scheme or a format of weights."""
    if name not in SCHEMES:
        return name, None
    scheme = octad.Scheme(name)
    return str(scheme.weights), scheme.activations and str(scheme.activations)


def stacked(matrices: list[QTensor]) -> QTensor:
    names = [name for name in ("zeros", "group_index", "global_scale") if getattr(matrices[0], name) is not None]
    parts = {}
    for name in ("codes", "scales", *names):
        each = [getattr(q, name) for q in matrices]
        parts[name] = each[0].new_empty(len(each), *each[0].shape)
        for index, part in enumerate(each):
            parts[name][index] = part
    return QTensor.from_codes(format=matrices[0].format, **parts)


def stack(experts: int, n: int, k: int, format: str, device: torch.device | str = "cpu") -> QTensor | Tensor:
    """Values of about 1."""
    if format in PLAIN:
        return torch.randn(experts, n, k, device=device).to(getattr(torch, format))
    if "fnuz" in format:
        return stack(experts, n, k, format.replace("fnuz", ""), device).to(format=format)
    scale_dtype = torch.float32 if format.startswith(("e4m3", "int8")) else torch.float16
    options = {"scale_dtype": scale_dtype, "act_order": format.endswith("*")}
    with torch.device(device):
        return stacked([weight_operands.random(n, k, format.rstrip("*"), device, **options) for _ in range(experts)])


def values(w: QTensor | Tensor) -> Tensor:
    """In float64, on its own device."""
    if isinstance(w, Tensor):
        return w.detach().double()
    if w.group_index is None or w.group_index.dim() == 1:
        return weight_operands.values(w, w.codes.device)
    zeros = [None] * w.shape[0] if w.zeros is None else w.zeros
    parts = zip(w.codes, w.scales, zeros, w.group_index, strict=True)
    return torch.stack([values(QTensor.from_codes(c, s, w.format, z, group_index=i)) for c, s, z, i in parts])


def by_row(format: str) -> str:
    return re.sub(r":\d+x", ":1x", format).replace("tensor", "row")


def offsets_of(counts: list[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *counts], device=device).cumsum(0).int()


def ids_of(counts: list[int], device: torch.device | str = "cpu") -> Tensor:
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).to(device, torch.int32)


def assert_grouped(
    backend: Backend, y: Tensor, a: Tensor | QTensor, w: QTensor | Tensor, ids: Tensor, bias: Tensor | None = None
) -> None:
    """Checks each row of `y` that `ids` gives an expert, element by element."""
    c = reference.FLOAT32_SUMS
    if isinstance(a, QTensor):
        c = reference.FP8_TENSOR_CORES if a.format.element == "e4m3" and backend.name == "sm90" else c
    elif isinstance(w, QTensor) and backend.device.type == "cuda":
        c = backend.weight_only_factor(a.dtype)
    assert y.device == backend.device
    y, rows, ids = y.flatten(0, -2), values(a).flatten(0, -2), ids.to(y.device).flatten()
    for expert, matrix in enumerate(values(w)):
        own = ids == expert
        reference.assert_within_bound(y[own], rows[own], matrix, None if bias is None else bias[expert], c=c)


def tokens(count: int, size: int, device: torch.device | str, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Rows of several sizes, which give gates of about 1."""
    return (torch.randn(count, size) * (torch.rand(count, 1) * 1.5 + 0.5) / max(size, 1) ** 0.5).to(device, dtype)


def routing(count: int, experts: int, top_k: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    ids = torch.rand(count, experts).topk(top_k).indices
    return ids.to(device), (torch.rand(count, top_k) + 0.25).to(device)


class Mixture:
    """The parts of a layer, the layer, and what it should give."""

    def __init__(self, backend: Backend, name: str, experts: int, hidden: int, inner: int, **options: object) -> None:
        format, activations = formats_of(name)
        self.backend, self.activations, self.options = backend, options.pop("activations", activations), options
        self.gate_up = stack(experts, 2 * inner, hidden, format, backend.device)
        self.down = stack(experts, hidden, inner, format, backend.device)
        self.layer = octad.nn.Experts(self.gate_up, self.down, self.activations, **options)

    @property
    def quantizes(self) -> bool:
        format = self.activations
        return format is not None and format not in ("mxfp8", "nvfp4") and self.backend.has_arithmetic(format)

    def _product(self, which: int, x: Tensor, w: Tensor, expert: int) -> Tensor:
        bias, scale = (self.options.get(key, (None, None))[which] for key in ("biases", "input_scales"))
        a = x
        if self.quantizes:
            cap = self.options.get("amax_cap", torch.inf)
            a = reference.quantize(x, by_row(self.activations), scale=scale, amax_cap=cap)
        return (values(a) @ w[expert].T + (0 if bias is None else values(bias[expert]))).to(x.dtype)

    def expected(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ids, weights = ids - self.options.get("first_expert", 0), weights.double()
        limit, alpha = self.options.get("limit", torch.inf), self.options.get("alpha")
        gate_up, down, out = values(self.gate_up), values(self.down), x.new_zeros(x.shape, dtype=torch.float64)
        for expert in range(len(down)):
            token, choice = (ids == expert).nonzero().unbind(1)
            gate, up = self._product(0, x[token], gate_up, expert).double().chunk(2, -1)
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            hidden = gate * gate.sigmoid() * up if alpha is None else gate * (alpha * gate).sigmoid() * (up + 1)
            out.index_add_(0, token, self._product(1, hidden.to(x.dtype), down, expert) * weights[token, choice, None])
        return out

    def assert_result(self, y: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        """Token by token. A sum that differs in its last bits can round the other way at each step: that costs a few
        rounding units of the type of `x`, or where hidden values are quantized, a step of some of their codes."""
        assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)
        exact = self.expected(x, ids, weights)
        errors, sizes = (values(y) - exact).norm(dim=-1), exact.norm(dim=-1)
        bound = max(2 * torch.finfo(x.dtype).eps, 2 * reference.FLOAT32_SUMS)
        if self.quantizes and self.activations.startswith("e4m3"):
            bound = 0.125
            assert errors.norm() <= (0.02 + 0.06 / max(len(x), 1) ** 0.5) * sizes.norm()
        elif self.quantizes:
            bound += 0.01
        elif isinstance(self.gate_up, QTensor) and x.is_cuda and x.dtype != torch.float32:
            # A GPU may round decoded weights too, which raises the error of each product in this ratio.
            bound *= reference.MAX_RELATIVE_L2_ROUNDED / reference.MAX_RELATIVE_L2
        bad = ~(errors <= bound * sizes)
        assert not bad.any(), f"tokens {bad.nonzero().flatten()[:8].tolist()} are off by {(errors / sizes)[bad][:8]}"

    def check(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y = self.layer(x, ids, weights)
        self.assert_result(y, x, ids, weights)
        return y
