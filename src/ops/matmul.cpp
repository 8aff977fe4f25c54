#include "octad/matmul.h"

#include "ops/matmul_arguments.h"
#include "ops/scaled_call.h"
#include "ops/weight_only_call.h"

namespace octad {
namespace {

using namespace ops;
using namespace matmul_arguments;

// Hands the checked call to `use`.
template <class Use>
auto with_call(const MatmulArgs& args, const Use& use) {
  const auto* plain = std::get_if<QuantizedView>(&args.w);
  const bool is_weight_only = plain == nullptr ? std::get<PackedWeights>(args.w).is_weight_only
                                               : !has_8_bit_kernels(plain->format) || plain->group_index;
  return is_weight_only ? use(WeightOnlyCall(args)) : use(ScaledCall(args));
}

void check_memory(const MatmulArgs& args) {
  check_has_data(kOut, args.out);
  check_writable(kOut, args.out);
  std::visit([&](const auto& a) { check_input(kOut, args.out, kA, a); }, args.a);
  std::visit([&](const auto& w) { check_input(kOut, args.out, kW, w); }, args.w);
  if (args.bias) check_input(kOut, args.out, kBias, *args.bias);
  if (args.input_scale) check_input(kOut, args.out, kInputScale, *args.input_scale);
  if (args.group_table) check_input(kOut, args.out, kGroupTable, *args.group_table);
}

}  // namespace

size_t matmul_workspace_bytes(const MatmulArgs& args, const Context& context) {
  return with_room_to_align(with_call(args, [&](const auto& call) { return call.workspace_bytes(context); }));
}

void ops::matmul(const MatmulArgs& args, const Context& context, const WorkspaceSource& source) {
  with_call(args, [&](const auto& call) {
    check_memory(args);
    if (!call.is_empty()) call.run(context, source);
  });
}

void matmul(const MatmulArgs& args, const Context& context) {
  ops::matmul(args, context, [&](size_t bytes) { return provided_workspace(kOut.operation, context, bytes); });
}

std::string explain_matmul(const MatmulArgs& args, const Context& context) {
  return with_call(args, [&](const auto& call) {
    return call.is_empty() ? std::string("none: the result is empty") : call.explain(context);
  });
}

}  // namespace octad
