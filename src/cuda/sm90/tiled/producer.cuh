// The two warps that fill a tiled kernel's ring: one issues the tiles' loads, the other gathers their scales.
#pragma once

#include <cstdint>

#include "cuda/elements.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tiled/schedule.cuh"

namespace octad::cuda::sm90 {

/// The issuing thread, and each lane of the gathering warp.
constexpr int kFullArrivals = 1 + 32;

/// This block's part in loading one tile's stages. Of an operand that a pair shares, it loads half, for both.
template <int kTokens, int kRows>
class TileLoader {
 public:
  __device__ __forceinline__ TileLoader(const KernelParams& p, uint32_t shared, TileOrigin origin)
      : p_(p),
        shared_(shared),
        origin_(origin),
        weights_(p, origin.row + skipped(Sharing::kWeights, kRows), p.sharing == Sharing::kWeights ? kRows / 2 : kRows),
        stage_bytes_(kTokens * kBlockSize + WeightLoader(p, origin.row, kRows).bytes()) {}

  /// Comes first in a stage, and announces all its bytes. It names the tile too, which spares the consumers the
  /// schedule's divisions.
  __device__ __forceinline__ void load_weights(const Ring& ring, int k_block) const {
    const TiledLayout layout{kTokens, kRows, p_.stages, p_.is_persistent};
    ptx::store(shared_ + layout.scales_offset() + ring.stage * layout.scale_stage_bytes() + layout.origin_offset(),
               bit_cast<uint2>(origin_));
    ptx::arrive_expecting(ring.full(), stage_bytes_);
    weights_.load(destination(ring, kTokens + skipped(Sharing::kWeights, kRows), Sharing::kWeights), k_block);
  }

  __device__ __forceinline__ void load_tokens(const Ring& ring, int k_block) const {
    const int first = skipped(Sharing::kTokens, kTokens);
    ptx::load_box(destination(ring, first, Sharing::kTokens), p_.token_map, origin_.token + first, k_block * kBlockSize,
                  ptx::cache_policy(false));
  }

  __device__ __forceinline__ void prefetch_weights(int k_block) const { weights_.prefetch(k_block); }

 private:
  // The rows of an operand that the other block of the pair loads, ahead of this block's.
  __device__ __forceinline__ int skipped(Sharing operand, int rows) const {
    return p_.sharing == operand && blockIdx.x % 2 == 1 ? rows / 2 : 0;
  }

  __device__ __forceinline__ ptx::Destination destination(const Ring& ring, int row, Sharing operand) const {
    return {shared_ + ring.stage * TiledLayout{kTokens, kRows}.stage_bytes() + row * kBlockSize, ring.full(),
            p_.sharing == operand};
  }

  const KernelParams& p_;
  uint32_t shared_;
  TileOrigin origin_;
  WeightLoader weights_;
  int stage_bytes_;
};

/// Called by one thread.
template <int kTokens, int kRows>
__device__ __forceinline__ void load_tiles(const KernelParams& p, uint32_t shared, const KRange& range, Ring ring) {
  Schedule<kTokens, kRows> schedule(p);
  int early = WeightLoader::is_packed(p) ? min(p.stages, range.count) : 0;
  {
    const TileLoader<kTokens, kRows> loader(p, shared, schedule.origin());
    for (Ring ahead = ring; ahead.stage < early; ++ahead.stage) loader.load_weights(ahead, range.first + ahead.stage);
    for (int i = early; i < min(range.count, early + p.prefetch); ++i) loader.prefetch_weights(range.first + i);
  }
  if (p.trigger == 0) ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  if (p.trigger == 1) ptx::allow_next_kernel();

  for (; schedule.has_tile(); schedule.advance(), early = 0) {
    const TileLoader<kTokens, kRows> loader(p, shared, schedule.origin());
#pragma unroll 1
    for (int i = 0; i < range.count; ++i, ring.advance()) {
      if (i >= early) {
        ring.wait_until_empty();
        loader.load_weights(ring, range.first + i);
      }
      loader.load_tokens(ring, range.first + i);
    }
  }
  ptx::allow_next_kernel();

  // The other block's consumers arrive on this block's barriers, which must outlive that.
  if (p.sharing == Sharing::kNone) return;
  for (int i = 0; i < p.stages; ++i, ring.advance()) ring.wait_until_empty();
}

/// Called by one whole warp. Word-sized copies take scales at any strides. A stage gets one scale per token, then one
/// per run of weight rows; beyond the edges they repeat the last.
template <int kTokens, int kRows>
__device__ __forceinline__ void gather_scales(const KernelParams& p, uint32_t scales, const KRange& range, Ring ring) {
  constexpr TiledLayout kLayout{kTokens, kRows};
  constexpr int kWeightScales = kRows / kLayout.rows_per_scale();
  static_assert(kWeightScales <= TiledLayout::kWeightScaleSlots);
  const Product& product = p.product;
  const int lane = lane_index();
  const int last_token = static_cast<int>(product.m()) - 1;
  const int token_shift = product.a.block_rows == 1 ? 0 : 7;
  static_assert(kBlockSize == 1 << 7);

  Schedule<kTokens, kRows> schedule(p);
  prefetch_side_operands(product, schedule.origin().row, kRows, range);
  ptx::wait_for_previous_kernel();
  for (; schedule.has_tile(); schedule.advance()) {
    const TileOrigin origin = schedule.origin();
    const int row = min(origin.row + lane * kLayout.rows_per_scale(), static_cast<int>(product.n()) - 1);
    const float* weight_scale = product.w.scales.at<float>(row / kBlockSize, range.first);
    const float* token_scales = product.a.scales.at<float>(0, range.first);
#pragma unroll 1
    for (int i = 0; i < range.count; ++i, ring.advance()) {
      const uint32_t slot = scales + ring.stage * kLayout.scale_stage_bytes() + 4 * lane;
      ring.wait_until_empty();
#pragma unroll
      for (int token = 0; token < kTokens; token += 32) {
        const uint32_t scale_row = min(origin.token + token + lane, last_token) >> token_shift;
        ptx::load_word(slot + 4 * token, token_scales + scale_row * product.a.scales.row_stride);
      }
      if (lane < kWeightScales) ptx::load_word(slot + 4 * kTokens, weight_scale);
      ptx::arrive_after_words(ring.full());
      weight_scale += product.w.scales.col_stride;
      token_scales += product.a.scales.col_stride;
    }
  }
  ptx::wait_for_words();
}

}  // namespace octad::cuda::sm90
