// The entry points of weight-only layers.
#include "cuda/alignment.h"
#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/repack.h"
#include "cuda/sm80/matmul.h"
#include "cuda/sm90/matmul.h"
#include "formats/arena.h"

namespace octad::cuda {
namespace {

// The product as the kernels take it. Activations in another order, or with unaligned rows, go through the workspace.
WeightOnlyProduct as_ready(WeightOnlyProduct product, const Route& route, Arena& arena) {
  if (!route.stages_input) return product;
  product.a = arena.take(product.a.dtype, product.a.rows, product.w.cols, kBlockSize);
  product.order = {product.w.cols};
  return product;
}

}  // namespace

void pack(int device, const Repacking& repacking, const Context& context) {
  const DeviceGuard guard(device);
  const Queue queue = queue_of(device, context);
  launch_repack(repacking, true, queue);
  launch_fence(queue);
}

void unpack(int device, const Repacking& repacking, const Context& context) {
  const DeviceGuard guard(device);
  launch_repack(repacking, false, queue_of(device, context));
}

Route route_of(int device, const WeightOnlyProduct& product, const Context& context) {
  Route route{.stages_input = !product.order.is_identity() || !is_tma_addressable(product.a)};
  Arena arena;
  const WeightOnlyProduct ready = as_ready(product, route, arena);
  route.workspace_bytes = arena.used_bytes();
  if (uses_sm90(properties(device)) && product.a.element_bytes() == 2) {
    route.plan = &sm90::remembered_plan(device, sm90::problem_of(ready, context.batch_invariant));
  } else {
    route.workspace_bytes += sm80::workspace_bytes(ready, properties(device), context.batch_invariant);
  }
  return route;
}

void matmul(int device, const WeightOnlyProduct& product, const Route& route, const Context& context) {
  const DeviceGuard guard(device);
  const Queue queue = queue_of(device, context);
  Arena arena(context.workspace);
  const WeightOnlyProduct ready = as_ready(product, route, arena);
  if (route.stages_input) launch_gather_columns(product.a, product.order, ready.a, queue);
  if (route.plan != nullptr) return sm90::run(ready, *route.plan, context);
  Context rest = context;
  rest.workspace = arena.rest();
  sm80::matmul(ready, properties(device), rest, queue);
}

std::string explain_matmul(int device, const WeightOnlyProduct& product, const Context& context) {
  const Route route = route_of(device, product, context);
  Arena arena;
  const WeightOnlyProduct ready = as_ready(product, route, arena);
  const std::string input = route.stages_input ? "; activations rearranged first" : "";
  if (route.plan == nullptr) return sm80::explain(ready, properties(device), context.batch_invariant) + input;
  return sm90::explain(sm90::problem_of(ready, context.batch_invariant), *route.plan, input);
}

}  // namespace octad::cuda
