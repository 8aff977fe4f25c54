#include "cuda/backend.h"

#include "cuda/device.h"
#include "cuda/runtime.h"
#include "cuda/sm80/matmul.h"
#include "cuda/sm90/matmul.h"
#include "cuda/staging.h"

namespace octad::cuda {
namespace {

Product for_sm80(const Route& route, const Product& product, void* workspace) {
  Product ready = product;
  if (route.stages_input) ready.a = staged_activations(product, workspace);
  ready.quantize_a = false;
  return ready;
}

}  // namespace

std::string build_description() { return OCTAD_CUDA_BUILD; }

std::string kernel_family(int device) { return uses_sm90(properties(device)) ? "sm90" : "sm80"; }

Route route_of(int device, const Product& product, const Context& context) {
  const bool is_sm90 = uses_sm90(properties(device));
  Route route{.why_sm80 = is_sm90 ? sm90::obstacle(product) : "the kernel family is sm80"};
  if (route.why_sm80.empty()) {
    route.plan = &sm90::remembered_plan(device, sm90::problem_of(product, context.batch_invariant));
    route.stages_input = route.plan->stages_input;
  } else {
    const bool quantizes = product.quantize_a && has_arithmetic(properties(device), product.w.values.dtype);
    route.stages_input = quantizes && product.k() > 0;
    route.workspace_bytes =
        sm80::workspace_bytes(for_sm80(route, product, nullptr), properties(device), context.batch_invariant);
  }
  if (route.stages_input) route.workspace_bytes += staging_bytes(product);
  return route;
}

void matmul(int device, const Product& product, const Route& route, const Context& context) {
  const DeviceGuard guard(device);
  if (route.plan != nullptr) return sm90::run(product, *route.plan, context);
  const Queue queue = queue_of(device, context);
  Context rest = context;
  if (route.stages_input) {
    stage_activations(product, {}, context.workspace, queue);
    rest.workspace = static_cast<char*>(context.workspace) + staging_bytes(product);
  }
  sm80::matmul(for_sm80(route, product, context.workspace), properties(device), rest, queue);
}

std::string explain_matmul(int device, const Product& product, const Context& context) {
  const Route route = route_of(device, product, context);
  std::string input;
  if (product.quantize_a)
    input = route.plan != nullptr ? "; activations quantized inside it" : "; activations left unquantized";
  if (route.stages_input) {
    input = product.quantize_a ? "; activations quantized first" : "; activations rearranged first";
  }
  if (route.plan == nullptr) {
    return sm80::explain(for_sm80(route, product, nullptr), properties(device), context.batch_invariant) + input +
           "; mma.sync, because " + std::string(route.why_sm80);
  }
  return sm90::explain(sm90::problem_of(product, context.batch_invariant), *route.plan, input);
}

}  // namespace octad::cuda
