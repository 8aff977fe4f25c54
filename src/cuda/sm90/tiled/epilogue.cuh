// The usual way out for a tile: rounded to 16 bits, through shared memory, written by TMA while the next tile starts.
// Each warpgroup has a staging area, and stores it in a few large boxes: TMA's queue is short, and a thread that issues
// many small ones waits for them.
#pragma once

#include <cstdint>

#include "cuda/elements.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/sm90/final_scales.cuh"

namespace octad::cuda::sm90 {

/// For a warpgroup's strips, the first at `token`.
template <int kStrips, int kRegisters>
__device__ __forceinline__ void apply_final_scales(float (&sums)[kStrips][kRegisters], const FinalScales& scales,
                                                   int token, int first_col) {
  ptx::wait_for_words();
  ptx::sync_warpgroup(warp_index() / 4);
  float token_scales[kStrips][2];
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    token_scales[i / 2][i % 2] =
        scales.of_token(token + i / 2 * kStripRows + warp_index() % 4 * kFragmentRows + i % 2 * 8 + lane_index() / 4);
  }
#pragma unroll
  for (int quad = 0; quad < kRegisters; quad += 4) {
    const float2 pair = scales.of_rows(first_col + 2 * quad + lane_index() % 4 * 2);
#pragma unroll
    for (int i = 0; i < 4 * kStrips; ++i) {
      float& sum = sums[i / 4][quad + i % 4];
      sum = scales.apply(sum, i % 2 == 0 ? pair.x : pair.y, token_scales[i / 4][i % 4 / 2]);
    }
  }
}

template <int kStrips, int kRegisters>
__device__ __forceinline__ void add_bias(float (&sums)[kStrips][kRegisters], const Matrix& bias, int first_col) {
#pragma unroll
  for (int i = 0; i < kRegisters; i += 4) {
    const float2 addends = load_bias_pair(bias, first_col + 2 * i + lane_index() % 4 * 2);
#pragma unroll
    for (auto& strip : sums) {
      strip[i] += addends.x, strip[i + 1] += addends.y, strip[i + 2] += addends.x, strip[i + 3] += addends.y;
    }
  }
}

/// Lays a warp's fragments out in the boxes. A box is all its warpgroup's rows by `kBoxCols`, in the swizzle of that
/// width.
template <DType kType, int kBoxCols, int kStrips, int kRegisters>
__device__ __forceinline__ void stage_fragments(uint32_t first_fragment, const float (&sums)[kStrips][kRegisters]) {
  constexpr int kRowBytes = 2 * kBoxCols;
  const int lane_offset = lane_index() % 16 * kRowBytes + lane_index() / 16 * 16;
  const int swizzled = lane_offset ^ ((lane_offset >> 3) & (kRowBytes - 16));
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
    for (int col = 0; col < 2 * kRegisters; col += 16) {
      const auto pair = [&](int i) {
        return narrow_pair<kType>(sums[strip][col / 2 + i], sums[strip][col / 2 + i + 1]);
      };
      const int box_row = (col / kBoxCols * kStrips + strip) * kStripRows;
      ptx::store_matrices(first_fragment + box_row * kRowBytes + (swizzled ^ (col % kBoxCols * 2)),
                          {pair(0), pair(2), pair(4), pair(6)});
    }
  }
}

/// The thread that issues a warpgroup's stores. It must wait for their reads before the block ends.
__device__ __forceinline__ bool issues_stores() { return warp_index() % 4 == 0 && ptx::elect_one(); }

/// `kThreads` store the first rows of a box of 64 columns. TMA would write all of them, over another expert's.
template <int kThreads = kWarpgroupThreads>
__device__ __forceinline__ void store_part_of_box(const Matrix& out, int token, int tokens, int first_col,
                                                  uint32_t box) {
  constexpr int kPieces = kBlockSize / 16;
  const int piece = static_cast<int>(threadIdx.x % kPieces);
  if (first_col + 8 * piece >= out.cols) return;
  auto* corner = static_cast<uint16_t*>(out.data) + token * out.row_stride + first_col + 8 * piece;
#pragma unroll 4
  for (int row = static_cast<int>(threadIdx.x % kThreads / kPieces); row < tokens; row += kThreads / kPieces) {
    *reinterpret_cast<float4*>(corner + row * out.row_stride) =
        ptx::load_float4(box + gpu_tiles::swizzled_offset(row, 16 * piece));
  }
}

/// Stores a warpgroup's strips of a tile, the first at `token`.
template <int kBoxCols, int kStrips, int kRegisters>
__device__ __forceinline__ void store_by_tma(const KernelParams& p, uint32_t staging, const TileOrigin& origin,
                                             int token, float (&sums)[kStrips][kRegisters]) {
  const int first_col = origin.row;
  constexpr int kBoxRows = kStrips * kStripRows;
  const int warp = warp_index();
  if (__builtin_expect(p.bias.rows != 0, false)) add_bias(sums, origin.bias(p), first_col);
  if (p.is_persistent) {
    if (issues_stores()) ptx::wait_for_store_reads();
    __syncwarp();
    ptx::sync_warpgroup(warp / 4);
  }
  const uint32_t first_fragment = staging + warp % 4 * kFragmentRows * kBoxCols * 2;
  if (__builtin_expect(p.out.dtype == DType::kBFloat16, true)) {
    stage_fragments<DType::kBFloat16, kBoxCols>(first_fragment, sums);
  } else {
    stage_fragments<DType::kFloat16, kBoxCols>(first_fragment, sums);
  }
  ptx::fence_for_async_readers();
  ptx::sync_warpgroup(warp / 4);
  if (const int tokens = origin.token + origin.tokens - token; origin.is_grouped && tokens < kBoxRows) {
#pragma unroll
    for (int col = 0; col < 2 * kRegisters; col += kBoxCols) {
      store_part_of_box(p.out, token, tokens, first_col + col, staging + col * kBoxRows * 2);
    }
  } else if (issues_stores()) {
#pragma unroll
    for (int col = 0; col < 2 * kRegisters; col += kBoxCols) {
      ptx::store_box(p.output_map, token, first_col + col, staging + col * kBoxRows * 2);
    }
    ptx::commit_stores();
  }
  __syncwarp();
}

/// As `store_by_tma` for a bundle, through a box for each warp.
template <int kStrips, int kRegisters>
__device__ __forceinline__ void store_by_warps(const KernelParams& p, uint32_t staging, const TileOrigin& origin,
                                               int token, float (&sums)[kStrips][kRegisters]) {
  constexpr int kBoxCols = kBlockSize / 2;
  const uint32_t box = staging + warp_index() * TiledLayout::kWarpOutputBytes;
  if (__builtin_expect(p.bias.rows != 0, false)) add_bias(sums, origin.bias(p), origin.row);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const int first = token + strip * kStripRows + warp_index() % 4 * kFragmentRows;
    const int tokens = min(origin.token + origin.tokens - first, kFragmentRows);
    if (tokens <= 0) break;
#pragma unroll
    for (int col = 0; col < 2 * kRegisters; col += kBoxCols) {
      float part[1][kBoxCols / 2];
#pragma unroll
      for (int i = 0; i < kBoxCols / 2; ++i) part[0][i] = sums[strip][col / 2 + i];
      if (p.out.dtype == DType::kBFloat16) {
        stage_fragments<DType::kBFloat16, kBoxCols>(box, part);
      } else {
        stage_fragments<DType::kFloat16, kBoxCols>(box, part);
      }
      __syncwarp();
      store_part_of_box<32>(p.out, first, tokens, origin.row + col, box);
      __syncwarp();
    }
  }
}

}  // namespace octad::cuda::sm90
