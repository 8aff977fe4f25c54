// How the product's inner loop multiplies words, and what it does with their sums at the end of a segment.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/kernels/common.h"

namespace octad::cpu::kernels {

template <class T>
OCTAD_INLINE T load_as(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
OCTAD_INLINE void store_as(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

/// Lanes of int32, which is what a comparison gives.
template <class V>
using Ints = decltype(typename V::Bits{} == 0);

template <class V>
OCTAD_INLINE typename V::Floats floats_of_ints(Ints<V> ints) {
  return __builtin_convertvector(ints, typename V::Floats);
}

template <class V>
OCTAD_INLINE void add_scaled(const Tile& tile, int64_t token, int64_t vector, typename V::Floats sums) {
  float* running = tile.sums + token * kSumsStride + vector * V::kLanes;
  V::store(running, V::fma(sums, V::load(tile.scales + vector * V::kLanes), V::load(running)));
}

/// Each term is one FMA, and each segment is scaled and added to the running sum by one more.
template <class V>
struct FloatArithmetic {
  using Vector = V;
  using Lanes = typename V::Floats;
  static constexpr int kWordCols = 1;

  static OCTAD_INLINE Lanes broadcast(const Word* word) { return V::broadcast(load_as<float>(word)); }
  static OCTAD_INLINE void accumulate(Lanes& sums, Lanes a, Lanes w) { V::accumulate(sums, a, w); }

  template <int kTokens, int kVectors>
  static OCTAD_INLINE void end_segment(const Tile& tile, const Lanes (&sums)[kTokens][kVectors]) {
    OCTAD_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i) {
      add_scaled<V>(tile, i / kVectors, i % kVectors, sums[i / kVectors][i % kVectors]);
    }
  }
};

/// Sums are exact until a run ends: they may wrap around on the way, but the last one fits. Only then are they rounded
/// and scaled, so neither the instructions nor the length of the segments changes a bit.
template <class V>
struct IntegerSums {
  using Vector = V;
  using Lanes = typename V::Bits;
  static constexpr int kWordCols = 4;

  template <int kTokens, int kVectors>
  static OCTAD_INLINE void end_segment(const Tile& tile, const Lanes (&sums)[kTokens][kVectors]) {
    const auto carried = [&](int64_t t, int64_t v) { return tile.carried + t * kSumsStride + v * V::kLanes; };
    Lanes totals[kTokens][kVectors];
    OCTAD_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i) {
      const int t = i / kVectors;
      const int v = i % kVectors;
      totals[t][v] = load_as<Lanes>(carried(t, v)) + sums[t][v];
      store_as(carried(t, v), totals[t][v]);
    }
    if (tile.token_scales == nullptr) return;
    OCTAD_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const auto offset = splat<V>(tile.token_scales[t].offset);
      const auto scale = V::broadcast(tile.token_scales[t].scale);
      OCTAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store_as(carried(t, v), Lanes{});
        add_scaled<V>(tile, t, v, floats_of_ints<V>(reinterpret_cast<Ints<V>>(totals[t][v] + offset)) * scale);
      }
    }
  }
};

/// `Q` has an instruction set's products of four int8 codes in each lane:
///
///     activations(codes), weights(codes)   each side as `accumulate` takes it
///     accumulate(sums, a, w)               adds the four products of each lane
///     reduce_add(sums)                     the sum of all lanes, for dot kernels
///     kWeightOffset                        what `weights` adds to each code
///     kSaturates                           whether `accumulate` needs `|a[2i] + a[2i+1]| <= 128`, for tile kernels
template <class Q>
struct IntegerArithmetic : IntegerSums<typename Q::Vector> {
  using Lanes = typename Q::Vector::Bits;

  static OCTAD_INLINE Lanes broadcast(const Word* word) { return Q::activations(splat<typename Q::Vector>(*word)); }
  static OCTAD_INLINE void accumulate(Lanes& sums, Lanes a, Lanes w) { Q::accumulate(sums, a, w); }
};

}  // namespace octad::cpu::kernels
