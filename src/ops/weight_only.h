// Weights of every format as the one form that weight-only kernels take.
#pragma once

#include <cstdint>
#include <optional>

#include "formats/weight_only.h"
#include "octad/packed_weights.h"
#include "ops/checks.h"

namespace octad::ops {

/// Checks what only weight-only packings have.
void check_weight_only(const Argument& argument, const PackedWeights& weights);

/// Refuses a checked matrix whose scales and groups are not those that `weights` has room for.
void check_packable(const Argument& argument, const QuantizedView& plain, const PackedWeights& weights);

/// Refuses a table that is missing, is not called for, or cannot be the one for `weights`.
void check_group_table(const Argument& argument, const std::optional<TensorView>& table, const PackedWeights& weights);

/// Checked weight-only weights. Their buffer holds the back end's part, and then any group table.
class WeightOnlyBuffer {
 public:
  explicit WeightOnlyBuffer(const PackedWeights& weights);

  [[nodiscard]] int64_t bytes() const;
  [[nodiscard]] const GroupedWeights& grouped() const { return grouped_; }
  [[nodiscard]] const ColumnOrder& order() const { return order_; }

  void pack(const QuantizedView& w, const std::optional<TensorView>& group_table, const Context& context) const;
  void unpack(const QuantizedView& out, const Context& context) const;

 private:
  void group_by_position(const Format& format, int origin);
  [[nodiscard]] int64_t table_offset() const;
  [[nodiscard]] Repacking repacking(const QuantizedView& plain) const;

  Device device_;
  GroupedWeights grouped_;
  ColumnOrder order_;
  int64_t table_entries_ = 0;
};

}  // namespace octad::ops
