// Packs and unpacks weight-only layers (formats/gpu_fragments.h), and brings activations into their order of columns.
#include "cuda/quantize/repack.h"

#include "cuda/divisor.h"
#include "cuda/ptx/overlap.cuh"
#include "formats/gpu_fragments.h"

namespace octad::cuda {
namespace {

using gpu_fragments::kUnitRows;
using gpu_fragments::Layout;

constexpr int kThreads = 256;
constexpr int kUnitWords = gpu_fragments::code_bytes_per_unit(Coding::kUInt8) / 4;

// One scale, and its zero point if there is a place for it. Padding gets 0.
template <bool kPacks>
__device__ __forceinline__ void move_group(const Repacking& r, int row, int64_t group, const ScaleGrid& scale,
                                           uint8_t* zero) {
  const QuantizedStack& plain = r.plain;
  const bool exists = row < r.packed.rows && group * r.packed.group_cols < r.packed.cols;
  const int64_t block_row = plain.block_row(row);
  const int64_t block = exists ? r.order.block(group, r.packed.group_cols) : 0;
  if constexpr (kPacks) {
    scale.store(0, 0, 0, exists ? plain.scales.load(0, block_row, block) : 0);
    if (zero != nullptr) *zero = exists ? *plain.zeros.at<uint8_t>(block_row, block) : 0;
  } else if (exists) {
    plain.scales.store(0, block_row, block, scale.load(0, 0, 0));
    if (zero != nullptr) *plain.zeros.at<uint8_t>(block_row, block) = *zero;
  }
}

template <bool kPacks>
__device__ __forceinline__ void move_row(const Repacking& r, const Layout& layout, int row) {
  auto* bytes = static_cast<uint8_t*>(r.packed.data);
  float* scale = reinterpret_cast<float*>(bytes + layout.row_scales()) + row;
  uint8_t* zero = bytes + layout.row_zeros() + row;
  const Matrix& globals = r.plain.global_scales;
  const bool has_global = globals.data != nullptr && row < r.packed.rows;
  if constexpr (kPacks) {
    *scale = has_global ? *globals.at<float>(row, 0) : 1;
    if (r.packed.coding != Coding::kE4M3) *zero = middle_of(r.packed.coding);
  } else if (has_global) {
    *globals.at<float>(row, 0) = *scale;
  }
  if (!r.packed.has_groups()) move_group<kPacks>(r, row, 0, {scale}, r.packed.has_zeros ? zero : nullptr);
}

// A block takes one unit, whose codes pass through shared memory so that both sides move whole sectors.
template <bool kPacks>
__global__ void __launch_bounds__(kThreads) repack(const __grid_constant__ Repacking r) {
  __shared__ uint32_t words[kUnitWords];
  const Layout layout(r.packed);
  const Coding coding = r.packed.coding;
  const int first_row = static_cast<int>(blockIdx.x / layout.k_blocks) * kUnitRows;
  const int k_block = static_cast<int>(blockIdx.x % layout.k_blocks);
  const int thread = static_cast<int>(threadIdx.x);
  uint8_t* unit = static_cast<uint8_t*>(r.packed.data) + layout.unit(first_row, k_block);
  auto* unit_words = reinterpret_cast<uint32_t*>(unit);

  for (int i = thread; i < layout.scales_offset / 4; i += kThreads) words[i] = kPacks ? 0 : unit_words[i];
  __syncthreads();
  for (int i = thread; i < kUnitRows * kBlockSize; i += kThreads) {
    const auto [byte, shift] = gpu_fragments::place_of(coding, i / kBlockSize, i % kBlockSize);
    const int row = first_row + i / kBlockSize;
    const int64_t col = int64_t{k_block} * kBlockSize + i % kBlockSize;
    const int bit = byte % 4 * 8 + shift;
    if constexpr (kPacks) {
      const uint32_t code = r.packed_code(row, col);
      atomicOr(words + byte / 4, code << bit);
      if (coding == Coding::kE4M3 && (code & kE4M3Nan) == kE4M3Nan) {
        static_cast<uint8_t*>(r.packed.data)[layout.row_zeros() + row] = 1;
      }
    } else {
      r.unpack_code(row, col, words[byte / 4] >> bit & ((1U << bits_of(coding)) - 1));
    }
  }
  __syncthreads();
  for (int i = thread; kPacks && i < layout.scales_offset / 4; i += kThreads) unit_words[i] = words[i];

  const int row = first_row + thread % kUnitRows;
  const int group = thread / kUnitRows;
  if (group < layout.groups) {
    const int slot = Layout::slot(row, group);
    move_group<kPacks>(r, row, int64_t{k_block} * layout.groups + group,
                       {unit + layout.scales_offset + slot * layout.scale_bytes, r.packed.scale_dtype},
                       r.packed.has_zeros ? unit + layout.zeros_offset + slot : nullptr);
  }
  if (k_block == 0 && group == 0) move_row<kPacks>(r, layout, row);
}

struct GatherParams {
  Matrix from;
  Matrix to;
  ColumnOrder order;
  Divisor blocks_across;
};

constexpr int kGatherRows = 8;

// A thread takes one column of a few rows.
template <class Bits>
__global__ void __launch_bounds__(kThreads) gather_columns(const __grid_constant__ GatherParams p) {
  ptx::allow_next_kernel();
  const auto [down, across] = p.blocks_across.divide(blockIdx.x);
  const int64_t col = int64_t{across} * kThreads + threadIdx.x;
  const int64_t first_row = int64_t{down} * kGatherRows;
  ptx::wait_for_previous_kernel();
  if (col >= p.to.cols) return;
  const int64_t source = p.order.source(col);
  Bits values[kGatherRows];
#pragma unroll
  for (int i = 0; i < kGatherRows; ++i) {
    values[i] = source >= 0 && first_row + i < p.to.rows ? *p.from.at<Bits>(first_row + i, source) : 0;
  }
#pragma unroll
  for (int i = 0; i < kGatherRows; ++i) {
    if (first_row + i < p.to.rows) *p.to.at<Bits>(first_row + i, col) = values[i];
  }
}

}  // namespace

void launch_repack(const Repacking& repacking, bool packs, const Queue& queue) {
  const Layout layout(repacking.packed);
  if (packs) {
    check(cudaMemsetAsync(static_cast<uint8_t*>(repacking.packed.data) + layout.row_zeros(), 0, layout.padded_rows,
                          static_cast<cudaStream_t>(queue.stream)),
          "clear memory");
  }
  launch(packs ? repack<true> : repack<false>,
         {.blocks = int64_t{layout.padded_rows} / kUnitRows * layout.k_blocks, .threads = kThreads}, repacking, queue);
}

void launch_gather_columns(const Matrix& from, const ColumnOrder& order, const Matrix& to, const Queue& queue) {
  const int64_t across = ceil_div(to.cols, kThreads);
  launch(from.element_bytes() == 2 ? gather_columns<uint16_t> : gather_columns<uint32_t>,
         {.blocks = ceil_div(to.rows, kGatherRows) * across, .threads = kThreads, .starts_early = true},
         GatherParams{from, to, order, Divisor(across)}, queue);
}

}  // namespace octad::cuda
