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

/// Factors that `2^shift` elements in a row share: a single one, or whole vectors. It is passed in two registers.
template <class V>
struct Factors {
  const float* data;
  int64_t shift;

  [[nodiscard]] OCTAD_INLINE typename V::Floats at(int64_t index) const {
    return shift == 0 ? V::load(data + index) : V::broadcast(data[index >> shift]);
  }
};

/// Writes the factors of `count` elements from `first` on, and zeros up to a whole step. It may write a vector more.
template <class V>
void spread_factors(GroupFactors groups, int64_t first, int64_t count, float* to) {
  const int64_t width = groups.width;
  const float* factor = groups.factors + first / width;
  if (width == 1) {
    memcpy(to, factor, count * sizeof(float));
  } else {
    // Each group's last vector reaches into the next group, which then overwrites it.
    for (int64_t i = 0, end = width - first % width; i < count; i = end, end += width) {
      const auto repeated = V::broadcast(*factor++);
      for (; i < end && i < count; i += V::kLanes) V::store(to + i, repeated);
    }
  }
  for (int64_t i = count; i < round_up(count, kStep<V>); i += V::kLanes) V::store(to + i, V::broadcast(0));
}

/// Calls `body(from, to, count, factors)` on pieces of both runs, of whole steps. The factors of groups that
/// `Factors` cannot walk are first spread out, to one for each element.
template <class V, class Body>
OCTAD_INLINE void with_factors(Operand from, Operand to, int64_t count, GroupFactors groups, const Body& body) {
  const int64_t width = groups.width;
  const bool is_single = width >= count;
  const bool spreads = !is_single && (width < V::kLanes || (width & (width - 1)) != 0);
  const int64_t shift = is_single ? 62 : spreads ? 0 : __builtin_ctzll(width);
  if (!spreads && count % kStep<V> == 0) [[likely]] {
    return body(from.data, const_cast<void*>(to.data), count, Factors<V>{groups.factors, shift});
  }
  constexpr int kPiece = 1024;
  float spread[kPiece + V::kLanes];
  for (int64_t first = 0; first < count;) {
    const int64_t length = spreads && count - first > kPiece ? kPiece : count - first;
    if (spreads) spread_factors<V>(groups, first, length, spread);
    const Operand pieces[] = {{static_cast<const char*>(from.data) + first * from.element_bytes, from.element_bytes},
                              {static_cast<const char*>(to.data) + first * to.element_bytes, to.element_bytes, true}};
    in_multiples<kStep<V>>(length, pieces, [&](void* const* at, int64_t offset, int64_t whole) {
      // A last step lies within one group, or begins one.
      body(at[0], at[1], whole, Factors<V>{(spreads ? spread : groups.factors) + (offset >> shift), shift});
    });
    first += length;
  }
}

}  // namespace octad::cpu::kernels
