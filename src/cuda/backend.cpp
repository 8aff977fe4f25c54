#include "cuda/backend.h"

#include <array>
#include <optional>

#include "cuda/device.h"
#include "cuda/runtime.h"
#include "cuda/sm80/matmul.h"
#include "cuda/sm90/matmul.h"
#include "cuda/staging.h"

namespace octad::cuda {
namespace {

// Ranking a few hundred plans takes longer than a launch, so each thread remembers its latest choices.
const sm90::Plan& remembered_plan(int device, const sm90::Problem& problem) {
  struct Choice {
    int device = -1;
    sm90::Problem problem;
    sm90::Plan plan;
  };
  thread_local std::array<Choice, 64> choices;
  thread_local size_t oldest = 0;
  for (const Choice& choice : choices) {
    if (choice.problem == problem && choice.device == device) return choice.plan;
  }
  Choice& replaced = choices.at(oldest++ % choices.size());
  replaced = {device, problem, sm90::choose_plan(problem, properties(device))};
  return replaced.plan;
}

// How a product runs: by a Hopper plan, or else through mma.sync.
struct Route {
  std::optional<sm90::Plan> plan;
  bool stages_input;
  std::string_view why_sm80;
};

Route route_of(int device, const Product& product, const Context& context) {
  const bool is_sm90 = uses_sm90(properties(device));
  const std::string_view obstacle = is_sm90 ? sm90::obstacle(product) : "the kernel family is sm80";
  if (obstacle.empty()) {
    const sm90::Plan& plan = remembered_plan(device, sm90::problem_of(product, context.batch_invariant));
    return {plan, plan.stages_input, {}};
  }
  const DType codes = product.w.values.dtype;
  const bool has_arithmetic = codes == DType::kInt8 || (is_sm90 && codes == DType::kE4M3);
  return {std::nullopt, product.quantize_a && has_arithmetic && product.k() > 0, obstacle};
}

Product for_sm80(const Route& route, const Product& product, void* workspace) {
  Product ready = product;
  if (route.stages_input) ready.a = staged_activations(product, workspace);
  ready.quantize_a = false;
  return ready;
}

}  // namespace

std::string build_description() { return OCTAD_CUDA_BUILD; }

std::string kernel_family(int device) { return uses_sm90(properties(device)) ? "sm90" : "sm80"; }

size_t matmul_workspace_bytes(int device, const Product& product, const Context& context) {
  const Route route = route_of(device, product, context);
  const size_t staging = route.stages_input ? staging_bytes(product) : 0;
  if (route.plan) return staging;
  return staging +
         sm80::workspace_bytes(for_sm80(route, product, nullptr), properties(device), context.batch_invariant);
}

void matmul(int device, const Product& product, const Context& context) {
  const Route route = route_of(device, product, context);
  const DeviceGuard guard(device);
  if (route.plan) return sm90::run(product, *route.plan, context);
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
  if (product.quantize_a) input = route.plan ? "; activations quantized inside it" : "; activations left unquantized";
  if (route.stages_input) {
    input = product.quantize_a ? "; activations quantized first" : "; activations rearranged first";
  }
  if (!route.plan) {
    return sm80::explain(for_sm80(route, product, nullptr), properties(device), context.batch_invariant) + input +
           "; mma.sync, because " + std::string(route.why_sm80);
  }
  return std::string(route.plan->tile().family == sm90::Family::kDecode ? "sm90 decode: " : "sm90 tiled: ") +
         sm90::describe(*route.plan) + input + "; the least estimated time of the " +
         (context.batch_invariant ? "batch-invariant" : "legal") + " plans";
}

}  // namespace octad::cuda
