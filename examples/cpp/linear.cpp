// Quantizes a weight matrix to block FP8 and multiplies one token by it, on the CPU.
#include <octad/octad.h>

#include <cstddef>
#include <cstdint>
#include <iostream>
#include <vector>

int main() {
  using octad::DType;
  using octad::TensorView;
  constexpr int64_t kN = 64;
  constexpr int64_t kK = 256;

  const std::vector<float> weights(kN * kK, 0.5f);
  const octad::Format format = octad::Format::parse("e4m3:128x128");
  std::vector<uint8_t> codes(kN * kK);
  std::vector<float> scales(format.row_blocks(kN) * format.col_blocks(kK));
  const octad::QuantizedView w{
      TensorView::contiguous(codes.data(), DType::kE4M3, {kN, kK}),
      TensorView::contiguous(scales.data(), DType::kFloat32, {format.row_blocks(kN), format.col_blocks(kK)}), format};
  octad::quantize(TensorView::contiguous(weights.data(), DType::kFloat32, {kN, kK}), w);

  const std::vector<float> x(kK, 1.0f);
  std::vector<float> y(kN);
  const octad::MatmulArgs args{.a = TensorView::contiguous(x.data(), DType::kFloat32, {1, kK}),
                               .w = w,
                               .out = TensorView::contiguous(y.data(), DType::kFloat32, {1, kN})};
  std::vector<std::byte> workspace(octad::matmul_workspace_bytes(args));
  octad::matmul(args, {.workspace = workspace.data(), .workspace_bytes = workspace.size()});

  std::cout << octad::explain_matmul(args) << "\ny[0] = " << y[0] << "\n";
}
