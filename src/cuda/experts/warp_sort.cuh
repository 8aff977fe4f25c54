// Sorts so few pairs that a warp holds them all. Each warp that needs the result can then work it out for itself,
// sooner than a kernel ahead would deliver it.
#pragma once

#include "cuda/experts/kernels.h"

namespace octad::cuda {

class WarpSort {
 public:
  /// Made by a whole warp, whose lanes are the pairs.
  __device__ __forceinline__ explicit WarpSort(const SortParams& p) : p_(p) {
    const auto [token, choice] = p.top_k.divide(lane());
    expert_ = lane() < p.sorting.pairs() ? p.sorting.routing.expert_of(token, static_cast<int>(choice)) : -1;
    const uint32_t alike = __match_any_sync(~0U, expert_);
    rank_ = __popc(alike & earlier_lanes());
    count_ = __popc(alike);
    // Experts go in the order of their first pairs. Those before this one's take whole multiples of rows, which are
    // added up a bit at a time.
    const int multiples = expert_ >= 0 && rank_ == 0 ? ceil_div(count_, Sorting::kRowMultiple) : 0;
    const uint32_t before_first = (alike & -alike) - 1;
    int taken = 0;
#pragma unroll
    for (int bit = 1; bit <= Sorting::kMostInWarp / Sorting::kRowMultiple; bit *= 2) {
      taken += bit * __popc(__ballot_sync(~0U, (multiples & bit) != 0) & before_first);
    }
    row_ = expert_ < 0 ? -1 : taken * Sorting::kRowMultiple + rank_;
  }

  __device__ __forceinline__ int row_of(int pair) const { return __shfl_sync(~0U, row_, pair); }

  /// Writes what `launch_sort` would. One whole warp of the kernel calls it.
  __device__ __forceinline__ void publish() const {
    if (lane() < p_.sorting.pairs()) p_.sorting.rows[lane()] = row_;
    list(p_.first);
    if (p_.second.list != p_.first.list) list(p_.second);
  }

 private:
  static __device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % Sorting::kMostInWarp); }
  static __device__ __forceinline__ uint32_t earlier_lanes() { return (1U << lane()) - 1; }

  __device__ __forceinline__ void list(const Bundles& bundles) const {
    const bool starts = expert_ >= 0 && (rank_ & (bundles.height - 1)) == 0;
    const uint32_t all = __ballot_sync(~0U, starts);
    if (starts) {
      bundles.list[__popc(all & earlier_lanes())] = {row_, static_cast<uint16_t>(min(count_ - rank_, bundles.height)),
                                                     static_cast<uint16_t>(expert_)};
    }
    if (lane() == 0) *bundles.count = __popc(all);
  }

  const SortParams& p_;
  int expert_;
  int rank_;
  int count_;
  int row_;
};

}  // namespace octad::cuda
