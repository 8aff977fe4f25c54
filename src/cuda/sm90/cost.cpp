#include "cuda/sm90/cost.h"

#include <algorithm>

namespace octad::cuda::sm90 {

double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device) {
  const double tokens = plan.tile().tokens;
  const double tiles = ceil_div(problem.m, plan.tile().tokens) * double(ceil_div(problem.n, plan.rows)) * plan.splits;
  const int resident = device.resident_clusters.at(plan.cluster_blocks()) * plan.cluster_blocks();
  const double waves = double(ceil_div(int64_t(tiles), resident));
  const double steps = ceil_div(ceil_div(problem.k, kBlockSize), plan.splits);
  const double cycles = std::max({tokens * plan.rows / 30, (tokens + plan.rows) * 3.0, 250.0});
  return waves * (steps * cycles + 500 + (plan.splits > 1 ? tokens * plan.rows / 6 : 0)) / 1700 +
         (plan.stages_input ? 1.5 : 0) + (plan.blocks_per_sm(device) > 1 ? 0 : 1) +
         (plan.sharing == Sharing::kNone ? 0.1 : 0);
}

}  // namespace octad::cuda::sm90
