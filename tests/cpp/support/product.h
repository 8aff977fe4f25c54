// The operands of one product, and the check of its result against float64.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <variant>

#include "support/buffer.h"

namespace octad::test {

struct Problem {
  std::variant<Tensor, Quantized> a{};
  Quantized w{};
  bool packs = true;
  std::optional<Tensor> bias{};
  DType out_dtype = DType::kFloat32;
  Layout out_layout = Layout::kContiguous;
  std::optional<Format> activations{};
  bool batch_invariant = false;

  /// Runs `matmul` with exactly the workspace that it asks for.
  [[nodiscard]] Tensor run() const;

  [[nodiscard]] std::string explain() const;

  /// Whether each output is within `u|y| + 2^-14 (|y| + r)` of the float64 value y, where u is the rounding unit of
  /// its type and r the root of the sum of its squared terms; and is NaN exactly where y is.
  [[nodiscard]] testing::AssertionResult is_solved_by(const Tensor& out) const;

  [[nodiscard]] testing::AssertionResult is_solved() const { return is_solved_by(run()); }
};

}  // namespace octad::test
