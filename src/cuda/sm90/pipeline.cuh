// The ring of stages between a block's producer and its consumers, and the weights that flow through it.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/sm90/params.h"
#include "formats/gpu_tiles.h"

namespace octad::cuda::sm90 {

/// The warp's index, in a form that the compiler knows to be the same in all its lanes.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0); }
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % 32); }

/// One thread's place in the ring. A stage's full barrier says that its loads have landed, and its empty barrier that
/// the consumers are done with it.
struct Ring {
  uint32_t barriers;
  int stages;
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ uint32_t full(int index) const { return barriers + 16 * index; }
  __device__ __forceinline__ uint32_t empty(int index) const { return full(index) + 8; }
  __device__ __forceinline__ uint32_t full() const { return full(stage); }
  __device__ __forceinline__ uint32_t empty() const { return empty(stage); }
  __device__ __forceinline__ uint32_t sum_barrier() const { return full(kMaxStages); }

  /// Called by one whole warp.
  __device__ __forceinline__ void init(int full_arrivals, int empty_arrivals) const {
    static_assert(kMaxStages <= 32);
    if (lane_index() < stages) {
      ptx::init_barrier(full(lane_index()), full_arrivals);
      ptx::init_barrier(empty(lane_index()), empty_arrivals);
    }
    if (lane_index() == 0) ptx::init_barrier(sum_barrier(), 1);
    ptx::fence_barrier_init();
    __syncwarp();
  }

  __device__ __forceinline__ void wait_until_full() const { ptx::wait(full(), parity); }
  __device__ __forceinline__ void wait_until_empty() const { ptx::wait(empty(), parity ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

/// The blocks of 128 terms that this thread block sums.
struct KRange {
  int rank;
  int first;
  int count;

  __device__ __forceinline__ explicit KRange(const KernelParams& p) : rank(p.splits == 1 ? 0 : ptx::rank_in_cluster()) {
    const int left_over = p.k_blocks - p.k_blocks_per_split * p.splits;
    first = rank * p.k_blocks_per_split + min(rank, left_over);
    count = p.k_blocks_per_split + (rank < left_over ? 1 : 0);
  }
};

/// Loads a run of weight rows, one block of 128 terms at a time. Rows beyond the matrix arrive as zeros or not at all;
/// they feed only outputs that nobody stores.
class WeightLoader {
 public:
  __device__ __forceinline__ WeightLoader(const KernelParams& p, int first_row, int rows)
      : p_(p), first_row_(first_row), end_row_(first_row + rows) {
    if (is_packed(p)) end_row_ = max(first_row, min(end_row_, padded_rows()));
  }

  /// Packed weights change only through `pack_weights`, which ends with a fence, so they may be read while the kernel
  /// ahead still runs. That kernel may be writing any other weights.
  static __device__ __forceinline__ bool is_packed(const KernelParams& p) {
    return p.product.w.packing == Packing::kGpuTiles;
  }

  __device__ __forceinline__ int bytes() const { return (end_row_ - first_row_) * kBlockSize; }

  __device__ __forceinline__ void load(const ptx::Destination& to, int k_block) const {
    const uint64_t policy = ptx::cache_policy(p_.reads_weights_once);
    if (!is_packed(p_)) return ptx::load_box(to, p_.weight_map, first_row_, k_block * kBlockSize, policy);
    for_each_run(k_block, [&](const uint8_t* source, int offset, int bytes) {
      ptx::load_bytes({to.address + offset, to.barrier, to.to_pair}, source, bytes, policy);
    });
  }

  __device__ __forceinline__ void prefetch(int k_block) const {
    if (!is_packed(p_)) return ptx::prefetch_box(p_.weight_map, first_row_, k_block * kBlockSize);
    for_each_run(k_block, [](const uint8_t* source, int, int bytes) { ptx::prefetch_bytes(source, bytes); });
  }

 private:
  __device__ __forceinline__ int padded_rows() const {
    return round_up(static_cast<uint32_t>(p_.product.w.values.rows), gpu_tiles::kRowMultiple);
  }

  // The rows are contiguous within each panel that they touch.
  template <class Visit>
  __device__ __forceinline__ void for_each_run(int k_block, const Visit& visit) const {
    const auto* packed = static_cast<const uint8_t*>(p_.product.w.values.data);
#pragma unroll 1
    for (int row = first_row_; row < end_row_;) {
      const int next = min((row | (gpu_tiles::kPanelRows - 1)) + 1, end_row_);
      visit(packed + gpu_tiles::row_offset(padded_rows(), p_.k_blocks, row, k_block), (row - first_row_) * kBlockSize,
            (next - row) * kBlockSize);
      row = next;
    }
  }

  const KernelParams& p_;
  int first_row_;
  int end_row_;
};

/// Brings the scales and the bias of a tile's rows into L2, from where they are read only once the kernel ahead has
/// finished. Called by one whole warp.
__device__ __forceinline__ void prefetch_side_operands(const Product& product, int first_row, int rows,
                                                       const KRange& range) {
  const int last_row = static_cast<int>(product.n()) - 1;
  const int row = min(first_row + min(lane_index() % 4 * kBlockSize, rows - 1), last_row);
  // Eight scales share a sector.
#pragma unroll 1
  for (int block = lane_index() / 4 * 8; block < range.count + 7; block += 64) {
    ptx::prefetch_line(product.w.scale_at(row, range.first + min(block, range.count - 1)));
  }
  if (product.has_bias()) {
    const int64_t col = min(first_row + min(lane_index() * 8, rows - 1), last_row);
    ptx::prefetch_line(static_cast<const char*>(product.bias.data) +
                       col * product.bias.col_stride * product.bias.element_bytes());
  }
}

}  // namespace octad::cuda::sm90
