// How the rows of a grouped product are shared out.
//
// A bundle is as many rows of one expert as a tile holds, or fewer. A kernel ahead of the product lists the bundles in
// the workspace (experts/sort.cu), so the host never needs to know them. A unit of work is a bundle times one column
// of tiles, and blocks take the units in turn.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/divisor.h"
#include "formats/experts.h"

namespace octad::cuda {

struct alignas(8) Bundle {
  int first_row;
  uint16_t rows;
  uint16_t expert;

  [[nodiscard]] OCTAD_INLINE RowRange range() const { return {first_row, rows}; }
};

static_assert(kMostExperts <= UINT16_MAX);

struct Bundles {
  Bundle* list;
  int* count;
  int capacity;
  /// The most rows in one: a power of two.
  int height;
};

/// All that kernel selection knows of how the rows fall to the experts.
struct Spread {
  /// Of all experts together, at most.
  int64_t rows = 0;
  int experts = 0;
  /// What an expert has on average; at least 1.
  int64_t usual_rows = 1;

  static Spread of(const RowGroups& groups) {
    const int64_t even_share = ceil_div(groups.rows, groups.experts);
    const bool is_bound =
        groups.expected_rows == 0 || (groups.grouping == Grouping::kCounts && groups.expected_rows > even_share);
    return {groups.rows, groups.experts, is_bound ? even_share : std::min(groups.expected_rows, groups.rows)};
  }

  /// If each expert's rows lie together.
  [[nodiscard]] int64_t most_bundles(int height) const { return std::min(rows, rows / height + experts); }

  [[nodiscard]] int64_t usual_bundles(int height) const {
    return std::min(std::min<int64_t>(experts, rows) * ceil_div(usual_rows, height), most_bundles(height));
  }
};

/// Units run down a band of bundles for each column, so that those in flight share their operands in L2.
class BundleOrder {
 public:
  BundleOrder() = default;
  BundleOrder(const Bundles& bundles, int64_t columns, int band_tokens)
      : list_(bundles.list),
        count_(bundles.count),
        columns_(static_cast<uint32_t>(columns)),
        height_(std::clamp<int64_t>(band_tokens / bundles.height, 1, INT32_MAX / columns)),
        units_per_band_(height_ * columns_) {}

  struct Unit {
    /// Has no rows beyond the last unit.
    Bundle bundle;
    uint32_t column;
  };

#ifdef __CUDACC__
  // These read past L1, where the list of an earlier call may linger while kernels overlap.

  __device__ __forceinline__ uint32_t count_bundles() const { return __ldcg(count_); }

  __device__ __forceinline__ Unit find(uint32_t unit, uint32_t bundles) const {
    if (unit >= bundles * columns_) return {};
    const auto [band, within] = units_per_band_.divide(unit);
    const uint32_t height = min(height_, bundles - band * height_);
    const uint32_t column = within / height;
    const int2 bits = __ldcg(reinterpret_cast<const int2*>(list_ + band * height_ + (within - column * height)));
    return {{bits.x, static_cast<uint16_t>(bits.y), static_cast<uint16_t>(bits.y >> 16)}, column};
  }
#endif

 private:
  // Only device code reads these two.
  [[maybe_unused]] const Bundle* list_ = nullptr;
  [[maybe_unused]] const int* count_ = nullptr;
  uint32_t columns_ = 1;
  uint32_t height_ = 1;
  Divisor units_per_band_;
};

/// 16-bit weights are loaded as if each were two 8-bit codes, and so are their activations.
inline GroupedProduct in_bytes(GroupedProduct product) {
  for (Matrix* floats : {&product.a.values, &product.w.matrix.values}) {
    *floats = {floats->data, DType::kUInt8, floats->rows, 2 * floats->cols, 2 * floats->row_stride};
  }
  return product;
}

inline bool has_float_weights(const GroupedProduct& product) {
  return !product.w.is_weight_only && !product.w.matrix.is_quantized();
}

/// All the rows, as if the first expert had them.
inline Product dense_form(const GroupedProduct& product) { return product.product(0, {0, product.out.rows}); }
inline WeightOnlyProduct weight_only_form(const GroupedProduct& product) {
  return product.weight_only_product(0, {0, product.out.rows});
}

}  // namespace octad::cuda
