#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "ops/product_steps.h"
#include "ops/workspace.h"

namespace octad::ops {

/// A checked product of 8-bit weights, and the steps that bring its operands to the form that the back ends take:
/// float32 scales in one strided matrix, and on a CPU int8 activations. Their results lie at the start of the
/// workspace.
class ScaledCall {
 public:
  explicit ScaledCall(const MatmulArgs& args);

  [[nodiscard]] bool is_empty() const { return product_.m() == 0 || product_.n() == 0; }
  [[nodiscard]] size_t workspace_bytes(const Context& context) const;
  void run(const Context& context, const WorkspaceSource& source) const;
  [[nodiscard]] std::string explain(const Context& context) const;

 private:
  void read_weights(const MatmulArgs& args);
  void read_activations(const MatmulArgs& args);
  /// Present if a GPU reads these scales as they are.
  [[nodiscard]] std::optional<MxProduct> as_mx_product() const;
  [[nodiscard]] bool quantizes_first() const;
  Product prepare(Scratch& scratch) const;

  Device device_;
  ScaledOperand a_;
  ScaledOperand w_;
  // All but those two.
  Product product_;
};

}  // namespace octad::ops
