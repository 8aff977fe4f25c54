#include "cpu/activations.h"

#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/views.h"

namespace octad::cpu {
namespace {

constexpr double kCyclesPerElement = 0.7;

// A token whose largest magnitude has an exponent in this range is summed as it is; any other is moved to the range's
// nearer end. There a block's sum cannot overflow, and terms far below the largest are still normal floats.
constexpr int kLeastExponent = -40;
constexpr int kGreatestExponent = 100;

float power_of_two(int exponent) { return float_from_bits(static_cast<uint32_t>(127 + exponent) << 23); }

void put_even_columns_first(float* block) {
  for (float* line = block; line != block + kBlockSize; line += kCacheLineBytes) {
    float plain[kCacheLineBytes];
    std::copy_n(line, kCacheLineBytes, plain);
    for (int i = 0; i < kCacheLineBytes / 2; ++i) {
      line[i] = plain[2 * i];
      line[kCacheLineBytes / 2 + i] = plain[2 * i + 1];
    }
  }
}

}  // namespace

size_t Activations::workspace_bytes(int64_t tokens, int64_t cols) {
  return tokens * (round_up(cols, kBlockSize) + 1) * sizeof(float);
}

Activations::Activations(const Kernels& kernels, const ScaledMatrix& a, int64_t first, int64_t tokens,
                         ColumnOrder order, void* workspace)
    : order_(order),
      tokens_(tokens),
      blocks_(ceil_div(a.values.cols, kBlockSize)),
      values_(static_cast<float*>(workspace)),
      factors_(values_ + offset(blocks_, 0)) {
  const int threads = threads_for(kCyclesPerElement * static_cast<double>(tokens * a.values.cols));
  parallel_for(tokens, threads, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) convert_token(kernels, a, first + token, token);
  });
}

void Activations::convert_token(const Kernels& kernels, const ScaledMatrix& a, int64_t row, int64_t token) {
  uint32_t amax_bits = 0;
  for (int64_t index = 0; index < blocks_; ++index) {
    float staging[kBlockSize];
    const Matrix from = with_contiguous_rows(window(a.values, row, index * kBlockSize, 1, kBlockSize), staging);
    float* to = values_ + offset(index, token);
    kernels.rows->convert(from.data, from.dtype, to, DType::kFloat32, from.cols,
                          a.is_quantized() ? *a.scale_at(row, index) : 1.0f);
    std::fill(to + from.cols, to + kBlockSize, 0.0f);
    kernels.rows->raise_amax(to, DType::kFloat32, kBlockSize, &amax_bits);
  }

  const int exponent = static_cast<int>(amax_bits >> 23) - 127;
  const int excess = exponent - std::clamp(exponent, kLeastExponent, kGreatestExponent);
  factors_[token] = power_of_two(excess);
  for (int64_t index = 0; index < blocks_; ++index) {
    float* values = values_ + offset(index, token);
    kernels.rows->convert(values, DType::kFloat32, values, DType::kFloat32, kBlockSize,
                          power_of_two(kDecoderExponent - excess));
    if (order_ == ColumnOrder::kEvenThenOdd) put_even_columns_first(values);
  }
}

}  // namespace octad::cpu
