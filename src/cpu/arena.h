// Cuts a workspace into parts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/row_kernels.h"
#include "formats/matrix.h"

namespace octad::cpu {

/// Each part starts a cache line. Without memory, it counts the bytes that the parts would take.
class Arena {
 public:
  explicit Arena(void* memory) : start_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    const uintptr_t part = start_ + taken_bytes_;
    taken_bytes_ += round_up(count * sizeof(T), kCacheLineBytes);
    return reinterpret_cast<T*>(part);
  }

  Matrix take(DType dtype, int64_t rows, int64_t cols) {
    return {take<char>(rows * cols * size_bytes(dtype)), dtype, rows, cols, cols};
  }

  [[nodiscard]] size_t taken_bytes() const { return taken_bytes_; }

 private:
  uintptr_t start_;
  size_t taken_bytes_ = 0;
};

}  // namespace octad::cpu
