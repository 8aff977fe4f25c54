// The search for codes, zero points and group indices that their format does not have.
#pragma once

#include <cstdint>

#include "formats/row_operands.h"
#include "formats/weight_rule.h"

namespace octad {

/// Any part may be empty or absent.
struct RangeCheck {
  static constexpr int kCodes = 0;
  static constexpr int kZeros = 1;
  static constexpr int kGroupIndex = 2;
  static constexpr int kParts = 3;

  /// Of its scales, only the number of columns is used.
  QuantizedStack q;
  /// On the device of `q`, and all written: for each part, the row-major index of its first element that is out of
  /// range, or -1.
  int64_t* findings = nullptr;

  struct Extents {
    int64_t batches;
    int64_t rows;
    int64_t cols;
  };

  /// Codes and zero points are in range if, plus `bias` and modulo 256, they are at most `most`.
  struct Bytes {
    uint8_t bias;
    uint8_t most;
  };

  [[nodiscard]] OCTAD_INLINE Bytes allowed() const {
    if (q.codes.dtype != DType::kInt8 && q.codes.dtype != DType::kUInt8) return {0, UINT8_MAX};
    if (q.element == Element::kE2M1) return {0, 15};
    const Levels levels = Levels::of(q.element);
    return {static_cast<uint8_t>(0 - levels.least), static_cast<uint8_t>(levels.most - levels.least)};
  }

  [[nodiscard]] OCTAD_INLINE const Stack& bytes(int part) const { return part == kCodes ? q.codes : q.zeros; }

  /// Empty where nothing can be out of range.
  [[nodiscard]] OCTAD_INLINE Extents extents(int part) const {
    if (part == kGroupIndex) return {1, 1, q.group_index.data == nullptr ? 0 : q.codes.cols};
    const Stack& stack = bytes(part);
    return {stack.data == nullptr || allowed().most == UINT8_MAX ? 0 : stack.batches, stack.rows, stack.cols};
  }

  [[nodiscard]] OCTAD_INLINE int64_t index(int part, int64_t batch, int64_t row, int64_t col) const {
    return part == kGroupIndex ? col : (batch * bytes(part).rows + row) * bytes(part).cols + col;
  }

  [[nodiscard]] OCTAD_INLINE bool is_in_range(int part, int64_t batch, int64_t row, int64_t col) const {
    if (part == kGroupIndex) return q.group_index[col] >= 0 && q.group_index[col] < q.scales.cols;
    return static_cast<uint8_t>(*bytes(part)[batch].at<uint8_t>(row, col) + allowed().bias) <= allowed().most;
  }
};

}  // namespace octad
