#include "cuda/staging.h"

namespace octad::cuda {
namespace {

int64_t code_bytes(const Matrix& values) { return values.rows * round_up(values.cols, kBlockSize); }

// Scales are column-major: a product reads one block's scales for many tokens at once.
int64_t scale_stride(const Matrix& values) { return round_up(values.rows, 8); }

}  // namespace

size_t staging_bytes(const ScaledMatrix& a) {
  const int64_t scales = a.is_quantized() ? 0 : scale_stride(a.values) * ceil_div(a.values.cols, kBlockSize);
  return code_bytes(a.values) + scales * sizeof(float);
}

ScaledMatrix stage_activations(const ScaledMatrix& a, void* workspace, const Lookahead& lookahead, const Queue& queue) {
  const Matrix& values = a.values;
  ScaledMatrix staged = a;
  staged.values = {workspace, DType::kE4M3, values.rows, values.cols, round_up(values.cols, kBlockSize)};
  if (a.is_quantized()) {
    launch_copy(a, staged, queue);
    return staged;
  }
  void* scales = static_cast<char*>(workspace) + code_bytes(values);
  staged.scales = {scales, DType::kFloat32, values.rows, ceil_div(values.cols, kBlockSize), 1, scale_stride(values)};
  launch_quantize(values, staged, lookahead, queue);
  return staged;
}

}  // namespace octad::cuda
