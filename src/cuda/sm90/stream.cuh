// How one thread streams a tile's operand into the ring.
//
// A lone thread issues an instruction only every six cycles or so, and a stage may last 200. So all that can be is
// worked out before the loop, and each way of loading has a loop of its own.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "formats/gpu_tiles.h"

namespace octad::cuda::sm90 {

/// A tile's rows of one operand, and their place in the ring. Rows beyond the matrix arrive as zeros or not at all;
/// they feed only outputs that nobody stores.
struct Slab {
  int first_row;
  int rows;
  uint32_t address;
  int stage_bytes;

  /// The half that this block loads for a pair.
  __device__ __forceinline__ Slab own_half() const {
    const int skipped = ptx::rank_in_cluster() * (rows / 2);
    return {first_row + skipped, rows / 2, address + skipped * kBlockSize, stage_bytes};
  }
};

/// Packed rows are contiguous within each of the `kPanels` that they may touch.
template <int kPanels, bool kToPair>
__device__ __forceinline__ void stream_packed(const KernelParams& p, const Slab& whole, const KRange& range,
                                              Ring& ring) {
  const int padded_rows = p.padded_rows;
  const int expected_bytes = max(min(whole.rows, padded_rows - whole.first_row), 0) * kBlockSize;
  const Slab tile = kToPair ? whole.own_half() : whole;
  const int end_row = min(tile.first_row + tile.rows, padded_rows);
  const uint8_t* sources[kPanels];
  int steps[kPanels];
  int bytes[kPanels];
#pragma unroll
  for (int panel = 0, row = tile.first_row; panel < kPanels; ++panel) {
    const int next = (row | (gpu_tiles::kPanelRows - 1)) + 1;
    sources[panel] = p.packed_weights + gpu_tiles::row_offset(padded_rows, p.k_blocks, row, range.first);
    steps[panel] = gpu_tiles::panel_rows(padded_rows, row) * kBlockSize;
    bytes[panel] = (min(next, end_row) - row) * kBlockSize;
    row = next;
  }
  const uint64_t policy = ptx::cache_policy(p.reads_weights_once);

#pragma unroll 1
  for (int left = range.count; left > 0; --left, ring.advance()) {
    uint32_t address = tile.address + ring.stage * tile.stage_bytes;
    ring.wait_until_empty();
    ptx::arrive_expecting(ring.full(), expected_bytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (bytes[panel] <= 0) break;
      ptx::load_bytes<kToPair>({address, ring.full()}, sources[panel], bytes[panel], policy);
      sources[panel] += steps[panel];
      address += bytes[panel];
    }
  }
}

/// Streams rows of any matrix that TMA addresses; the tokens of a tiled kernel too.
template <bool kToPair>
__device__ __forceinline__ void stream_boxes(const CUtensorMap& map, uint64_t policy, const Slab& whole,
                                             const KRange& range, Ring& ring) {
  const Slab tile = kToPair ? whole.own_half() : whole;
  const int end_col = (range.first + range.count) * kBlockSize;
#pragma unroll 1
  for (int col = range.first * kBlockSize; col < end_col; col += kBlockSize, ring.advance()) {
    ring.wait_until_empty();
    ptx::arrive_expecting(ring.full(), whole.rows * kBlockSize);
    ptx::load_box<kToPair>({tile.address + ring.stage * tile.stage_bytes, ring.full()}, map, tile.first_row, col,
                           policy);
  }
}

/// Packed weights change only through `pack_weights`, which ends with a fence, so they may be read while the kernel
/// ahead still runs. That kernel may be writing any other weights.
template <int kPanels, bool kToPair>
__device__ __forceinline__ void stream_weights(const KernelParams& p, const Slab& tile, const KRange& range,
                                               Ring& ring) {
  if (p.packed_weights != nullptr) return stream_packed<kPanels, kToPair>(p, tile, range, ring);
  ptx::prefetch_map(p.weight_map);
  ptx::wait_for_previous_kernel();
  stream_boxes<kToPair>(p.weight_map, ptx::cache_policy(p.reads_weights_once), tile, range, ring);
}

}  // namespace octad::cuda::sm90
