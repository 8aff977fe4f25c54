// Small transposes for the drivers. Every 64-bit processor has vectors of 16 bytes, and zips two in one instruction.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

namespace octad::cpu {

using Bytes = uint8_t __attribute__((vector_size(16)));
using Quads = uint32_t __attribute__((vector_size(16)));

/// Elements of `a` and `b` in turns.
inline void zip(Bytes a, Bytes b, Bytes (&to)[2]) {
  to[0] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  to[1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
}

inline void zip(Quads a, Quads b, Quads (&to)[2]) {
  to[0] = __builtin_shufflevector(a, b, 0, 4, 1, 5);
  to[1] = __builtin_shufflevector(a, b, 2, 6, 3, 7);
}

template <class Vector>
inline void zip_two(const void* a, const void* b, Vector (&to)[2]) {
  Vector first;
  Vector second;
  memcpy(&first, a, sizeof first);
  memcpy(&second, b, sizeof second);
  zip(first, second, to);
}

/// Elements of four vectors in turns, stored as four vectors that lie `stride_bytes` apart.
template <class Vector>
inline void zip_four(const std::array<const void*, 4>& from, void* to, int64_t stride_bytes) {
  Vector even[2];
  Vector odd[2];
  zip_two(from[0], from[2], even);
  zip_two(from[1], from[3], odd);
  for (int half = 0; half < 2; ++half) {
    Vector zipped[2];
    zip(even[half], odd[half], zipped);
    for (int i = 0; i < 2; ++i)
      memcpy(static_cast<char*>(to) + (2 * half + i) * stride_bytes, &zipped[i], sizeof(Vector));
  }
}

}  // namespace octad::cpu
