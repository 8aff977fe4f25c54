// What the host hands to the Hopper kernels.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/bundles.h"
#include "cuda/divisor.h"
#include "cuda/sm90/plan.h"
#include "cuda/tensor_map.h"
#include "formats/gpu_fragments.h"
#include "formats/operands.h"

namespace octad::cuda::sm90 {

/// For a kernel that quantizes into `a` all but the first `head_blocks` of the first `head_tokens` (tiled/rolling.cuh).
struct Rolling {
  Matrix floats;
  int head_tokens;
  int head_blocks;
  /// Tokens claimed, then for each tile of tokens how many are written.
  uint32_t* counters;
};

/// The grid of units that tiled/schedule.cuh walks.
struct Bands {
  uint32_t units;
  uint32_t columns;
  uint32_t last;
  Divisor units_per_band;
  Divisor height;
  Divisor last_height;
};

/// An operand's scales, in the terms in which a kernel addresses them.
struct ScaleSource {
  /// Null if there are none.
  const char* data;
  int64_t block_stride_bytes;
  uint32_t row_stride_bytes;
  int last_row;
  /// From a row of the operand to its row of scales, and from a column to its block.
  uint8_t shift;
  uint8_t col_shift;

  /// Rows beyond the operand get the last one's.
  [[nodiscard]] OCTAD_INLINE const char* at(int row, int block) const {
    return data + block * block_stride_bytes + offset_of(row);
  }
  [[nodiscard]] OCTAD_INLINE uint64_t offset_of(int row) const {
    return uint64_t{static_cast<uint32_t>(row < last_row ? row : last_row) >> shift} * row_stride_bytes;
  }
};

/// What a grouped product has beyond the parameters of its first expert.
struct Experts {
  BundleOrder order;
  /// The bundles were listed before the kernel ahead could start, so they may be read while it runs.
  bool are_listed_early;
  /// From one expert to the next: in rows of `weight_maps`, in packed weights, and in the other operands.
  int weight_rows;
  int64_t weight_bytes;
  int64_t weight_scale_bytes;
  int64_t token_scale_bytes;
  int64_t bias_bytes;
};

/// A kernel's start is spent on misses in the cache of its parameters, so those it needs first lie together.
struct KernelParams {
  int k_blocks;
  int rows;
  int splits;
  int k_blocks_per_split;
  /// `2^16 / splits`, rounded up.
  uint32_t inverse_splits;
  int stages;
  /// In a decode kernel (stream.cuh), at most `stages`. Or asked of L2 at the start of an MXFP8 product.
  int stages_in_flight;
  Sharing sharing;
  bool is_persistent;
  /// The output is 16-bit, and its rows start and end at multiples of 16 bytes.
  bool has_tma_output;
  bool stores_by_tma;
  /// No block reads the same weights much later than the first.
  bool reads_weights_once;
  /// The scales of each four tokens, the last four too, are one aligned run.
  bool has_scale_runs;
  /// Of either operand.
  bool has_loop_scales;
  bool has_final_scales;
  /// For fine summing: the runs of terms in a stage.
  uint8_t runs;
  /// Null if the weights are not packed. Of an MXFP8 product, their staged scales.
  const uint8_t* packed_weights;
  int padded_rows;
  Bands bands;
  /// An operand has its scales either here, for the main loop, or among the final ones. `last_row` is always set.
  ScaleSource token_scales;
  ScaleSource weight_scales;

  /// Of the weights of a weight-only kernel.
  gpu_fragments::Layout fragments;
  DType scale_dtype;

  ScaledMatrix a;
  Matrix bias;
  Matrix out;
  Rolling rolling;
  ScaleSource final_token_scales;
  ScaleSource final_weight_scales;
  Experts experts;

  /// Unless the weights are packed.
  CodeMaps weight_maps{};
  /// Not for decode kernels; the second only if TMA stores.
  CodeMaps token_maps{};
  CUtensorMap output_map{};
};

using Kernel = void (*)(KernelParams);

/// The compiled kernel for an entry of `kTiles` of that family, or null.
Kernel decode_kernel(int instance, Summing summing, DType activations);
template <Summing kSumming>
Kernel tiled_kernel(int instance);
template <DType kType, bool kIsGrouped = false>
Kernel weight_only_kernel(int instance, Summing summing);
Kernel grouped_decode_kernel(int instance, Summing summing);
Kernel grouped_tiled_kernel(int instance, Summing summing);
Kernel mx_kernel(int instance, Summing summing);

/// `Instances::get<instance>()`, for an instance that is known only at run time.
template <class Instances, size_t kInstance = 0>
Kernel look_up(int instance) {
  if constexpr (kInstance == Instances::kCount) {
    return nullptr;
  } else {
    return instance == kInstance ? Instances::template get<kInstance>() : look_up<Instances, kInstance + 1>(instance);
  }
}

}  // namespace octad::cuda::sm90
