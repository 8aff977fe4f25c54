#include "cuda/sm90/grouped_plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <span>

namespace octad::cuda::sm90 {
namespace {

constexpr int kRowsForPairs = 384;
// With so few rows in all, a call is short enough that its start and end count.
constexpr int kMostRowsToDecode = 128;
// A decode kernel has a block for each tile that there could be.
constexpr int kMostDecodeBlocks = 1 << 20;

// An expert's rows vary by about their root, and a second bundle of a few rows costs a whole tile. Up to two strips, a
// tiled kernel pays next to nothing for tokens that are not there, so its one strip must have room for skew too.
bool mostly_fits(const Spread& spread, const Tile& tile) {
  const auto usual = static_cast<double>(spread.usual_rows);
  const bool is_one_strip = tile.family == Family::kTiled && tile.tokens == kStripRows;
  const double most = is_one_strip ? 3 * usual : usual + 2 * std::sqrt(usual);
  return std::min(most, static_cast<double>(spread.rows)) <= tile.tokens;
}

// Only an expert's own bundles share weights, so a taller band would only crowd L2 with tokens. It keeps room for one
// that is twice as popular as usual, and for no more tokens than stay in L2 beside the weights.
int band_tokens(const Problem& problem, const Spread& spread, const Tile& tile) {
  constexpr int64_t kMostBytes = 16 << 20;
  constexpr int64_t kFewestTokens = 512;
  constexpr int64_t kMostTokens = 4096;
  const int64_t token_bytes = int64_t{problem.k} * (is_decoding(problem.summing) ? 2 : 1);
  const auto fitting = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(kMostBytes / token_bytes)));
  const int64_t wanted = round_up(2 * spread.usual_rows, tile.tokens);
  return static_cast<int>(std::clamp(std::min(wanted, fitting), kFewestTokens, kMostTokens));
}

int64_t count_columns(const Problem& problem, const Plan& plan) {
  return round_up(ceil_div(int64_t{problem.n}, plan.rows), plan.cluster_blocks());
}

// Each row may be a bundle of its own. Their weights are dealt out evenly, as long as that takes one block on each SM.
std::optional<Plan> decode_plan(Plan plan, const Problem& problem, const Spread& spread,
                                const DeviceProperties& device) {
  const int64_t blocks_per_bundle = std::max<int64_t>(device.sm_count / spread.usual_bundles(plan.tile().tokens), 1);
  plan.rows = std::min(round_up(ceil_div(problem.n, blocks_per_bundle), kFragmentRows), plan.rows);
  const int64_t blocks = spread.rows * count_columns(problem, plan);
  if (problem.k % 8 != 0 || blocks > kMostDecodeBlocks) return {};
  plan.blocks = static_cast<int>(blocks);
  // The second block on an SM is then the next product's.
  const int useful = std::max(ceil_div(problem.k, kBlockSize),
                              ceil_div(sum_buffer_bytes(plan.tile().tokens, plan.rows), plan.rows * kBlockSize));
  return fit_stages(plan, useful, 2, device) ? std::optional(plan) : std::nullopt;
}

}  // namespace

std::vector<Plan> legal_grouped_plans(const Problem& problem, const Spread& spread, const DeviceProperties& device) {
  std::vector<Plan> plans;
  const auto add = [&](Plan plan) {
    const int resident = device.resident_clusters.at(plan.cluster_blocks()) * plan.cluster_blocks();
    const int64_t tiles = spread.most_bundles(plan.tile().tokens) * count_columns(problem, plan);
    // Decoding keeps a second block on an SM busy. Other kernels gain more from a deeper ring.
    const bool decodes = plan.tile().family == Family::kWeightOnly;
    for (int per_sm = std::min(blocks_by_registers(plan), decodes ? 2 : 1); per_sm > 0 && resident > 0; --per_sm) {
      plan.blocks = static_cast<int>(std::min(tiles, int64_t{resident} * per_sm));
      if (fit_stages(plan, kMaxStages, per_sm, device)) return plans.push_back(plan);
    }
  };
  for (int instance = 0; instance < static_cast<int>(kGroupedTiles.size()); ++instance) {
    const Tile& tile = kGroupedTiles.at(instance);
    if (!tile.takes(problem.summing)) continue;
    Plan plan = blank_plan(instance, tile.rows, false, problem, true);
    plan.band_tokens = band_tokens(problem, spread, tile);
    if (tile.family == Family::kDecode) {
      if (const std::optional<Plan> found = decode_plan(plan, problem, spread, device)) plans.push_back(*found);
      continue;
    }
    plan.is_persistent = true;
    plan.stores_by_tma = tile.family == Family::kWeightOnly;
    add(plan);
    if (tile.family == Family::kWeightOnly || tile.tokens == kStripRows || problem.n <= tile.rows) continue;
    plan.sharing = Sharing::kTokens;
    plan.stores_by_tma = true;
    add(plan);
  }
  return plans;
}

Plan choose_grouped_plan(const Problem& problem, const Spread& spread, const DeviceProperties& device) {
  const std::vector<Plan> plans = legal_grouped_plans(problem, spread, device);
  const bool can_decode = plans.front().tile().family == Family::kDecode;
  if (can_decode && spread.rows <= kMostRowsToDecode && mostly_fits(spread, plans.front().tile())) return plans.front();
  const Plan* chosen = &plans.at(can_decode ? 1 : 0);
  for (const Plan& plan : std::span(plans).subspan(can_decode ? 1 : 0)) {
    const bool fills_gpu = spread.usual_bundles(plan.tile().tokens) * count_columns(problem, plan) >= device.sm_count;
    // A tile's pairs follow its single blocks. They suit experts with so many rows that arithmetic is the limit, and
    // not the wait for weights, which a deeper ring hides.
    const bool is_better = plan.instance == chosen->instance ? spread.usual_rows > kRowsForPairs
                                                             : fills_gpu && !mostly_fits(spread, chosen->tile());
    if (is_better) chosen = &plan;
  }
  return *chosen;
}

}  // namespace octad::cuda::sm90
