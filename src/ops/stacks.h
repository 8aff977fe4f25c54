// Tensors of any rank as the stacks of matrices that the back ends take.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>

#include "formats/row_operands.h"
#include "ops/checks.h"

namespace octad::ops {

/// Cuts tensors with the same leading dimensions (all but the last two of `shape`) into as few stacks as their strides
/// allow: one, unless the matrices of some tensor are not evenly spaced.
class Stacks {
 public:
  /// Null tensors are skipped. With `joins_rows`, the matrices become one if all rows are evenly spaced.
  Stacks(Shape shape, std::initializer_list<const TensorView*> tensors, bool joins_rows);
  /// For all the tensors of `view`, and for `floats` of its shape unless that is null.
  Stacks(const QuantizedView& view, const TensorView* floats, bool joins_rows);

  [[nodiscard]] int64_t count() const { return count_; }

  /// These take the tensors that the constructor saw. Those of scales may have leading extents of 1.
  [[nodiscard]] Stack floats(const TensorView& view, int64_t index) const;
  [[nodiscard]] QuantizedStack quantized(const QuantizedView& view, int64_t index) const;

 private:
  Stacks(const QuantizedView& view, const std::optional<TensorView>& global_scale, const TensorView* floats,
         bool joins_rows);

  // The dimensions from `first_` up to `end_` are a stack's batches, and those before them count the stacks.
  int first_ = 0;
  int end_;
  bool joins_rows_;
  Shape shape_;
  int64_t count_ = 1;
};

/// Whether one stride leads from each matrix to the next.
bool has_even_matrices(const TensorView& view);

/// Whether the rows of a quantized tensor's matrices may be taken as those of one.
bool can_join_rows(const QuantizedView& view);

/// One index of the first dimension, of a view that has at least two. An extent of 1 stands for all.
TensorView part_of(const TensorView& view, int64_t index);

/// One matrix of a checked view of 3 dimensions.
QuantizedView matrix_of(const QuantizedView& stack, int64_t index);

/// Whether each matrix has a group index of its own.
inline bool has_index_per_matrix(const QuantizedView& view) { return view.group_index && view.group_index->rank == 2; }

/// A vector of int32 or int64.
Integers as_integers(const TensorView& view);

}  // namespace octad::ops
