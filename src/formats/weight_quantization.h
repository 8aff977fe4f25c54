// The operands of quantizing weights, and the steps for one block, which one thread or a team of them takes.
#pragma once

#include <cstdint>

#include "formats/row_operands.h"
#include "formats/weight_rule.h"

namespace octad {

/// A team of one. In a larger team, each member calls `max` and `sum` and gets the result of all.
struct LoneThread {
  int lane = 0;
  int lanes = 1;

  static OCTAD_INLINE uint32_t max(uint32_t value) { return value; }
  static OCTAD_INLINE uint64_t sum(uint64_t value) { return value; }
};

/// Needs no workspace. The codes may be empty where blocks span the empty dimension; such blocks count as zeros.
struct WeightQuantization {
  Stack x;
  /// Has zeros exactly for `uintN` and global scales exactly for `kE4M3` scales, whose blocks have one row. It has no
  /// group index or origin, and its scales are not `kPerExpert`.
  QuantizedStack out;
  WeightRule rule{};
  /// Whether `out.global_scales` is written first, and not only read. It then has one element for each matrix.
  bool finds_global_scale = false;

  /// The elements under one scale.
  struct Block {
    int64_t batch;
    int64_t batches;
    int64_t row;
    int64_t col;
    int rows;
    int cols;

    [[nodiscard]] OCTAD_INLINE int64_t count() const { return batches * rows * cols; }
  };

  [[nodiscard]] OCTAD_INLINE int64_t grids() const { return out.shares_scales() ? 1 : x.batches; }

  [[nodiscard]] OCTAD_INLINE float* found_global_scale(int64_t batch) const {
    return out.global_scales[batch].at<float>(0, 0);
  }

  /// By its place in the grid. A place beyond the grid has no elements.
  [[nodiscard]] OCTAD_INLINE Block block(int64_t batch, int64_t down, int64_t across) const {
    const auto extent = [](int64_t left, int most) {
      return left < 0 ? 0 : left < most ? static_cast<int>(left) : most;
    };
    const int64_t row = down * out.block_rows;
    const int64_t col = across * out.block_cols;
    return {batch, out.shares_scales() ? x.batches : 1,  row,
            col,   extent(x.rows - row, out.block_rows), extent(x.cols - col, out.block_cols)};
  }

  /// All members of a team call this for the same block. Beyond the grid, they only take part in `max` and `sum`.
  template <class Team>
  OCTAD_INLINE void quantize_block(int64_t batch, int64_t down, int64_t across, const Team& team) const {
    const Block own = block(batch, down, across);
    const float global = own.rows == 0 ? 1 : out.global_scale(batch, own.row);
    Reach reach;
    for_each_element(own, team, [&](float value, uint8_t* /*code*/) { reach.include(value); });
    reach.below = team.max(reach.below);
    reach.above = team.max(reach.above);
    if (rule.fills_range) reach = up_to_largest(own, team, reach);

    const Encoding by = rule.encoding(reach, global, rule.searches ? search(own, team, reach, global) : 0);
    for_each_element(own, team, [&](float value, uint8_t* code) { *code = rule.code(value, by); });
    if (team.lane != 0 || down >= out.scales.rows || across >= out.scales.cols) return;
    out.scales.store(batch, down, across, by.scale);
    store_zero(batch, down, across, by.zero);
  }

  /// `fills_range` takes the magnitude of a block's largest value for its reach above 0, even if that is negative.
  template <class Team>
  [[nodiscard]] OCTAD_INLINE Reach up_to_largest(const Block& own, const Team& team, Reach reach) const {
    uint32_t inverted = 0;
    for_each_element(own, team, [&](float value, uint8_t* /*code*/) {
      const uint32_t bits = ~(float_bits(value) & kFloatMagnitudeMask);
      inverted = bits > inverted ? bits : inverted;
    });
    inverted = team.max(inverted);
    return {reach.below, reach.above == 0 && inverted != 0 ? ~inverted : reach.above};
  }

  OCTAD_INLINE void quantize_each_block() const {
    for (int64_t batch = 0; batch < grids(); ++batch) {
      for (int64_t down = 0; down < out.scales.rows; ++down) {
        for (int64_t across = 0; across < out.scales.cols; ++across) quantize_block(batch, down, across, LoneThread{});
      }
    }
  }

  OCTAD_INLINE void store_zero(int64_t batch, int64_t down, int64_t across, float zero) const {
    if (out.zeros.data != nullptr) *out.zeros[batch].at<uint8_t>(down, across) = static_cast<uint8_t>(zero);
  }

 private:
  // The members take the elements in turn, in row-major order.
  template <class Team, class Visit>
  OCTAD_INLINE void for_each_element(const Block& own, const Team& team, const Visit& visit) const {
    if (own.cols == 0) return;
    const int row_step = team.lanes / own.cols;
    const int col_step = team.lanes % own.cols;
    for (int64_t batch = own.batch; batch < own.batch + own.batches; ++batch) {
      const Matrix values = x[batch];
      const Matrix codes = out.codes[batch];
      for (int row = team.lane / own.cols, col = team.lane % own.cols; row < own.rows;) {
        visit(values.load(own.row + row, own.col + col), codes.at<uint8_t>(own.row + row, own.col + col));
        const bool wraps = col + col_step >= own.cols;
        col += wraps ? col_step - own.cols : col_step;
        row += wraps ? row_step + 1 : row_step;
      }
    }
  }

  template <class Team>
  [[nodiscard]] OCTAD_INLINE int search(const Block& own, const Team& team, Reach reach, float global) const {
    const Levels levels = Levels::of(rule.element);
    const float unit = WeightRule::error_unit(reach);
    int best = 0;
    uint64_t least = UINT64_MAX;
    for (int candidate = 0; candidate < WeightRule::kCandidates; ++candidate) {
      const Encoding by = rule.encoding(reach, global, candidate);
      uint64_t errors = 0;
      for_each_element(own, team, [&](float value, uint8_t* /*code*/) {
        errors += WeightRule::error(value, levels, by, global, unit);
      });
      const uint64_t cost = WeightRule::cost(candidate, team.sum(errors), own.count());
      best = cost < least ? candidate : best;
      least = cost < least ? cost : least;
    }
    return best;
  }
};

}  // namespace octad
