// The main loop for a few tokens, and weights with at most one group in a stage.
//
// The time then goes into issuing the decoder's instructions, and a lane has fewer sums than weights. So the tensor
// cores multiply the codes themselves, which are exact in 16 bits, and the scales apply to each stage's sums.
#pragma once

#include <cstdint>

#include "cuda/sm90/weight_only/multiplier.cuh"

namespace octad::cuda::sm90 {

/// As `DecodingMultiplier`.
template <class S>
class ScalingMultiplier {
  static_assert(S::kStrips == 1 && S::kGroups == 1);
  static constexpr int kSums = S::kTokens / 2;
  using Strip = PackedStrip<S>;

 public:
  __device__ __forceinline__ ScalingMultiplier(const KernelParams& p, const uint8_t* shared,
                                               const WeightOnlyLayout& layout, const TileOrigin& origin)
      : reader_(p.fragments, p.scale_dtype),
        tokens_(ptx::tile_handle(ptx::shared_address(shared))),
        strip_(p, shared, layout, origin, 0) {
    reader_.template start<false>(rows_, origin.packed_weights(p), strip_.row);
  }

  __device__ __forceinline__ void run(typename S::Sums& sums, int count, Ring& ring) {
    float partial[kSums] = {};
    float2 scales{0, 0};
    uint32_t previous = 0;
    const auto finish_stage = [&](bool releases) {
      ptx::wait_for_products<0>();
      ptx::claim(partial);
      if (releases) ptx::arrive(previous);
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[0][i] = fmaf(partial[i], i % 4 < 2 ? scales.x : scales.y, sums[0][i]);
    };
    ptx::claim(partial);
#pragma unroll 1
    for (int i = 0; i < count; ++i, previous = ring.empty(), ring.advance()) {
      ring.wait_until_full();
      const uint64_t tokens = ptx::descriptor(tokens_ + ring.stage * 2 * S::kTokens * ptx::kHandlesPerRow);
      typename Strip::Chunk codes[2];
      strip_.read_codes(codes[0], ring.stage, 0);
      strip_.read_codes(codes[1], ring.stage, 1);
      const float2 next_scales = reader_.read_apart(rows_, strip_.unit(ring.stage));
      uint4 operands[2][kChunkSteps];
      Strip::template decode<false>(operands[0], codes[0], rows_, 0);
      finish_stage(i > 0);
      scales = next_scales;
      ptx::claim(partial);
      ptx::add_product<S::kType, false>(partial, operands[0], tokens);
      Strip::template decode<false>(operands[1], codes[1], rows_, 1);
      ptx::add_product<S::kType>(partial, operands[1], tokens + S::kTokens * ptx::kHandlesPerRow);
      ptx::wait_for_products<1>();
    }
    finish_stage(true);
    // In two steps, because the product of the factors may overflow.
    constexpr float kFactor = Decoder<S::kCoding, S::kType>::kFactor;
    scale_rows(sums[0], rows_.factors.of_sums);
    scale_rows(sums[0], {kFactor, kFactor});
  }

 private:
  typename Strip::Reader reader_;
  uint32_t tokens_;
  Strip strip_;
  typename Strip::Reader::Rows rows_;
};

}  // namespace octad::cuda::sm90
