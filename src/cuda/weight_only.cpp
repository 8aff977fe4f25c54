// The entry points of weight-only layers.
#include "cuda/alignment.h"
#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/repack.h"
#include "cuda/sm80/matmul.h"
#include "cuda/sm90/matmul.h"

namespace octad::cuda {
namespace {

// The product as the kernels take it. Activations in another order, or with unaligned rows, go through the workspace.
struct Route {
  Route(int index, const WeightOnlyProduct& product, void* workspace)
      : device(properties(index)),
        ready(product),
        gathers(!product.order.is_identity() || !is_tma_addressable(product.a)),
        is_sm90(uses_sm90(device) && product.a.element_bytes() == 2) {
    if (!gathers) return;
    ready.a = {workspace, product.a.dtype, product.a.rows, product.w.cols, round_up(product.w.cols, kBlockSize)};
    ready.order = {product.w.cols};
    gathered_bytes = ready.a.rows * ready.a.row_stride * ready.a.element_bytes();
  }

  const DeviceProperties& device;
  WeightOnlyProduct ready;
  bool gathers;
  bool is_sm90;
  size_t gathered_bytes = 0;
};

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

size_t matmul_workspace_bytes(int device, const WeightOnlyProduct& product, const Context& context) {
  const Route route(device, product, nullptr);
  return route.gathered_bytes +
         (route.is_sm90 ? 0 : sm80::workspace_bytes(route.ready, route.device, context.batch_invariant));
}

void matmul(int device, const WeightOnlyProduct& product, const Context& context) {
  const Route route(device, product, context.workspace);
  const DeviceGuard guard(device);
  const Queue queue = queue_of(device, context);
  if (route.gathers) launch_gather_columns(product.a, product.order, route.ready.a, queue);
  if (route.is_sm90) {
    return sm90::run(route.ready, sm90::remembered_plan(device, sm90::problem_of(route.ready, context.batch_invariant)),
                     context);
  }
  Context rest = context;
  rest.workspace = static_cast<char*>(context.workspace) + route.gathered_bytes;
  sm80::matmul(route.ready, route.device, rest, queue);
}

std::string explain_matmul(int device, const WeightOnlyProduct& product, const Context& context) {
  const Route route(device, product, nullptr);
  const std::string input = route.gathers ? "; activations rearranged first" : "";
  if (!route.is_sm90) return sm80::explain(route.ready, route.device, context.batch_invariant) + input;
  const sm90::Problem problem = sm90::problem_of(route.ready, context.batch_invariant);
  return sm90::explain(problem, sm90::remembered_plan(device, problem), input);
}

}  // namespace octad::cuda
