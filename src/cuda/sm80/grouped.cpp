#include "cuda/sm80/grouped.h"

#include <algorithm>

#include "cuda/sm80/general.h"
#include "cuda/sm80/params.h"
#include "cuda/sm80/plan.h"

namespace octad::cuda::sm80 {
namespace {

// A block for each unit lets the GPU share them out, but masked rows may leave most without one.
constexpr int kMostBlocksPerSm = 64;

}  // namespace

int bundle_height(const std::optional<int>& instance) {
  return instance ? kGroupedTiles.at(*instance).block.tokens : kGeneralTile;
}

void run(const GroupedProduct& product, const std::optional<int>& instance, const Bundles& bundles,
         const DeviceProperties& device, const Queue& queue) {
  const GroupedProduct loaded = instance && has_float_weights(product) ? in_bytes(product) : product;
  const Task task = loaded.w.is_weight_only ? Task(weight_only_form(loaded)) : Task(dense_form(loaded));
  const int64_t columns = ceil_div(product.w.n(), instance ? kGroupedTiles.at(*instance).block.rows : kGeneralTile);
  const int64_t blocks = std::min(Spread::of(product.groups).most_bundles(bundles.height) * columns,
                                  int64_t{kMostBlocksPerSm} * device.sm_count);
  Experts experts{{bundles, columns, kBandTokens}, loaded};
  experts.product.w.matrix = task.product.w;
  if (!instance) return launch_general(task, experts, blocks, queue);

  const Tile& tile = kGroupedTiles.at(*instance);
  const Problem problem{.scale_period = tile.has_runs() ? problem_of(task.product, true).scale_period : 0};
  const GroupedKernel kernel =
      tile.has_units() ? grouped_weight_only_kernel(*instance, product.a.values.dtype) : grouped_kernel(*instance);
  launch_tile(kernel, tile, blocks, GroupedParams{params_of(task, run_terms(problem, tile)), experts}, queue);
}

}  // namespace octad::cuda::sm80
