#include "cuda/sm90/plan.h"

#include <algorithm>

#include "cuda/sm90/cost.h"

namespace octad::cuda::sm90 {
namespace {

constexpr int kRegistersPerSm = 65536;
// A block may hold two stages while a third is loading.
constexpr int kMinStages = 3;

bool has_usable_codes(const Problem& problem) {
  return problem.input == Input::kCodes || problem.input == Input::kCodesWithScatteredScales;
}

TiledLayout tiled_layout(const Plan& plan) {
  return {plan.tile().tokens, plan.rows, plan.tile().rolls, plan.stages, plan.is_persistent};
}

int blocks_by_registers(const Plan& plan) {
  const bool is_decode = plan.tile().family == Family::kDecode;
  return kRegistersPerSm / plan.threads() /
         (is_decode ? DecodeLayout::registers(plan.tile().tokens, plan.tile().rows / (2 * kStripRows))
                    : tiled_layout(plan).launch_registers());
}

// Gives the plan as many stages as are useful and fit in its share of an SM. False if that is too few.
bool fit_stages(Plan& plan, int useful, int blocks_per_sm, const DeviceProperties& device) {
  plan.stages = 1;
  const int with_one = plan.shared_bytes();
  plan.stages = 2;
  const int per_stage = plan.shared_bytes() - with_one;
  const int budget = device.shared_bytes_per_sm / blocks_per_sm - kReservedSharedBytesPerBlock;
  plan.stages = std::min({1 + (budget - with_one) / per_stage, std::max(useful, kMinStages), kMaxStages});
  return plan.stages >= kMinStages;
}

// Adds the plan with a ring that leaves room for a second block on the SM, and with the deepest ring if that differs.
void add_ring_depths(std::vector<Plan>& plans, Plan plan, int useful, int least, const DeviceProperties& device) {
  int previous_stages = 0;
  for (int blocks_per_sm = std::min(blocks_by_registers(plan), 2); blocks_per_sm > 0; --blocks_per_sm) {
    if (!fit_stages(plan, std::max(useful, least), blocks_per_sm, device)) continue;
    if (plan.stages >= least && plan.stages != previous_stages) plans.push_back(plan);
    previous_stages = plan.stages;
  }
}

// Splitting K is for filling the GPU, so it stops at two blocks per SM.
int most_splits(const Problem& problem, int64_t tiles, const DeviceProperties& device) {
  if (problem.batch_invariant) return 1;
  const int by_room = static_cast<int>(2 * int64_t{device.sm_count} / tiles);
  return std::clamp(std::min(by_room, ceil_div(problem.k, kBlockSize)), 1, kMaxClusterBlocks);
}

void add_decode_plans(std::vector<Plan>& plans, int instance, const Problem& problem, const DeviceProperties& device) {
  const Tile& tile = kTiles.at(instance);
  const bool is_narrowest_fit = problem.m <= tile.tokens && (tile.tokens == 8 || problem.m > tile.tokens / 2);
  if (!is_narrowest_fit || problem.k % 8 != 0) return;
  const int k_blocks = ceil_div(problem.k, kBlockSize);
  const int fewest_rows = tile.rows > 2 * kStripRows ? 2 * kStripRows + kFragmentRows : kFragmentRows;
  for (int rows = fewest_rows; rows <= tile.rows; rows += kFragmentRows) {
    const int tiles = ceil_div(problem.n, rows);
    for (int splits = 1; splits <= most_splits(problem, tiles, device); ++splits) {
      Plan plan{.instance = instance, .rows = rows, .splits = splits, .blocks = tiles * splits};
      if (problem.input != Input::kStaged) add_ring_depths(plans, plan, ceil_div(k_blocks, splits), kMinStages, device);
      plan.stages_input = true;
      if (!has_usable_codes(problem)) add_ring_depths(plans, plan, ceil_div(k_blocks, splits), kMinStages, device);
    }
  }
}

void add_tiled_plans(std::vector<Plan>& plans, int instance, bool stages_input, const Problem& problem,
                     const DeviceProperties& device) {
  const Tile& tile = kTiles.at(instance);
  if (tile.tokens > kStripRows && problem.m <= tile.tokens / 2) return;
  const int k_blocks = ceil_div(problem.k, kBlockSize);
  const int64_t token_tiles = ceil_div(problem.m, tile.tokens);
  const int64_t row_tiles = ceil_div(problem.n, tile.rows);
  if (token_tiles * row_tiles >= int64_t{1} << 30) return;
  if (tile.rolls && (problem.input != Input::kFusableFloats || problem.k % kBlockSize != 0 || !problem.has_tma_output))
    return;
  const Plan base{.instance = instance, .rows = tile.rows, .stages_input = stages_input};
  const int stage_bytes = tiled_layout(base).stage_bytes();

  // The sum over K takes any output, but needs the ring for it, so each block computes one tile.
  for (int splits = problem.has_tma_output ? 2 : 1;
       !tile.rolls && splits <= most_splits(problem, token_tiles * row_tiles, device); ++splits) {
    Plan plan = base;
    plan.splits = splits;
    plan.blocks = static_cast<int>(token_tiles * row_tiles * splits);
    const int least = ceil_div(sum_buffer_bytes(tile.tokens, tile.rows), stage_bytes);
    add_ring_depths(plans, plan, ceil_div(k_blocks, splits), least, device);
  }
  if (!problem.has_tma_output) return;

  for (const Sharing sharing : {Sharing::kNone, Sharing::kTokens, Sharing::kWeights}) {
    if ((sharing == Sharing::kTokens && row_tiles == 1) || (sharing == Sharing::kWeights && token_tiles == 1)) continue;
    Plan plan = base;
    plan.sharing = sharing;
    const int64_t tiles = round_up(token_tiles, sharing == Sharing::kWeights ? 2 : 1) *
                          round_up(row_tiles, sharing == Sharing::kTokens ? 2 : 1);
    const int resident = device.resident_clusters.at(plan.cluster_blocks()) * plan.cluster_blocks();
    if (tile.rolls) {
      // The first band is as low as keeps every block busy, and is all that must be quantized ahead.
      const int unit_tokens = tile.tokens * (sharing == Sharing::kWeights ? 2 : 1);
      plan.band_tokens = round_up(std::max<int>(ceil_div(resident, row_tiles) * tile.tokens, 1024), unit_tokens);
      plan.head_tokens = plan.band_tokens;
      if (plan.head_tokens >= problem.m) continue;
    } else if (tiles <= int64_t{resident} * std::min(blocks_by_registers(plan), 2)) {
      Plan at_once = plan;
      at_once.blocks = static_cast<int>(tiles);
      // Pairs that share weights then have neighbours that share tokens.
      if (sharing == Sharing::kWeights) at_once.band_tokens = 2 * tile.tokens;
      add_ring_depths(plans, at_once, k_blocks, kMinStages, device);
    }
    if (tiles > resident) {
      plan.is_persistent = true;
      plan.blocks = resident;
      if (fit_stages(plan, kMaxStages, 1, device)) plans.push_back(plan);
    }
  }
}

}  // namespace

int Plan::threads() const {
  return tile().family == Family::kDecode ? DecodeLayout::kThreads : tiled_layout(*this).threads();
}

int Plan::shared_bytes() const {
  return tile().family == Family::kDecode ? DecodeLayout{rows, stages}.bytes() : tiled_layout(*this).bytes();
}

int Plan::blocks_per_sm(const DeviceProperties& device) const {
  return std::min(blocks_by_registers(*this),
                  device.shared_bytes_per_sm / (shared_bytes() + kReservedSharedBytesPerBlock));
}

std::vector<Plan> legal_plans(const Problem& problem, const DeviceProperties& device) {
  std::vector<Plan> plans;
  for (int instance = 0; instance < static_cast<int>(kTiles.size()); ++instance) {
    if (kTiles.at(instance).family == Family::kDecode) {
      add_decode_plans(plans, instance, problem, device);
      continue;
    }
    if (has_usable_codes(problem)) add_tiled_plans(plans, instance, false, problem, device);
    if (problem.input != Input::kCodes) add_tiled_plans(plans, instance, true, problem, device);
  }
  std::erase_if(plans, [&](const Plan& plan) { return device.resident_clusters.at(plan.cluster_blocks()) == 0; });
  return plans;
}

Plan choose_plan(const Problem& problem, const DeviceProperties& device) {
  const std::vector<Plan> plans = legal_plans(problem, device);
  std::vector<double> times(plans.size());
  std::ranges::transform(plans, times.begin(), [&](const Plan& plan) { return estimate_us(problem, plan, device); });
  return plans.at(std::ranges::min_element(times) - times.begin());
}

std::string describe(const Plan& plan) {
  std::string text = std::to_string(plan.blocks) + (plan.is_persistent ? " persistent" : "") + " blocks of " +
                     std::to_string(plan.tile().tokens) + " tokens by " + std::to_string(plan.rows) + " rows, " +
                     std::to_string(plan.stages) + " stages";
  if (plan.tile().rolls) text += ", quantizing from token " + std::to_string(plan.head_tokens) + " on";
  if (plan.splits > 1) text += ", K split " + std::to_string(plan.splits) + " ways";
  if (plan.sharing == Sharing::kTokens) text += ", tokens multicast";
  if (plan.sharing == Sharing::kWeights) text += ", weights multicast";
  return text;
}

}  // namespace octad::cuda::sm90
