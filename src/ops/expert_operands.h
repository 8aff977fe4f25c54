// The operands that grouped products and expert layers share.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "formats/experts.h"
#include "octad/experts.h"
#include "ops/product_steps.h"
#include "ops/quirks.h"
#include "ops/workspace.h"

namespace octad::ops {

// As those of workspace.h.
void grouped_matmul(const GroupedMatmulArgs& args, const Context& context, const WorkspaceSource& source);
void experts(const ExpertsArgs& args, const Context& context, const WorkspaceSource& source,
             const ExpertsQuirks& quirks = {});

void check_expert_count(const Argument& argument, int64_t experts);
void check_gating(std::string_view operation, float limit, float alpha, float up_offset);
void check_expert_range(std::string_view operation, int64_t first_expert, int64_t experts, int64_t total_experts);

/// One matrix, or a stack of them, whose scales may not yet be strided float32.
struct ScaledStack {
  ScaledMatrix first{};
  /// From one matrix's scales to the next one's, in floats.
  int64_t scales_stride = 0;
  /// Present if the scales are in another form.
  std::optional<QuantizedStack> stored{};

  /// Of a checked view of 2 or 3 dimensions. With `by_row`, each row gets scales of its own.
  static ScaledStack of(const QuantizedView& view, bool by_row);

  [[nodiscard]] ScaledMatrix prepare(Device device, Scratch& scratch) const;
};

Device device_of(const ExpertStack& stack);

/// The weights and biases of an `ExpertStack`, checked but for their memory. The stack must outlive this.
class StackOperand {
 public:
  StackOperand(const Argument& argument, const ExpertStack& stack, Device device);

  [[nodiscard]] int64_t experts() const { return shape_[0]; }
  [[nodiscard]] int64_t n() const { return shape_[1]; }
  [[nodiscard]] int64_t k() const { return shape_[2]; }
  [[nodiscard]] Shape shape() const { return shape_; }
  /// None for floats.
  [[nodiscard]] const std::optional<Format>& format() const { return format_; }
  [[nodiscard]] bool is_weight_only() const { return weight_only_.has_value(); }

  /// Refuses floats that these weights cannot multiply.
  void check_floats_fit(const Argument& argument, const TensorView& floats) const;
  void check_memory(const Argument& out_argument, const TensorView& out) const;

  /// There are experts, and N is above 0.
  [[nodiscard]] ExpertWeights prepare(Scratch& scratch) const;
  /// What `explain` adds for that step.
  [[nodiscard]] std::string remark() const;

 private:
  void read(const TensorView& floats);
  void read(const QuantizedView& view);
  void read(const PackedStack& packed);
  void read_shape(Shape shape);
  void check_group_tables() const;
  void pack(const PackedStack& packed, const Context& context) const;

  Argument argument_;
  const ExpertStack& stack_;
  Device device_;
  std::array<int64_t, 3> shape_{};
  std::optional<Format> format_;
  // The weights are this, without data if they are not packed yet;
  std::optional<PackedWeights> weight_only_;
  // or else this.
  ScaledStack scaled_;
  int64_t stride_bytes_ = 0;
};

}  // namespace octad::ops
