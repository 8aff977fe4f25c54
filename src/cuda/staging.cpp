#include "cuda/staging.h"

#include "cuda/alignment.h"

namespace octad::cuda {
namespace {

bool keeps_its_codes(const Matrix& values) { return values.dtype == DType::kE4M3 && is_tma_addressable(values); }

int64_t code_bytes(const Matrix& values) {
  return keeps_its_codes(values) ? 0 : values.rows * round_up(values.cols, kBlockSize);
}

// Scales are column-major: a product reads one block's scales for many tokens at once.
int64_t scale_stride(const Matrix& values) { return round_up(values.rows, 8); }
int64_t scale_count(const Matrix& values) { return scale_stride(values) * ceil_div(values.cols, kBlockSize); }

int64_t counter_count(const Matrix& values) { return ceil_div(values.rows, 128) + 1; }

}  // namespace

size_t staging_bytes(const ScaledMatrix& a) {
  return code_bytes(a.values) + scale_count(a.values) * sizeof(float) + counter_count(a.values) * sizeof(uint32_t);
}

Staged stage_activations(const ScaledMatrix& a, int64_t rows, void* workspace, const Queue& queue) {
  const Matrix& values = a.values;
  auto* scales = reinterpret_cast<float*>(static_cast<char*>(workspace) + code_bytes(values));
  Staged staged{{{workspace, DType::kE4M3, values.rows, values.cols, round_up(values.cols, kBlockSize)},
                 {scales, DType::kFloat32, ceil_div(values.rows, a.block_rows), ceil_div(values.cols, kBlockSize), 1,
                  scale_stride(values)},
                 a.block_rows},
                reinterpret_cast<uint32_t*>(scales + scale_count(values))};
  if (a.is_quantized()) {
    if (keeps_its_codes(values)) {
      staged.a.values = values;
    } else {
      launch_copy_codes(a, staged.a, queue);
    }
    launch_copy_scales(a.scales, staged.a.scales, queue);
    return staged;
  }
  Matrix head = values;
  ScaledMatrix staged_head = staged.a;
  head.rows = staged_head.values.rows = staged_head.scales.rows = rows;
  const int cleared = rows < values.rows ? static_cast<int>(counter_count(values)) : 0;
  launch_quantize({{{head}}, staged_head.stack()}, nullptr, {staged.counters, cleared}, queue);
  return staged;
}

}  // namespace octad::cuda
