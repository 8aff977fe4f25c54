// The main loop of a weight-only kernel's consumers.
//
// A warp decodes 64 terms of its 16 rows into registers, and starts their product. It decodes the next such chunk into
// a second set of registers while the tensor cores read the first.
#pragma once

#include <cstdint>

#include "cuda/group_reader.cuh"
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
  static constexpr bool kScalesSums = scales_sums(kSumming);
  static constexpr bool kKeepsCodes = kSumming == Summing::kMxCodes;
  static constexpr bool kIsMx = kSumming == Summing::kDecodingMx;
  static OCTAD_INLINE constexpr WeightOnlyLayout layout() { return {kTokens, kRows, kGroups}; }
  static constexpr int kStrips = layout().strips_per_group();
  using Sums = float[kStrips][kTokens / 2];
};

/// The first of a warp's 16 rows in a strip, within the tile.
__device__ __forceinline__ int fragment_row(int strip) { return 2 * strip * kStripRows + warp_index() * kFragmentRows; }

/// Of 16 terms.
constexpr int kChunkSteps = 4;

/// Adds the next `count` stages, at least one, to `sums`. `weights` reads and decodes each half of a strip's terms.
template <class S, class Weights>
__device__ __forceinline__ void multiply_stages(Weights& weights, typename S::Sums& sums, uint32_t token_ring,
                                                int count, Ring& ring) {
  constexpr int kChunks = 2 * S::kStrips;
  // The sums must have their first values before the first product starts.
#pragma unroll
  for (auto& strip : sums) ptx::claim(strip);
  uint32_t previous = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i, previous = ring.empty(), ring.advance()) {
    ring.wait_until_full();
    const uint64_t tokens = ptx::descriptor(token_ring + ring.stage * 2 * S::kTokens * ptx::kHandlesPerRow);
    typename Weights::Chunk codes[kChunks];
    weights.read_codes(codes[0], ring.stage, 0, 0);
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) weights.read_scales(ring.stage, strip);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int half = chunk / S::kStrips;
      const int strip = chunk % S::kStrips;
      const int next = chunk + 1;
      if (next < kChunks) weights.read_codes(codes[next], ring.stage, next % S::kStrips, next / S::kStrips);
      uint4 operands[kChunkSteps];
      weights.decode(operands, codes[chunk], strip, half);
      ptx::add_product<S::kType>(sums[strip], operands, tokens + half * S::kTokens * ptx::kHandlesPerRow);
      ptx::wait_for_products<1>();
      if (chunk == 0 && i > 0) ptx::arrive(previous);
    }
  }
  ptx::wait_for_products<0>();
  ptx::arrive(previous);
#pragma unroll
  for (auto& strip : sums) ptx::claim(strip);
}

template <int kSums>
__device__ __forceinline__ void scale_rows(float (&sums)[kSums], float2 factors) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = __fmul_rn(sums[i], i % 4 < 2 ? factors.x : factors.y);
}

/// A warp's 16 packed rows of a strip. A warp beyond the tile's rows takes some others, and those sums are dropped.
template <class S>
class PackedStrip {
  using Codes = Decoder<S::kCoding, S::kType>;

 public:
  using Reader = GroupReader<S::kCoding, S::kType, S::kGroups, true>;
  using Chunk = uint4[Codes::kStepWords];

  /// The lane's upper row of the weights.
  int row;

  PackedStrip() = default;
  __device__ __forceinline__ PackedStrip(const KernelParams& p, const uint8_t* shared, const WeightOnlyLayout& layout,
                                         const TileOrigin& origin, int strip)
      : stage_bytes_(layout.weight_stage_bytes()) {
    const int own_row = fragment_row(strip) < p.rows ? fragment_row(strip) : 0;
    // The compiler cannot take apart what comes from a shuffle, so a stage's loads all add one uniform register.
    const uint32_t address = ptx::shared_address(shared + layout.weights_offset() + own_row * layout.row_bytes);
    first_unit_ = static_cast<const uint8_t*>(__cvta_shared_to_generic(__shfl_sync(~0U, address, 0)));
    row = min(origin.row + own_row, p.padded_rows - kFragmentRows) + lane_index() / 4;
  }

  __device__ __forceinline__ const uint8_t* unit(int stage) const { return first_unit_ + stage * stage_bytes_; }

  __device__ __forceinline__ void read_codes(Chunk& chunk, int stage, int half) const {
    const auto* own = reinterpret_cast<const uint4*>(unit(stage)) + lane_index();
#pragma unroll
    for (int i = 0; i < Codes::kStepWords; ++i) chunk[i] = own[(half * Codes::kStepWords + i) * 32];
  }

  template <bool kScales>
  static __device__ __forceinline__ void decode(uint4 (&operands)[kChunkSteps], const Chunk& chunk,
                                                const typename Reader::Rows& rows, int half) {
    uint32_t words[kChunkSteps * Codes::kStepWords];
    memcpy(words, chunk, sizeof words);
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      operands[step] = Codes::template decode<kScales>(
          words + step * Codes::kStepWords, rows.groups[(half * kChunkSteps + step) * S::kGroups / (2 * kChunkSteps)]);
    }
  }

 private:
  const uint8_t* first_unit_;
  int stage_bytes_;
};

/// For packed weights, each of which is multiplied by its scale.
template <class S>
class DecodingMultiplier {
  using Strip = PackedStrip<S>;

 public:
  using Chunk = typename Strip::Chunk;

  __device__ __forceinline__ DecodingMultiplier(const KernelParams& p, const uint8_t* shared,
                                                const WeightOnlyLayout& layout, const TileOrigin& origin)
      : reader_(p.fragments, p.scale_dtype), tokens_(ptx::tile_handle(ptx::shared_address(shared))) {
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
      strips_[strip] = {p, shared, layout, origin, strip};
      reader_.start(rows_[strip], origin.packed_weights(p), strips_[strip].row);
    }
  }

  /// Adds the next `count` stages, at least one, to `sums`, and scales them by their rows.
  __device__ __forceinline__ void run(typename S::Sums& sums, int count, Ring& ring) {
    multiply_stages<S>(*this, sums, tokens_, count, ring);
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) scale_rows(sums[strip], rows_[strip].factors.of_sums);
  }

  __device__ __forceinline__ void read_codes(Chunk& chunk, int stage, int strip, int half) const {
    strips_[strip].read_codes(chunk, stage, half);
  }

  __device__ __forceinline__ void read_scales(int stage, int strip) {
    reader_.read(rows_[strip], strips_[strip].unit(stage));
  }

  __device__ __forceinline__ void decode(uint4 (&operands)[kChunkSteps], const Chunk& chunk, int strip,
                                         int half) const {
    Strip::template decode<true>(operands, chunk, rows_[strip], half);
  }

 private:
  typename Strip::Reader reader_;
  uint32_t tokens_;
  Strip strips_[S::kStrips];
  typename Strip::Reader::Rows rows_[S::kStrips];
};

}  // namespace octad::cuda::sm90
