#include "cuda/backend.h"

#include <array>
#include <optional>

#include "cuda/device.h"
#include "cuda/quantize/kernels.h"
#include "cuda/runtime.h"
#include "cuda/sm80/general.h"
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

// How a product runs: by a Hopper plan, or else on the general kernel.
struct Route {
  std::optional<sm90::Plan> plan;
  bool stages_input;
  std::string_view why_general;
};

Route route_of(int device, const Product& product, const Context& context) {
  if (!uses_sm90(properties(device))) return {std::nullopt, false, "the kernel family is sm80"};
  if (const std::string_view obstacle = sm90::obstacle(product); !obstacle.empty()) {
    return {std::nullopt, product.quantize_a && product.k() > 0, obstacle};
  }
  const sm90::Plan& plan = remembered_plan(device, sm90::problem_of(product, context.batch_invariant));
  return {plan, plan.stages_input, {}};
}

}  // namespace

std::string build_description() { return OCTAD_CUDA_BUILD; }

std::string kernel_family(int device) { return uses_sm90(properties(device)) ? "sm90" : "sm80"; }

size_t matmul_workspace_bytes(int device, const Product& product, const Context& context) {
  return route_of(device, product, context).stages_input ? staging_bytes(product.a) : 0;
}

void matmul(int device, const Product& product, const Context& context) {
  const Route route = route_of(device, product, context);
  const DeviceGuard guard(device);
  if (route.plan) return sm90::run(product, *route.plan, context);
  const Queue queue = queue_of(device, context);
  Product ready = product;
  if (route.stages_input) ready.a = stage_activations(product.a, product.m(), context.workspace, queue).a;
  sm80::launch_general(ready, queue);
}

std::string explain_matmul(int device, const Product& product, const Context& context) {
  const Route route = route_of(device, product, context);
  std::string input = product.quantize_a && route.plan ? "; activations quantized inside it" : "";
  if (route.stages_input)
    input = product.quantize_a ? "; activations quantized first" : "; activations rearranged first";
  if (!route.plan) return "sm80 general: mma.sync, because " + std::string(route.why_general) + input;
  return std::string(route.plan->tile().family == sm90::Family::kDecode ? "sm90 decode: " : "sm90 tiled: ") +
         sm90::describe(*route.plan) + input + "; the least estimated time of the " +
         (context.batch_invariant ? "batch-invariant" : "legal") + " plans";
}

}  // namespace octad::cuda
