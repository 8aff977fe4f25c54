#include "cuda/experts/grouped_call.h"

#include "cuda/alignment.h"
#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/experts/kernels.h"
#include "cuda/quantize/kernels.h"
#include "cuda/sm80/grouped.h"
#include "cuda/sm80/plan.h"
#include "cuda/sm90/grouped_plan.h"
#include "cuda/sm90/matmul.h"
#include "cuda/staging.h"

namespace octad::cuda {
namespace {

// Gathering them for each tile then costs more than turning them once. Parts with counts may be mostly padding.
bool has_scattered_scales(const GroupedProduct& product, const sm90::Plan& plan) {
  const Matrix& scales = product.a.scales;
  return product.a.is_quantized() && scales.cols > 1 && scales.row_stride > 1 &&
         plan.tile().tokens > sm90::kStripRows && product.extra_scales_stride == 0 &&
         Spread::of(product.groups).usual_rows * product.w.experts * 4 >= product.out.rows;
}

// The entry points' own bundles, for rows that the caller has grouped.
struct ListedCall {
  ListedCall(int device, const GroupedProduct& product, const Context& context, void* workspace)
      : arena(workspace),
        call(device, product, context.batch_invariant, arena),
        bundles(call.take_bundles(arena)),
        run_starts(arena.take<int>(product.groups.grouping == Grouping::kIds ? (product.out.rows + 1) * 4 : 0)) {}

  Arena arena;
  GroupedCall call;
  Bundles bundles;
  int* run_starts;
};

}  // namespace

GroupedCall::GroupedCall(int device, const GroupedProduct& product, bool batch_invariant, Arena& arena)
    : device_(properties(device)),
      product_(product),
      ready_(product),
      why_sm80_(uses_sm90(device_) ? sm90::obstacle(product) : "the kernel family is sm80") {
  const Spread spread = Spread::of(product.groups);
  if (why_sm80_.empty()) {
    plan_ = sm90::choose_grouped_plan(sm90::problem_of(product, batch_invariant), spread, device_);
  } else if (sm80::obstacle(product).empty()) {
    instance_ = sm80::choose_grouped_instance(sm80::operands_of(product), spread);
  }

  const ExpertWeights& w = product.w;
  const Matrix& a = product.a.values;
  const bool can_load = plan_ ? is_tma_addressable(a) : !instance_ || sm80::has_whole_chunks(a);
  arranges_values_ = !can_load || (w.is_weight_only && !w.order.is_identity());
  if (arranges_values_) {
    ready_.a.values = arena.take(a.dtype, a.rows, w.is_weight_only ? w.grouped.cols : a.cols, kBlockSize);
  }
  arranges_scales_ = plan_ && has_scattered_scales(product, *plan_);
  if (arranges_scales_) ready_.a.scales = take_token_scales(arena, a.rows, product.a.scales.cols);
}

int GroupedCall::height() const { return plan_ ? plan_->tile().tokens : sm80::bundle_height(instance_); }

Bundles GroupedCall::take_bundles(Arena& arena) const {
  const RowGroups& groups = product_.groups;
  const int64_t capacity = groups.grouping == Grouping::kIds ? groups.rows : Spread::of(groups).most_bundles(height());
  // The count has the first place.
  auto* places = arena.take<Bundle>((capacity + 1) * int64_t{sizeof(Bundle)});
  return {advanced(places, sizeof(Bundle)), reinterpret_cast<int*>(places), static_cast<int>(capacity), height()};
}

void GroupedCall::run(const Bundles& bundles, bool are_listed_early, const Queue& queue) const {
  if (arranges_values_) launch_arrange(product_, bundles, ready_.a.values, queue);
  if (arranges_scales_) launch_copy_scales(product_.a.scales, ready_.a.scales, queue);
  if (plan_) return sm90::run(ready_, *plan_, bundles, are_listed_early, queue.stream);
  sm80::run(ready_, instance_, bundles, device_, queue);
}

std::string GroupedCall::explain() const {
  const std::string input = arranges_values_ || arranges_scales_ ? "; activations rearranged first" : "";
  const std::string reason =
      "; for about " + std::to_string(Spread::of(product_.groups).usual_rows) + " rows an expert";
  if (plan_) return "sm90 grouped: " + sm90::describe(*plan_) + input + reason;
  if (!instance_) return "sm80 general: mma.sync, because " + std::string(sm80::obstacle(product_)) + input;
  return "sm80 grouped: " + sm80::describe(sm80::kGroupedTiles.at(*instance_)) + input + reason +
         "; mma.sync, because " + std::string(why_sm80_);
}

size_t matmul_workspace_bytes(int device, const GroupedProduct& product, const Context& context) {
  return ListedCall(device, product, context, nullptr).arena.used_bytes();
}

void matmul(int device, const GroupedProduct& product, const Context& context) {
  const ListedCall listed(device, product, context, context.workspace);
  const DeviceGuard guard(device);
  const Queue queue = queue_of(device, context);
  launch_list_bundles(product.groups, listed.bundles, listed.run_starts, queue);
  listed.call.run(listed.bundles, false, queue);
}

std::string explain_matmul(int device, const GroupedProduct& product, const Context& context) {
  return ListedCall(device, product, context, nullptr).call.explain();
}

}  // namespace octad::cuda
