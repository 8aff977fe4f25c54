// Scales that do not change along K. They stay out of the main loop, and wait in shared memory for the finished sums.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tiled/schedule.cuh"

namespace octad::cuda::sm90 {

/// Those of one tile. Where only one operand has them, the other's are 1.
struct FinalScales {
  /// Where the scales of token 0 and of weight row 0 would lie.
  uint32_t tokens;
  uint32_t rows;

  FinalScales() = default;
  __device__ __forceinline__ FinalScales(uint32_t token_area, int first_token, uint32_t row_area, int first_row)
      : tokens(token_area - 4U * first_token), rows(row_area - 4U * first_row) {}

  /// Called by `kThreads` neighbouring threads. Each calls `ptx::wait_for_words`, and then they meet, before any reads.
  template <int kThreads>
  __device__ __forceinline__ void fetch(const KernelParams& p, const TileOrigin& tile, int first_token, int token_count,
                                        int row_count) const {
    const auto fetch_side = [](const ScaleSource& source, uint32_t origin, int first, int count) {
#pragma unroll 1
      for (int i = first + static_cast<int>(threadIdx.x % kThreads); i < first + count; i += kThreads) {
        if (source.data == nullptr) {
          ptx::store(origin + 4U * i, 1.0f);
        } else {
          ptx::load_words<1>(origin + 4U * i, source.at(i, 0));
        }
      }
    };
    fetch_side(tile.token_scales(p, p.final_token_scales), tokens, first_token, token_count);
    fetch_side(tile.weight_scales(p, p.final_weight_scales), rows, tile.row, row_count);
  }

  __device__ __forceinline__ float of_token(int token) const { return ptx::load_float(tokens + 4U * token); }
  /// Of an even row and the next.
  __device__ __forceinline__ float2 of_rows(int row) const { return ptx::load_float2(rows + 4U * row); }

  /// Never fused with the bias, so that every way out of a kernel gives the same bits.
  static __device__ __forceinline__ float apply(float sum, float row_scale, float token_scale) {
    return __fmul_rn(__fmul_rn(sum, row_scale), token_scale);
  }
};

}  // namespace octad::cuda::sm90
