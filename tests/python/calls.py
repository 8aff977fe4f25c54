"""One call of each kind, for the tests of graphs, devices and torch.compile."""

import torch

import octad
import operands
from octad import QTensor
from octad.nn import Linear
from reference import BLOCKS, GROUPS, SCHEMES

WIDTH = 256


class EveryOperation(torch.nn.Module):
    """Takes `[..., WIDTH]` and leaves it as it is. All that a result holds is written."""

    def __init__(self, device):
        super().__init__()
        bias = operands.floats(WIDTH, device=device)
        weights = {name: operands.weights(WIDTH, WIDTH, device=device, format=each) for name, each in SCHEMES.items()}
        self.w, self.int8 = weights["fp8-block"], weights["int8"]
        self.layers = torch.nn.ModuleList(
            Linear(w, bias, octad.Scheme(name).activations) for name, w in weights.items()
        )
        self.layers.append(Linear(weights["fp8-tensor"], bias, "e4m3:tensor", input_scale=0.01))
        self.layers.append(Linear(self.int8, None, "int8:row", amax_cap=2.0))
        self.register_buffer("gains", torch.rand(WIDTH, device=device) + 0.5)
        self.register_buffer("table", octad.rotary_table(8, 32, device=device))

    def move(self, device):
        self.w, self.int8 = self.w.to(device), self.int8.to(device)
        return self.to(device)

    def forward(self, x):
        return [*self.products(x), *self.quantizers(x.reshape(-1, WIDTH)), *self.writers(x.reshape(-1, WIDTH))]

    def products(self, x):
        a = octad.quantize(x, "e4m3:1x128")
        rebuilt = QTensor.from_codes(a.codes, a.scales, a.format)
        out = x.new_empty(x.shape, dtype=torch.float32)
        octad.matmul(x, self.w, self.layers[0].bias, out=out)
        integers = octad.matmul(octad.quantize(x, octad.Format("int8:row")), self.int8)
        layers = [layer(x) for layer in self.layers]
        return [a, a.dequantize(torch.half), octad.matmul(rebuilt, self.w), out, integers, *layers]

    def quantizers(self, x):
        packed = octad.silu_mul_quantize(x, "e4m3:1x32:e8m0", scale_layout="packed")
        return [
            octad.quantize(x, BLOCKS),
            octad.quantize(x, "int8:tensor"),
            octad.quantize(x, "e4m3:tensor", scale=0.01),
            octad.quantize(x, GROUPS, scale_layout="tma", amax_cap=2.0),
            packed,
            packed.to(format="e4m3fnuz:1x16:e8m0", scale_layout="swizzled"),
        ]

    def writers(self, x):
        residual, heads = x.clone(memory_format=torch.contiguous_format), x.clone(memory_format=torch.contiguous_format)
        q = octad.rms_norm_quantize(x, self.gains, "int8:row", residual=residual)
        normed = octad.rms_norm(x, self.gains, eps=0.5, residual=residual)
        positions = torch.arange(x.shape[0], device=x.device) % 8
        octad.rotary(positions, heads[:, :128], heads[:, 128:192], self.table, head_size=64)
        reused = octad.quantize(normed, "int8:row", out=octad.quantize(x, "int8:row"))
        return [q, normed, residual, heads, reused]


def tensors_of(results):
    return [part for each in results for part in ((each.codes, each.scales) if isinstance(each, QTensor) else (each,))]
