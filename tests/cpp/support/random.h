// Seeded test data.
#pragma once

#include <cmath>
#include <cstdint>
#include <iterator>
#include <random>
#include <utility>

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

  /// Any code but a NaN.
  uint8_t code(DType dtype) {
    if (dtype == DType::kInt8) return static_cast<uint8_t>(below(256));
    const int nan = dtype == DType::kE4M3 ? kE4M3Nan : kFnuzNan;
    const int drawn = below(dtype == DType::kE4M3 ? 254 : 255);
    return static_cast<uint8_t>(drawn < nan ? drawn : drawn + 1);
  }

  /// Such codes, under scales that differ from block to block.
  Quantized quantized(const Format& format, int64_t rows, int64_t cols, Layout layout = Layout::kContiguous) {
    Quantized q(format, rows, cols, layout);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) *q.codes.at<uint8_t>(row, col) = code(q.codes.dtype);
    }
    for (int64_t row = 0; row < q.scales.rows; ++row) {
      for (int64_t col = 0; col < q.scales.cols; ++col) q.scales.store(row, col, (std::abs(value()) + 1) / 1000);
    }
    return q;
  }

  Quantized quantized(int block_rows, int64_t rows, int64_t cols, Layout layout = Layout::kContiguous) {
    return quantized(Format{Element::kE4M3, block_rows, kBlockSize}, rows, cols, layout);
  }

  /// Blocks of usual extents, and of ones that end inside a word, a line or a panel.
  Format format(Element element) {
    constexpr int kAll = Format::kAll;
    constexpr std::pair<int, int> kBlocks[] = {{kAll, kAll}, {1, kAll}, {1, 128}, {128, 128}, {64, 64}, {1, 32},
                                               {1, 256},     {5, 48},   {3, 37},  {2, 131},   {7, 6},   {1, 1}};
    const auto [block_rows, block_cols] = pick(kBlocks);
    return {element, block_rows, block_cols};
  }

 private:
  std::mt19937 engine_;
};

}  // namespace octad::test
