// The operands of the memory-bound operations in every form, and the comparison of a quantizer with the reference.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "formats/row_operands.h"
#include "ops/quirks.h"
#include "support/random.h"

namespace octad::test {

struct Extents {
  int64_t rows = 0;
  int64_t cols = 0;
  /// With 1, tensors have two dimensions.
  int64_t batches = 1;
  /// Unused rows after each matrix, which keep a batch from being taken for one matrix.
  int64_t gap_rows = 0;
};

/// Matrices one below the other in a `Tensor`.
struct Batch : Tensor {
  Batch(DType type, Extents size, Layout order = Layout::kContiguous);
  Batch(Random& random, DType type, Extents size, Layout order = Layout::kContiguous);

  [[nodiscard]] TensorView view() const;
  [[nodiscard]] Batch clone() const;

  Extents extents;
  Layout layout;
};

/// Whether they have the same bits, but for those of float32 NaNs, and `got` has kept its gaps.
testing::AssertionResult are_same(const Batch& got, const Batch& expected);

/// Whether no two elements are more than that many units in their last place apart.
testing::AssertionResult are_close(const Batch& got, const Batch& expected, int64_t most_steps,
                                   double most_share_that_differs);

struct Form {
  std::string format;
  DType scale_dtype = DType::kFloat32;
  ScaleLayout scale_layout = ScaleLayout::kStrided;
  Layout codes_order = Layout::kContiguous;
  Layout scales_order = Layout::kContiguous;
  bool shares_scales = false;
  std::vector<int32_t> expert_offsets{};
  std::vector<int64_t> expert_rows{};
};

/// Any form of that format which fits the extents.
Form random_form(Random& random, const std::string& format, Extents extents);

/// Any element, block and type of scale.
std::string random_format(Random& random);

Extents random_extents(Random& random);

/// A quantized tensor, not yet written.
struct Coded {
  Coded(Form its_form, Extents extents);

  [[nodiscard]] QuantizedView view() const;
  [[nodiscard]] std::string describe() const;

  Form form;
  Batch codes;
  Batch scales;
};

testing::AssertionResult are_same(const Coded& got, const Coded& expected);

struct Quantizing {
  Batch x;
  Form form;
  /// The members below fill in its tensors.
  ops::QuantizeVariant options{};
  Producer producer = Producer::kNone;
  std::optional<Batch> weight{};
  std::optional<Batch> residual{};
  std::optional<Batch> scale{};
  std::optional<Batch> scale_floor{};
  std::vector<int64_t> row_counts{};

  struct Result {
    Coded out;
    std::optional<Batch> residual;
  };

  /// Runs `quantize` with exactly the workspace that it asks for, on a copy of the residual.
  [[nodiscard]] Result run() const;

  /// Bit for bit without a producer. With one, 1% of the codes may be one step away.
  [[nodiscard]] testing::AssertionResult matches_reference() const;
};

/// Any form and options for `x`.
Quantizing random_quantizing(Random& random, const Batch& x, Producer producer);

}  // namespace octad::test
