#include "ops/weight_only_call.h"

#include "ops/matmul_arguments.h"

namespace octad::ops {

using namespace matmul_arguments;

WeightOnlyCall::WeightOnlyCall(const MatmulArgs& args)
    : args_(args), plain_(std::get_if<QuantizedView>(&args.w)), w_(read_weights()) {
  const auto* floats = std::get_if<TensorView>(&args.a);
  if (floats == nullptr) {
    kA.refuse("floats for a weight-only product of " + w_.format.str(), std::get<QuantizedView>(args.a).format.str());
  }
  check_floats(kA, *floats, w_.device);
  a_ = as_matrix(kA, *floats);
  check_activation_options(args, w_.device);
  if (args.activations && has_arithmetic(*args.activations)) {
    kActivations.refuse("none for a weight-only product", args.activations->str());
  }
  read_result(args, w_.rows, w_.cols, bias_, out_);
}

size_t WeightOnlyCall::workspace_bytes(const Context& context) const {
  if (is_empty()) return 0;
  if (w_.cols == 0) return bias_alone().workspace_bytes(context);
  Scratch scratch;
  const WeightOnlyProduct product = prepare(scratch);
  return scratch.taken_bytes() + product_workspace_bytes(w_.device, product, context);
}

void WeightOnlyCall::run(const Context& context, const WorkspaceSource& source) const {
  if (w_.cols == 0) return bias_alone().run(context, source);
  prepare_and_run(
      w_.device, [&](Scratch& scratch) { return prepare(scratch); }, context, source);
}

std::string WeightOnlyCall::explain(const Context& context) const {
  if (w_.cols == 0) return bias_alone().explain(context);
  Scratch scratch;
  return explain_product(w_.device, prepare(scratch), context) + (plain_ != nullptr ? "; weights packed first" : "");
}

PackedWeights WeightOnlyCall::read_weights() const {
  if (plain_ == nullptr) {
    const auto& packed = std::get<PackedWeights>(args_.w);
    check_packed(kW, packed, packed.device);
    if (args_.group_table || args_.group_order.groups != 0) kGroupTable.refuse("none for packed weights", "one");
    return packed;
  }
  check_quantized(kW, *plain_, plain_->codes.device);
  if (plain_->codes.rank != 2) kW.refuse("shape [N, K]", describe(shape_of(plain_->codes)));
  const PackedWeights packed = weight_only_packing(*plain_, args_.group_order);
  if (plain_->group_index && !args_.group_table) kGroupTable.refuse("a tensor, for a group index", "none");
  check_packed(kW, packed, packed.device);
  check_packable(kW, *plain_, packed);
  check_group_table(kGroupTable, args_.group_table, packed);
  return packed;
}

WeightOnlyProduct WeightOnlyCall::prepare(Scratch& scratch) const {
  PackedWeights packed = w_;
  if (plain_ != nullptr) packed.data = scratch.take(WeightOnlyBuffer(w_).bytes());
  const WeightOnlyBuffer buffer(packed);
  if (plain_ != nullptr && scratch.runs()) buffer.pack(*plain_, args_.group_table, scratch.rest());
  return {a_, buffer.grouped(), buffer.order(), bias_, out_};
}

// With K = 0 the format does not matter, and the 8-bit kernels write the bias.
ScaledCall WeightOnlyCall::bias_alone() const {
  const PackedWeights none{nullptr, w_.device, w_.rows, 0, {Element::kE4M3, kBlockSize, kBlockSize}};
  return ScaledCall({.a = args_.a, .w = none, .out = args_.out, .bias = args_.bias});
}

}  // namespace octad::ops
