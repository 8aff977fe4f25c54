#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/matrix.h"

namespace octad {

/// Deals a workspace out from its start. One without memory only counts the bytes.
class Arena {
 public:
  explicit Arena(void* workspace = nullptr) : start_(reinterpret_cast<uintptr_t>(workspace)) {}

  template <class T = void>
  T* take(int64_t bytes) {
    void* taken = rest();
    used_ += round_up(bytes, kWorkspaceAlignmentBytes);
    return static_cast<T*>(taken);
  }

  /// With rows that start at multiples of `row_multiple` elements.
  Matrix take(DType dtype, int64_t rows, int64_t cols, int64_t row_multiple = 1) {
    const int64_t stride = round_up(cols, row_multiple);
    return {take(rows * stride * size_bytes(dtype)), dtype, rows, cols, stride};
  }

  [[nodiscard]] void* rest() const { return reinterpret_cast<void*>(start_ + used_); }
  [[nodiscard]] size_t used_bytes() const { return used_; }

 private:
  uintptr_t start_;
  size_t used_ = 0;
};

}  // namespace octad
