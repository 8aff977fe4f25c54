// The memory-bound kernels around grouped products, for every architecture.
#pragma once

#include "cuda/bundles.h"
#include "cuda/runtime.h"

namespace octad::cuda {

/// As `prepare_quantizer_for_products`.
void prepare_sorting_for_products();
void prepare_rows_for_products();

/// For `Grouping::kIds`, `run_starts` has room for an int for each row and one more.
void launch_list_bundles(const RowGroups& groups, const Bundles& bundles, int* run_starts, const Queue& queue);

/// Copies the rows of the bundles in the order of their experts' packed columns, or else as they are. The rest of each
/// row of `to` becomes 0.
void launch_arrange(const GroupedProduct& product, const Bundles& bundles, const Matrix& to, const Queue& queue);

/// A layer's pairs, sorted by expert into the rows of its buffers.
struct Sorting {
  /// Each expert's first row is a multiple of this, so that Hopper's kernels can load their scales four at a time.
  static constexpr int kRowMultiple = 4;
  /// So many pairs need no kernel for their sorting (warp_sort.cuh).
  static constexpr int kMostInWarp = 32;

  Routing routing;
  /// Each pair's row, or -1. Their order within an expert varies from call to call, and changes no result.
  int* rows;

  [[nodiscard]] OCTAD_INLINE int pairs() const { return static_cast<int>(routing.tokens()) * routing.top_k(); }
  [[nodiscard]] int64_t most_rows() const {
    return round_up(pairs() + int64_t{kRowMultiple - 1} * std::min(pairs(), routing.experts), kRowMultiple);
  }
};

/// A sorting to be made, and the bundles of both products, which may be the same.
struct SortParams {
  Sorting sorting;
  Divisor top_k;
  Bundles first;
  Bundles second;
};

/// Fills `sorting.rows` and lists the bundles.
void launch_sort(const SortParams& sort, const Queue& queue);

/// Sorts the pairs, and writes each one's token to its row of `to`. Codes are made as `format` says.
void launch_spread(const SortParams& sort, const Matrix& x, const ScaledMatrix& to, const ActivationFormat& format,
                   const Queue& queue);

/// Writes the hidden values of each pair's row of `gate_up` likewise.
void launch_gate(const Sorting& sorting, const Matrix& gate_up, const Gating& gating, const ScaledMatrix& to,
                 const ActivationFormat& format, const Queue& queue);

/// The weighted sum of each token's rows of `results`.
void launch_combine(const Sorting& sorting, const Matrix& results, const Matrix& out, const Queue& queue);

}  // namespace octad::cuda
