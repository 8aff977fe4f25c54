#pragma once

#include <cstddef>
#include <string>

#include "ops/scaled_call.h"
#include "ops/weight_only.h"

namespace octad::ops {

/// A checked weight-only product. Weights that are not packed yet are packed into the start of the workspace.
class WeightOnlyCall {
 public:
  explicit WeightOnlyCall(const MatmulArgs& args);

  [[nodiscard]] bool is_empty() const { return out_.rows == 0 || out_.cols == 0; }
  [[nodiscard]] size_t workspace_bytes(const Context& context) const;
  void run(const Context& context, const WorkspaceSource& source) const;
  [[nodiscard]] std::string explain(const Context& context) const;

 private:
  [[nodiscard]] PackedWeights read_weights() const;
  WeightOnlyProduct prepare(Scratch& scratch) const;
  [[nodiscard]] ScaledCall bias_alone() const;

  const MatmulArgs& args_;
  const QuantizedView* plain_;
  PackedWeights w_;
  Matrix a_;
  Matrix bias_;
  Matrix out_;
};

}  // namespace octad::ops
