// Which tiles a block computes, and in what order.
#pragma once

#include "cuda/ptx/shared.cuh"
#include "cuda/sm90/params.h"

namespace octad::cuda::sm90 {

struct TileOrigin {
  int token;
  int row;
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

}  // namespace octad::cuda::sm90
