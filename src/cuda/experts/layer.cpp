// An expert layer: sort, spread, product, gate, product, combine. On Hopper each starts while the one before it runs.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/experts/grouped_call.h"
#include "cuda/experts/kernels.h"
#include "cuda/staging.h"

namespace octad::cuda {
namespace {

// TMA is slow to make up rows beyond a matrix, and a bundle's boxes may reach this far past its end.
constexpr int kSpareRows = 64;

GroupedProduct product_of(int device, const ExpertLayer& layer, const ExpertProjection& projection,
                          const Sorting& sorting, Arena& arena) {
  const ExpertWeights& w = projection.w;
  const int64_t rows = sorting.most_rows() + kSpareRows;
  const int64_t usual_rows = ceil_div(int64_t{sorting.pairs()}, layer.routing.all_experts);
  GroupedProduct product{.a = {},
                         .w = w,
                         .groups = {.experts = w.experts, .rows = sorting.pairs(), .expected_rows = usual_rows},
                         .out = {}};
  if (projection.quantizes && !w.is_weight_only && has_arithmetic(properties(device), w.matrix.values.dtype)) {
    const int block_cols = projection.activations.block_cols;
    product.a = {arena.take(w.matrix.values.dtype, rows, w.k(), kBlockSize),
                 take_token_scales(arena, rows, ceil_div(w.k(), block_cols)), 1, block_cols};
  } else {
    product.a.values = arena.take(layer.x.dtype, rows, w.k(), kBlockSize);
  }
  return product;
}

// The buffers and kernels of a call. It refers to itself, so it stays where it is made.
class Pipeline {
 public:
  Pipeline(int device, const ExpertLayer& layer, const Context& context, void* workspace)
      : layer_(layer),
        arena_(workspace),
        sorting_{layer.routing, arena_.take<int>(layer.routing.tokens() * layer.routing.top_k() * 4)},
        down_(product_of(device, layer, layer.down, sorting_, arena_)),
        gate_up_(take_overlaid_buffers(device)),
        first_(device, gate_up_, context.batch_invariant, arena_),
        second_(device, down_, context.batch_invariant, arena_),
        first_bundles_(first_.take_bundles(arena_)),
        second_bundles_(second_.height() == first_.height() ? first_bundles_ : second_.take_bundles(arena_)) {}
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  [[nodiscard]] size_t workspace_bytes() const { return arena_.used_bytes(); }

  void run(const Queue& queue) const {
    const SortParams sort{sorting_, Divisor(sorting_.routing.top_k()), first_bundles_, second_bundles_};
    launch_spread(sort, layer_.x, gate_up_.a, layer_.gate_up.activations, queue);
    first_.run(first_bundles_, false, queue);
    launch_gate(sorting_, gate_up_.out, layer_.gating, down_.a, layer_.down.activations, queue);
    second_.run(second_bundles_, true, queue);
    launch_combine(sorting_, down_.out, layer_.out, queue);
  }

  [[nodiscard]] std::string explain() const {
    const bool is_left = layer_.gate_up.quantizes && !gate_up_.a.is_quantized();
    return first_.explain() + (is_left ? "; activations left unquantized" : "") + "; then " + second_.explain();
  }

 private:
  // The second product writes over the operands of the first.
  GroupedProduct take_overlaid_buffers(int device) {
    const int64_t rows = down_.a.values.rows;
    Arena early(arena_.rest());
    GroupedProduct gate_up = product_of(device, layer_, layer_.gate_up, sorting_, early);
    gate_up.out = early.take(layer_.x.dtype, rows, gate_up.w.n(), kBlockSize);
    Arena late(arena_.rest());
    down_.out = late.take(layer_.x.dtype, rows, down_.w.n(), kBlockSize);
    arena_.take(static_cast<int64_t>(std::max(early.used_bytes(), late.used_bytes())));
    return gate_up;
  }

  const ExpertLayer& layer_;
  Arena arena_;
  Sorting sorting_;
  GroupedProduct down_;
  GroupedProduct gate_up_;
  GroupedCall first_;
  GroupedCall second_;
  Bundles first_bundles_;
  Bundles second_bundles_;
};

}  // namespace

size_t experts_workspace_bytes(int device, const ExpertLayer& layer, const Context& context) {
  return Pipeline(device, layer, context, nullptr).workspace_bytes();
}

void experts(int device, const ExpertLayer& layer, const Context& context) {
  const Pipeline pipeline(device, layer, context, context.workspace);
  const DeviceGuard guard(device);
  pipeline.run(queue_of(device, context));
}

std::string explain_experts(int device, const ExpertLayer& layer, const Context& context) {
  return Pipeline(device, layer, context, nullptr).explain();
}

}  // namespace octad::cuda
