// Seeded test data.
#pragma once

#include <cmath>
#include <cstdint>
#include <iterator>
#include <random>

#include "support/buffer.h"

namespace octad::test {

/// Uses only the engine's own output, which is the same in every standard library.
class Random {
 public:
  explicit Random(uint32_t seed = 1) : engine_(seed) {}

  int below(int limit) { return static_cast<int>(engine_() % limit); }

  template <class Range>
  auto pick(const Range& choices) {
    return choices[below(static_cast<int>(std::size(choices)))];
  }

  /// Of either sign, with a full mantissa, and spread over several binades.
  float value() {
    const auto fraction = static_cast<float>(static_cast<int32_t>(engine_())) * 0x1p-31f;
    return fraction * static_cast<float>(1 << below(4));
  }

  Tensor floats(DType dtype, int64_t rows, int64_t cols, Layout layout = Layout::kContiguous) {
    Tensor tensor(dtype, rows, cols, layout);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) tensor.store(row, col, value());
    }
    return tensor;
  }

  /// Every code but the NaNs, under scales that differ from block to block.
  Quantized quantized(int block_rows, int64_t rows, int64_t cols, Layout layout = Layout::kContiguous) {
    Quantized q(block_rows, rows, cols, layout);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) {
        const int code = below(2 * kE4M3Nan);
        *q.codes.at<uint8_t>(row, col) = static_cast<uint8_t>(code < kE4M3Nan ? code : code + 1);
      }
    }
    for (int64_t row = 0; row < q.scales.rows; ++row) {
      for (int64_t col = 0; col < q.scales.cols; ++col) q.scales.store(row, col, (std::abs(value()) + 1) / 1000);
    }
    return q;
  }

 private:
  std::mt19937 engine_;
};

}  // namespace octad::test
