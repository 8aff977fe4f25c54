// The entry points of products of MXFP8 weights that are not packed.
#include "cuda/alignment.h"
#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/runtime.h"
#include "cuda/sm90/matmul.h"

namespace octad::cuda {

bool takes(int device, const MxProduct& product) {
  return uses_sm90(properties(device)) && is_tma_addressable(product.w.values);
}

Route route_of(int device, const MxProduct& product, const Context& context) {
  const sm90::Plan& plan = sm90::remembered_plan(device, sm90::problem_of(product, context.batch_invariant));
  return {.plan = &plan,
          .stages_input = plan.summing == sm90::Summing::kDecodingMx,
          .workspace_bytes = sm90::workspace_bytes(product, plan)};
}

void matmul(int device, const MxProduct& product, const Route& route, const Context& context) {
  const DeviceGuard guard(device);
  sm90::run(product, *route.plan, context);
}

std::string explain_matmul(int device, const MxProduct& product, const Context& context) {
  const Route route = route_of(device, product, context);
  return sm90::explain(
      sm90::problem_of(product, context.batch_invariant), *route.plan,
      route.stages_input ? "; activations and scales rearranged first" : "; codes on the FP8 tensor cores");
}

}  // namespace octad::cuda
