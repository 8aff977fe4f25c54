// Where the product's inner loop gets its weights.
//
// A decoder gives, for column `k + step` of a tile, vector number `vector` of its rows. `k` is a multiple of `kSteps`;
// `step` and `vector` are constants once the loop is unrolled, so the work that calls share is done once.
#pragma once

#include <cstdint>

#include "cpu/kernels/common.h"

namespace octad::cpu::kernels {

/// Columns in one round of the inner loop: a cache line of each panel.
constexpr int kSteps = cpu_panels::kColMultiple;
static_assert(kSteps * kPanelRows == kCacheLineBytes);

/// E4M3 codes in panel order.
///
/// With a zero bit put in above its exponent, a code is the top of a float16 of 2^-8 times its value. The processor
/// widens that exactly, and subnormals become normal floats, so no flush mode or microcode assist comes into it.
/// A NaN code decodes as 480: the drivers deal with those.
template <class V, int kPanels>
struct E4M3Decoder {
  static constexpr int kVectors = kPanels * kPanelRows / V::kLanes;

  static OCTAD_INLINE typename V::Floats load(const Tile& tile, int64_t k, int step, int vector) {
    const int row = vector * V::kLanes;
    const int pairs = (step / 2 * kPanelRows + row % kPanelRows) / V::kLanes;
    const uint8_t* codes = tile.codes[row / kPanelRows] + k * kPanelRows + pairs / 2 * 4 * V::kLanes;
    return V::decode_e4m3(codes, step % 2, pairs % 2);
  }

  static OCTAD_INLINE void prefetch_ahead(const Tile& tile, int64_t k, int /*tokens*/) {
    OCTAD_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      prefetch<CacheLevel::kL2>(tile.codes[panel] + k * kPanelRows, tile.prefetch_offset_bytes);
    }
  }
};

/// Weights that an earlier call decoded.
template <class V, int kPanels>
struct DecodedWeights {
  static constexpr int kVectors = kPanels * kPanelRows / V::kLanes;

  static OCTAD_INLINE float* address(const Tile& tile, int64_t k, int step, int vector) {
    return tile.decoded + ((k + step) * kVectors + vector) * V::kLanes;
  }

  static OCTAD_INLINE typename V::Floats load(const Tile& tile, int64_t k, int step, int vector) {
    return V::load(address(tile, k, step, vector));
  }

  /// The weights are in L1; it is the next tile's activations that come from further away.
  static OCTAD_INLINE void prefetch_ahead(const Tile& tile, int64_t k, int tokens) {
    const int64_t offset_bytes = (kBlockSize + k) * tokens * int64_t{sizeof(float)};
    OCTAD_UNROLL
    for (int line = 0; line < kSteps * tokens * int{sizeof(float)}; line += kCacheLineBytes) {
      prefetch<CacheLevel::kL1>(tile.activations, offset_bytes + line);
    }
  }
};

}  // namespace octad::cpu::kernels
