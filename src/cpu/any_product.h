// The operands of a product as the drivers take them, whatever the kind of its weights.
#pragma once

#include <cstdint>
#include <optional>

#include "formats/operands.h"
#include "formats/weight_only.h"

namespace octad::cpu {

/// Weights that are 16-bit floats get a scale of 1. Of weight-only ones, the base class has what plans and segments
/// need: K counts the packed columns, with all their padding.
struct AnyProduct : Product {
  explicit AnyProduct(const Product& product);
  explicit AnyProduct(const WeightOnlyProduct& product);

  std::optional<GroupedWeights> grouped;
  ColumnOrder order{};
};

/// Some rows of a matrix: neighbours, or those that neighbouring entries of a table name.
struct Rows {
  int64_t first;
  int64_t count;
  const int32_t* table = nullptr;

  [[nodiscard]] int64_t operator[](int64_t index) const {
    return table == nullptr ? first + index : table[first + index];
  }
};

}  // namespace octad::cpu
