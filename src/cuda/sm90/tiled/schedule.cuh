// Which tiles a block computes, and in what order.
#pragma once

#include <type_traits>

#include "cuda/elements.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octad::cuda::sm90 {

/// Where a tile lies, and its operands. In a dense kernel the compiler knows that these are the parameters' own.
struct TileOrigin {
  int token;
  int row;
  bool is_grouped = false;
  int expert = 0;
  /// In a grouped product, later tokens are another expert's or nobody's.
  int tokens = 0;

  __device__ __forceinline__ const uint8_t* packed_weights(const KernelParams& p) const {
    return p.packed_weights + expert * p.experts.weight_bytes;
  }

  /// `source` is either of the operand's two in `p`.
  __device__ __forceinline__ ScaleSource weight_scales(const KernelParams& p, ScaleSource source) const {
    if (is_grouped && source.data != nullptr) source.data += expert * p.experts.weight_scale_bytes;
    return source;
  }
  __device__ __forceinline__ ScaleSource token_scales(const KernelParams& p, ScaleSource source) const {
    if (is_grouped && source.data != nullptr) source.data += expert * p.experts.token_scale_bytes;
    if (is_grouped) source.last_row = token + tokens - 1;
    return source;
  }

  __device__ __forceinline__ Matrix bias(const KernelParams& p) const {
    Matrix own = p.bias;
    own.data = static_cast<char*>(own.data) + expert * p.experts.bias_bytes;
    return own;
  }
};

/// A unit is what one cluster computes at a time: a tile, or two neighbours that share an operand. Clusters take
/// units in turn from one list. It runs through a band of tokens for each few weight rows, so that the units in flight
/// form a patch and the band stays in L2; every other band runs backwards, starting on weights that are still there.
class Schedule {
 public:
  __device__ __forceinline__ Schedule(const KernelParams& p, int tokens, int rows)
      : p_(p), tokens_(tokens), rows_(rows), unit_(ptx::cluster_index()) {}

  __device__ __forceinline__ bool has_tile() const { return unit_ < p_.bands.units; }
  __device__ __forceinline__ void advance() { unit_ += ptx::cluster_count(); }

  /// The second tile of a pair may lie beyond the matrix.
  __device__ __forceinline__ TileOrigin origin() const {
    const Bands& bands = p_.bands;
    const auto [band, within] = bands.units_per_band.divide(unit_);
    const auto [column, level] = band == bands.last ? bands.last_height.divide(within) : bands.height.divide(within);
    uint32_t token_tile = band * bands.height.value() + level;
    uint32_t row_tile = band % 2 == 0 ? column : bands.columns - 1 - column;
    if (p_.sharing == Sharing::kWeights) token_tile = 2 * token_tile + blockIdx.x % 2;
    if (p_.sharing == Sharing::kTokens) row_tile = 2 * row_tile + blockIdx.x % 2;
    return {static_cast<int>(token_tile * tokens_), static_cast<int>(row_tile * rows_)};
  }

 private:
  const KernelParams& p_;
  int tokens_;
  int rows_;
  uint32_t unit_;
};

/// The same for a grouped product (bundles.h). The two blocks of a cluster share a bundle's tokens.
///
/// Finding a unit takes a division and a load, half a microsecond in which consumers would leave the tensor cores idle.
/// So with `kByWarp` a whole warp makes each call, and its lanes find 32 units at a time.
template <bool kByWarp = false>
class GroupedSchedule {
 public:
  __device__ __forceinline__ GroupedSchedule(const KernelParams& p, int /*tokens*/, int rows) : p_(p), rows_(rows) {
    if (!p.experts.are_listed_early) ptx::wait_for_previous_kernel();
    bundles_ = p.experts.order.count_bundles();
    advance();
  }

  __device__ __forceinline__ bool has_tile() const { return current_.bundle.rows != 0; }

  __device__ __forceinline__ void advance() {
    if constexpr (kByWarp) {
      if (turn_ % 32 == 0) own_ = find(turn_ + lane_index());
      auto words = bit_cast<uint2>(own_.bundle);
      words = {__shfl_sync(~0U, words.x, turn_), __shfl_sync(~0U, words.y, turn_)};
      current_ = {bit_cast<Bundle>(words), __shfl_sync(~0U, own_.column, turn_)};
    } else {
      current_ = find(turn_);
    }
    ++turn_;
  }

  __device__ __forceinline__ TileOrigin origin() const {
    const auto [bundle, column] = current_;
    const uint32_t row_tile = p_.sharing == Sharing::kNone ? column : 2 * column + blockIdx.x % 2;
    return {bundle.first_row, static_cast<int>(row_tile * rows_), true, bundle.expert, bundle.rows};
  }

 private:
  __device__ __forceinline__ BundleOrder::Unit find(int turn) const {
    return p_.experts.order.find(ptx::cluster_index() + turn * ptx::cluster_count(), bundles_);
  }

  const KernelParams& p_;
  int rows_;
  int turn_ = 0;
  uint32_t bundles_;
  BundleOrder::Unit current_;
  BundleOrder::Unit own_;
};

template <class S, bool kByWarp = false>
using ScheduleOf = std::conditional_t<S::kIsGrouped, GroupedSchedule<kByWarp>, Schedule>;

/// Brings the scales and the bias of a tile's rows into L2, from where they are read only once the kernel ahead has
/// finished. Called by one whole warp.
__device__ __forceinline__ void prefetch_side_operands(const KernelParams& p, const TileOrigin& origin, int rows,
                                                       const KRange& range) {
  const int row = origin.row + min(lane_index() % 4 * kBlockSize, rows - 1);
  // Eight scales share a sector.
#pragma unroll 1
  for (int block = lane_index() / 4 * 8; p.weight_scales.data != nullptr && block < range.count + 7; block += 64) {
    ptx::prefetch_line(origin.weight_scales(p, p.weight_scales).at(row, range.first + min(block, range.count - 1)));
  }
  if (p.bias.rows != 0) {
    const int col = min(origin.row + min(lane_index() * 8, rows - 1), static_cast<int>(p.bias.cols) - 1);
    ptx::prefetch_line(static_cast<const char*>(origin.bias(p).data) +
                       col * p.bias.col_stride * p.bias.element_bytes());
  }
}

template <class S>
__device__ __forceinline__ void prefetch_for_first_tile(const KernelParams& p, int rows, const KRange& range) {
  const ScheduleOf<S> schedule(p, S::kTokens, rows);
  if (!S::kIsGrouped || schedule.has_tile()) prefetch_side_operands(p, schedule.origin(), rows, range);
}

}  // namespace octad::cuda::sm90
