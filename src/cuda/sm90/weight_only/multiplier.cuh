// The main loop of a weight-only kernel's consumers.
//
// A warp decodes 64 terms of its 16 rows into registers, and starts their product. It decodes the next such chunk into
// a second set of registers while the tensor cores read the first.
#pragma once

#include <cstdint>

#include "cuda/decoder.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tiled/schedule.cuh"

namespace octad::cuda::sm90 {

/// What is known of a weight-only kernel when it is compiled.
template <int kTileTokens, int kTileRows, Summing kSumming, DType kInput, bool kGrouped>
struct DecodingShape {
  static constexpr int kTokens = kTileTokens;
  static constexpr int kRows = kTileRows;
  static constexpr DType kType = kInput;
  static constexpr bool kIsGrouped = kGrouped;
  static constexpr Coding kCoding = coding_of(kSumming);
  static constexpr int kGroups = groups_per_stage(kSumming);
  static OCTAD_INLINE constexpr WeightOnlyLayout layout() { return {kTokens, kRows, kGroups}; }
  static constexpr int kStrips = layout().strips_per_group();
  using Sums = float[kStrips][kTokens / 2];
};

/// The first of a warp's 16 rows in a strip, within the tile.
__device__ __forceinline__ int fragment_row(int strip) { return 2 * strip * kStripRows + warp_index() * kFragmentRows; }

template <class S>
class DecodingMultiplier {
  using Codes = Decoder<S::kCoding, S::kType>;

 public:
  /// A warp beyond the tile's rows decodes some others, and those sums are dropped.
  __device__ __forceinline__ DecodingMultiplier(const KernelParams& p, const uint8_t* shared,
                                                const WeightOnlyLayout& layout, const TileOrigin& origin)
      : p_(p), tokens_(ptx::tile_handle(ptx::shared_address(shared))), stage_bytes_(layout.weight_stage_bytes()) {
    const gpu_fragments::Layout& packed = p.fragments;
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
      const int own_row = fragment_row(strip) < p.rows ? fragment_row(strip) : 0;
      units_[strip] = shared + layout.weights_offset() + own_row * layout.row_bytes;
      const int row = min(origin.row + own_row, packed.padded_rows - kFragmentRows) + lane_index() / 4;
      factors_[strip] = read_rows<S::kCoding, S::kType>(groups_[strip], origin.packed_weights(p), packed, row);
    }
  }

  /// Adds the next `count` stages, at least one, to `sums`, and scales them by their rows.
  __device__ __forceinline__ void run(typename S::Sums& sums, int count, Ring& ring) {
    // The sums must have their first values before the first product starts.
#pragma unroll
    for (auto& strip : sums) ptx::claim(strip);
    uint32_t previous = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i, previous = ring.empty(), ring.advance()) {
      ring.wait_until_full();
      const int offset = ring.stage * stage_bytes_;
      const uint32_t tokens = tokens_ + ring.stage * 2 * S::kTokens * ptx::kHandlesPerRow;
      uint4 slices[kChunks][Codes::kStepWords];
      read_codes(slices[0], offset, 0);
#pragma unroll
      for (int strip = 0; strip < S::kStrips; ++strip) {
        read_groups<S::kCoding, S::kType>(groups_[strip], units_[strip] + offset, p_.fragments, p_.scale_dtype,
                                          factors_[strip]);
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int half = chunk / S::kStrips;
        const int strip = chunk % S::kStrips;
        if (chunk + 1 < kChunks) read_codes(slices[chunk + 1], offset, chunk + 1);
        uint32_t words[kSteps * Codes::kStepWords];
        memcpy(words, slices[chunk], sizeof words);
        uint4 operands[kSteps];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          operands[step] = Codes::decode(words + step * Codes::kStepWords,
                                         groups_[strip][(half * kSteps + step) * S::kGroups / (2 * kSteps)]);
        }
        ptx::add_product<S::kType>(sums[strip], operands, tokens + half * S::kTokens * ptx::kHandlesPerRow);
        ptx::wait_for_products<1>();
        if (chunk == 0 && i > 0) ptx::arrive(previous);
      }
    }
    ptx::wait_for_products<0>();
    ptx::arrive(previous);
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
      ptx::claim(sums[strip]);
#pragma unroll
      for (int i = 0; i < S::kTokens / 2; ++i) {
        sums[strip][i] = __fmul_rn(sums[strip][i], i % 4 < 2 ? factors_[strip].of_sums.x : factors_[strip].of_sums.y);
      }
    }
  }

 private:
  // Of 16 terms, in a chunk.
  static constexpr int kSteps = 4;
  static constexpr int kChunks = 2 * S::kStrips;

  __device__ __forceinline__ void read_codes(uint4 (&slices)[Codes::kStepWords], int offset, int chunk) const {
    const auto* own = reinterpret_cast<const uint4*>(units_[chunk % S::kStrips] + offset) + lane_index();
#pragma unroll
    for (int i = 0; i < Codes::kStepWords; ++i) slices[i] = own[(chunk / S::kStrips * Codes::kStepWords + i) * 32];
  }

  const KernelParams& p_;
  uint32_t tokens_;
  int stage_bytes_;
  const uint8_t* units_[S::kStrips];
  typename Codes::Factors factors_[S::kStrips];
  typename Codes::Group groups_[S::kStrips][S::kGroups];
};

}  // namespace octad::cuda::sm90
