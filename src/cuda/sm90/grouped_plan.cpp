#include "cuda/sm90/grouped_plan.h"

#include <algorithm>
#include <cmath>

namespace octad::cuda::sm90 {
namespace {

// An expert's rows vary by about their root, and a second bundle of a few rows costs a whole tile.
bool mostly_fits(const Spread& spread, int tokens) {
  const auto usual = static_cast<double>(spread.usual_rows);
  return std::min(usual + 2 * std::sqrt(usual), static_cast<double>(spread.rows)) <= tokens;
}

int64_t count_columns(const Problem& problem, const Plan& plan) {
  return round_up(ceil_div(int64_t{problem.n}, plan.rows), plan.cluster_blocks());
}

}  // namespace

std::vector<Plan> legal_grouped_plans(const Problem& problem, const Spread& spread, const DeviceProperties& device) {
  std::vector<Plan> plans;
  for (int instance = 0; instance < static_cast<int>(kGroupedTiles.size()); ++instance) {
    const Tile& tile = kGroupedTiles.at(instance);
    if (!tile.has(problem.summing)) continue;
    Plan plan = blank_plan(instance, tile.rows, false, problem);
    plan.is_grouped = plan.is_persistent = plan.stores_by_tma = true;
    for (const Sharing sharing : {Sharing::kNone, Sharing::kTokens}) {
      const bool can_pair = tile.family == Family::kTiled && tile.tokens > kStripRows && problem.n > tile.rows;
      if (sharing == Sharing::kTokens && !can_pair) continue;
      plan.sharing = sharing;
      const int resident = device.resident_clusters.at(plan.cluster_blocks()) * plan.cluster_blocks();
      const int64_t tiles = spread.most_bundles(tile.tokens) * count_columns(problem, plan);
      for (int per_sm = std::min(blocks_by_registers(plan), 2); per_sm > 0 && resident > 0; --per_sm) {
        plan.blocks = static_cast<int>(std::min(tiles, int64_t{resident} * per_sm));
        if (fit_stages(plan, kMaxStages, per_sm, device)) plans.push_back(plan);
      }
    }
  }
  return plans;
}

Plan choose_grouped_plan(const Problem& problem, const Spread& spread, const DeviceProperties& device) {
  const std::vector<Plan> plans = legal_grouped_plans(problem, spread, device);
  const Plan* chosen = &plans.front();
  for (const Plan& plan : plans) {
    const int tokens = chosen->tile().tokens;
    const bool fills_gpu = spread.usual_bundles(plan.tile().tokens) * count_columns(problem, plan) >= device.sm_count;
    if (plan.tile().tokens == tokens ? plan.sharing != chosen->sharing : fills_gpu && !mostly_fits(spread, tokens)) {
      chosen = &plan;
    }
  }
  return *chosen;
}

}  // namespace octad::cuda::sm90
