// How the row kernels walk a run of any length, in groups of any width, with loops that know only whole vectors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/kernels/elements.h"

namespace octad::cpu::kernels {

/// The elements whose codes fill a vector.
template <class V>
constexpr int kStep = 4 * V::kLanes;

/// One of the arrays that a kernel walks side by side. It may be null.
struct Operand {
  const void* data;
  int64_t element_bytes;
  bool is_written = false;
};

OCTAD_INLINE Operand operand(const void* data, DType dtype, bool is_written = false) {
  return {data, Matrix{nullptr, dtype}.element_bytes(), is_written};
}

/// Calls `body(at, first, count)` with the operands' addresses of element `first`, and a multiple of `kMultiple`.
/// What is left over goes through copies that are padded with zeros.
template <int kMultiple, size_t kOperands, class Body>
OCTAD_INLINE void in_multiples(int64_t count, const Operand (&operands)[kOperands], const Body& body) {
  // Two rounds at most; a loop, so that the body is compiled once.
  for (int64_t first = 0; first < count;) {
    const int64_t whole = (count - first) / kMultiple * kMultiple;
    alignas(kCacheLineBytes) char padded[kOperands][kMultiple * sizeof(float)];
    void* own[kOperands];
    void* at[kOperands];
    OCTAD_UNROLL
    for (size_t i = 0; i < kOperands; ++i) {
      auto* data = static_cast<char*>(const_cast<void*>(operands[i].data));
      at[i] = own[i] = data == nullptr ? nullptr : data + first * operands[i].element_bytes;
      if (whole != 0 || data == nullptr) continue;
      memset(padded[i], 0, kMultiple * operands[i].element_bytes);
      at[i] = memcpy(padded[i], own[i], (count - first) * operands[i].element_bytes);
    }
    body(at, first, whole != 0 ? whole : kMultiple);
    OCTAD_UNROLL
    for (size_t i = 0; i < kOperands; ++i) {
      if (operands[i].is_written && at[i] != own[i]) memcpy(own[i], at[i], (count - first) * operands[i].element_bytes);
    }
    first = whole != 0 ? whole : count;
  }
}

/// The factors of elements from `first` on, where `2^shift` in a row share one: a single element, or whole vectors.
template <class V>
struct Factors {
  const float* data;
  int shift;
  int64_t first;

  [[nodiscard]] OCTAD_INLINE typename V::Floats at(int64_t index) const {
    return shift == 0 ? V::load(data + first + index) : V::broadcast(data[(first + index) >> shift]);
  }
};

/// Calls `body(from, to, count, factors)` on pieces of both runs, of whole steps. The factors of groups that
/// `Factors` cannot walk are first spread out, to one for each element.
template <class V, class Body>
OCTAD_INLINE void with_factors(Operand from, Operand to, int64_t count, GroupFactors groups, const Body& body) {
  constexpr int kPiece = 1024;
  const int64_t width = groups.width;
  const bool is_single = width >= count;
  const bool spreads = !is_single && (width < V::kLanes || (width & (width - 1)) != 0);
  const int shift = is_single ? 62 : spreads ? 0 : __builtin_ctzll(width);
  float spread[kPiece + V::kLanes];
  for (int64_t first = 0; first < count;) {
    const int64_t length = spreads && count - first > kPiece ? kPiece : count - first;
    if (spreads) {
      // Each group's last vector reaches into the next group, which then overwrites it.
      const float* factor = groups.factors + first / width;
      for (int64_t i = 0, end = width - first % width; i < length; i = end, end += width) {
        const auto repeated = V::broadcast(*factor++);
        for (; i < end && i < length; i += V::kLanes) V::store(spread + i, repeated);
      }
      for (int64_t i = length; i < round_up(length, kStep<V>); i += V::kLanes) V::store(spread + i, V::broadcast(0));
    }
    const Operand pieces[] = {{static_cast<const char*>(from.data) + first * from.element_bytes, from.element_bytes},
                              {static_cast<const char*>(to.data) + first * to.element_bytes, to.element_bytes, true}};
    in_multiples<kStep<V>>(length, pieces, [&](void* const* at, int64_t offset, int64_t whole) {
      body(at[0], at[1], whole, Factors<V>{spreads ? spread : groups.factors, shift, offset});
    });
    first += length;
  }
}

}  // namespace octad::cpu::kernels
