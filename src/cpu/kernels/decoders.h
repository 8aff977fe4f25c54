// Where the product's inner loop gets its weights.
//
// The loop makes a decoder for each block, and calls `advance(k)` for every `kSteps` columns. Then `load` gives, for
// column `k + step`, vector number `vector` of the tile's rows; both numbers are constants once the loop is unrolled.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/kernels/common.h"

namespace octad::cpu::kernels {

/// Columns in one round of the inner loop: a cache line of each panel.
constexpr int kSteps = cpu_panels::kColMultiple;
static_assert(kSteps * kPanelRows == kCacheLineBytes);

/// A cache line of codes as float16: the even ones, then the odd ones.
struct alignas(kCacheLineBytes) StagedLine {
  static constexpr int kOdd = kCacheLineBytes / 2;
  uint16_t halves[kCacheLineBytes];
};

/// With a zero bit put in above its exponent, a code is the top of a float16 of 2^-8 times its value. The processor
/// widens that exactly, and subnormals become normal floats, so no flush mode or microcode assist comes into it.
/// A NaN code comes out as 480: the drivers deal with those.
template <class V>
OCTAD_INLINE void stage_e4m3(const uint8_t* codes, StagedLine& line) {
  OCTAD_UNROLL
  for (int i = 0; i < kCacheLineBytes; i += 4 * V::kLanes) {
    V::e4m3_to_float16(codes + i, line.halves + i / 2, line.halves + StagedLine::kOdd + i / 2);
  }
  // Widening from memory needs no shuffle between the halves of a vector, and on Zen 3 those shuffles take about as
  // long as all the rest.
  keep_in_memory(line);
}

/// E4M3 codes in panel order. Each line is staged one round before it is used, so that no load waits for its store.
template <class V, int kPanels>
class E4M3Decoder {
 public:
  static constexpr int kVectors = kPanels * kPanelRows / V::kLanes;
  using Scratch = StagedLine[2][kPanels];

  OCTAD_INLINE E4M3Decoder(const Tile& tile, Scratch& scratch) : tile_(tile), now_(scratch[1]), next_(scratch[0]) {
    stage(0);
  }

  OCTAD_INLINE void advance(int64_t k) {
    OCTAD_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      prefetch<CacheLevel::kL2>(tile_.codes[panel] + k * kPanelRows, tile_.prefetch_offset_bytes);
    }
    exchange(now_, next_);
    if (k + kSteps < tile_.depth) stage(k + kSteps);
  }

  [[nodiscard]] OCTAD_INLINE typename V::Floats load(int64_t /*k*/, int step, int vector) const {
    const int row = vector * V::kLanes;
    const int index = step % 2 * StagedLine::kOdd + step / 2 * kPanelRows + row % kPanelRows;
    return V::load_float16(now_[row / kPanelRows].halves + index);
  }

 private:
  OCTAD_INLINE void stage(int64_t k) {
    OCTAD_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) stage_e4m3<V>(tile_.codes[panel] + k * kPanelRows, next_[panel]);
  }

  const Tile& tile_;
  StagedLine* now_;
  StagedLine* next_;
};

template <class V, int kVectors>
OCTAD_INLINE float* decoded_address(const Tile& tile, int64_t k, int step, int vector) {
  return tile.decoded + ((k + step) * kVectors + vector) * V::kLanes;
}

/// Another decoder, whose weights are also written to `Tile::decoded` for the tokens that follow.
template <class V, class Decoder>
class Keeping : public Decoder {
 public:
  OCTAD_INLINE Keeping(const Tile& tile, typename Decoder::Scratch& scratch) : Decoder(tile, scratch), tile_(tile) {}

  [[nodiscard]] OCTAD_INLINE typename V::Floats load(int64_t k, int step, int vector) const {
    const auto weights = Decoder::load(k, step, vector);
    V::store(decoded_address<V, Decoder::kVectors>(tile_, k, step, vector), weights);
    return weights;
  }

 private:
  const Tile& tile_;
};

/// The weights that `Keeping` wrote.
template <class V, int kPanels, int kTokens>
class Kept {
 public:
  static constexpr int kVectors = kPanels * kPanelRows / V::kLanes;
  struct Scratch {};

  OCTAD_INLINE Kept(const Tile& tile, Scratch& /*scratch*/) : tile_(tile) {}

  /// The weights are in L1; it is the next tile's activations that come from further away.
  OCTAD_INLINE void advance(int64_t k) const {
    const int64_t offset_bytes = (kBlockSize + k) * kTokens * int64_t{sizeof(float)};
    OCTAD_UNROLL
    for (int line = 0; line < kSteps * kTokens * int{sizeof(float)}; line += kCacheLineBytes) {
      prefetch<CacheLevel::kL1>(tile_.activations, offset_bytes + line);
    }
  }

  [[nodiscard]] OCTAD_INLINE typename V::Floats load(int64_t k, int step, int vector) const {
    return V::load(decoded_address<V, kVectors>(tile_, k, step, vector));
  }

 private:
  const Tile& tile_;
};

}  // namespace octad::cpu::kernels
