// The main loop of a tiled kernel's consumers.
//
// While one warpgroup adds its partial sums, the tensor cores work for the other, with hardly a cycle to spare. So the
// loop is unrolled: the compiler then folds the wait for the next stage, and its addresses, into those additions.
#pragma once

#include <cstdint>

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octad::cuda::sm90 {

template <int kTokens, int kRows>
struct Shape {
  static constexpr TiledLayout kLayout{kTokens, kRows};
  static constexpr int kStrips = kLayout.strips_per_group();
  static constexpr int kStagesAtOnce = kLayout.stages_at_once();
  static constexpr int kConsumerWarps = 4 * kLayout.consumer_groups();
  static constexpr int kRowsPerScale = kLayout.rows_per_scale();
  static constexpr int kBoxCols = kLayout.box_cols();
  static constexpr int kScaleStageBytes = kLayout.scale_stage_bytes();
  using Sums = float[kStrips][kRows / 2];
};

template <int kTokens, int kRows>
class Multiplier {
 public:
  using S = Shape<kTokens, kRows>;

  __device__ __forceinline__ Multiplier(const KernelParams& p, uint32_t shared, uint32_t scales, const Ring& ring)
      : group_token_(warp_index() / 4 * S::kStrips * kStripRows),
        first_handle_(ptx::tile_handle(shared)),
        scales_(scales),
        own_scales_(scales + 4 * (group_token_ + warp_index() % 4 * kFragmentRows + lane_index() / 4)),
        // A stage that a pair fills together is free once both have finished with it.
        releases_partner_(lane_index() == 0 && p.sharing != Sharing::kNone),
        partner_{ptx::address_in_block(ring.barriers, p.sharing == Sharing::kNone ? 0 : 1 - ptx::rank_in_cluster()),
                 ring.stages} {}

  /// Adds the next `count` stages to `sums`.
  __device__ __forceinline__ void run(typename S::Sums& sums, int count, Ring& ring) const {
    if constexpr (S::kStagesAtOnce == 2) {
#pragma unroll 2
      for (; count >= 2; count -= 2) {
        Step first;
        Step second;
        start(first, ring, 0);
        ring.advance();
        start(second, ring, 0);
        ring.advance();
        finish<1>(first, sums[0], true);
        finish<0>(second, sums[0], true);
      }
    }
#pragma unroll(S::kStagesAtOnce == 2 ? 1 : kTokens * kRows > 128 * 128 ? 8 : 4)
    for (; count > 0; --count, ring.advance()) {
      Step step;
#pragma unroll
      for (int strip = 0; strip < S::kStrips; ++strip) {
        start(step, ring, strip);
        finish<0>(step, sums[strip], strip == S::kStrips - 1);
      }
    }
  }

 private:
  static constexpr int kRegisters = kRows / 2;

  // One strip's product over one stage, and the scales that go with it.
  struct Step {
    float partial[kRegisters];
    float weight_scales[kRows / S::kRowsPerScale];
    /// Of the lane's upper and lower token.
    float token_scales[2];
    int stage;
    uint32_t empty_barrier;
  };

  __device__ __forceinline__ void start(Step& step, const Ring& ring, int strip) const {
    const uint32_t handle = first_handle_ + ring.stage * (kTokens + kRows) * ptx::kHandlesPerRow;
    const int offset = ring.stage * S::kScaleStageBytes;
    step.stage = ring.stage;
    step.empty_barrier = ring.empty();
    if (strip == 0) {
      ring.wait_until_full();
#pragma unroll
      for (int run = 0; run < kRows / S::kRowsPerScale; ++run) {
        step.weight_scales[run] = ptx::load_float(scales_ + offset + 4 * (kTokens + run));
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      step.token_scales[i] = ptx::load_float(own_scales_ + offset + 4 * (strip * kStripRows + 8 * i));
    ptx::start_product(step.partial, handle + (group_token_ + strip * kStripRows) * ptx::kHandlesPerRow,
                       handle + kTokens * ptx::kHandlesPerRow);
  }

  template <int kStillRunning>
  __device__ __forceinline__ void finish(Step& step, float (&sums)[kRegisters], bool is_last_of_stage) const {
    ptx::wait_for_products<kStillRunning>();
    ptx::claim(step.partial);
    if (is_last_of_stage) {
      // Every lane has read scales, so each arrives. The partner writes only tiles, which wgmma is done with.
      ptx::arrive(step.empty_barrier);
      if (releases_partner_) ptx::arrive_in_cluster(partner_.empty(step.stage));
    }
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) {
      const float scale = step.token_scales[i % 4 / 2] * step.weight_scales[2 * i / S::kRowsPerScale];
      sums[i] = fmaf(step.partial[i], scale, sums[i]);
    }
  }

  int group_token_;
  uint32_t first_handle_;
  uint32_t scales_;
  uint32_t own_scales_;
  bool releases_partner_;
  Ring partner_;
};

}  // namespace octad::cuda::sm90
