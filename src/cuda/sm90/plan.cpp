#include "cuda/sm90/plan.h"

#include <algorithm>

#include "cuda/sm90/cost.h"

namespace octad::cuda::sm90 {
namespace {

constexpr int kRegistersPerSm = 65536;
// A block may hold two stages while a third is loading.
constexpr int kMinStages = 3;
// The schedule counts in 32 bits.
constexpr int64_t kMaxTiles = int64_t{1} << 30;

bool has_usable_codes(const Problem& problem) {
  return problem.input == Input::kCodes || problem.input == Input::kCodesWithScatteredScales;
}

TiledLayout tiled_layout(const Plan& plan) {
  return {plan.tile().tokens, plan.rows,          plan.tile().rolls,     is_fine(plan.summing),
          plan.stages,        plan.is_persistent, plan.has_final_scales, plan.is_grouped && !plan.stores_by_tma};
}

WeightOnlyLayout weight_only_layout(const Plan& plan) {
  return {plan.tile().tokens, plan.rows,   groups_per_stage(plan.summing),
          plan.row_bytes,     plan.stages, plan.is_persistent};
}

struct Resources {
  int threads;
  int registers;
  int shared_bytes;
  int stage_bytes;
};

Resources resources_of(const Plan& plan) {
  if (plan.tile().family == Family::kDecode) {
    const DecodeLayout layout{plan.rows, plan.stages, plan.has_final_scales};
    return {DecodeLayout::kThreads, DecodeLayout::kRegisters, layout.bytes(), layout.stage_bytes()};
  }
  if (plan.tile().family == Family::kTiled) {
    const TiledLayout layout = tiled_layout(plan);
    return {layout.threads(), layout.launch_registers(), layout.bytes(), layout.stage_bytes()};
  }
  const WeightOnlyLayout layout = weight_only_layout(plan);
  return {WeightOnlyLayout::kThreads, layout.launch_registers(), layout.bytes(), layout.stage_bytes()};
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
  if (problem.batch_invariant && problem.summing != Summing::kInt8Throughout) return 1;
  const int by_room = static_cast<int>(2 * int64_t{device.sm_count} / tiles);
  return std::clamp(std::min(by_room, ceil_div(problem.k, kBlockSize)), 1, kMaxClusterBlocks);
}

void add_decode_plans(std::vector<Plan>& plans, int instance, const Problem& problem, const DeviceProperties& device) {
  const Tile& tile = kTiles.at(instance);
  const bool is_narrowest_fit = problem.m <= tile.tokens && (tile.tokens == 8 || problem.m > tile.tokens / 2);
  if (!is_narrowest_fit || problem.k % 8 != 0) return;
  const int k_blocks = ceil_div(problem.k, kBlockSize);
  for (int rows = kFragmentRows; rows <= tile.rows; rows += kFragmentRows) {
    const int tiles = ceil_div(problem.n, rows);
    for (int splits = 1; splits <= most_splits(problem, tiles, device); ++splits) {
      Plan plan = blank_plan(instance, rows, problem.input == Input::kStaged, problem);
      plan.splits = splits;
      plan.blocks = tiles * splits;
      add_ring_depths(plans, plan, ceil_div(k_blocks, splits), kMinStages, device);
    }
  }
}

// The sum over K takes any output, but needs the ring for it, so each block computes one tile.
void add_summing_plans(std::vector<Plan>& plans, Plan plan, int fewest_splits, const Problem& problem,
                       const DeviceProperties& device) {
  const int most = most_splits(problem, count_tiles(problem, plan), device);
  const int least_stages = ceil_div(sum_buffer_bytes(plan.tile().tokens, plan.rows), resources_of(plan).stage_bytes);
  for (plan.splits = fewest_splits; plan.splits <= most; ++plan.splits) {
    plan.blocks = static_cast<int>(count_tiles(problem, plan));
    add_ring_depths(plans, plan, ceil_div(ceil_div(problem.k, kBlockSize), plan.splits), least_stages, device);
  }
}

// The quantizing warps must finish the first tiles' tokens while the head is multiplied, so a few lengths of it are
// tried. What is left of a token is whole rounds for a warp.
void add_heads(std::vector<Plan>& plans, Plan plan, const Problem& problem) {
  constexpr int kShortestHead = 8;
  constexpr int kLengths = 3;
  constexpr int kRound = TiledLayout::kRollingBlocks;
  const int k_blocks = problem.k / kBlockSize;
  plan.head_blocks = k_blocks;
  if (plan.head_tokens < problem.m) plans.push_back(plan);
  // Beside the shorter steps of a smaller tile, those warps take as long as the kernel ahead would.
  if (tiled_layout(plan).strips_per_group() == 1) return;
  for (int i = 0; i < kLengths; ++i) {
    plan.head_blocks = kShortestHead + (k_blocks + kRound - kShortestHead) % kRound + i * kRound;
    if (plan.head_blocks < k_blocks) plans.push_back(plan);
  }
}

void add_storing_plans(std::vector<Plan>& plans, Plan plan, const Problem& problem, const DeviceProperties& device) {
  const int64_t tiles = count_tiles(problem, plan);
  const int resident = device.resident_clusters.at(plan.cluster_blocks()) * plan.cluster_blocks();
  const int unit_tokens = plan.tile().tokens * (plan.sharing == Sharing::kWeights ? 2 : 1);
  plan.stores_by_tma = true;
  std::vector<Plan> found;
  // Where a ring and the output do not fit side by side, blocks come in waves.
  Plan persistent = plan;
  persistent.is_persistent = true;
  const bool takes_waves = is_decoding(plan.summing) && !fit_stages(persistent, kMaxStages, 1, device);
  if (takes_waves || tiles <= int64_t{resident} * std::min(blocks_by_registers(plan), 2)) {
    Plan at_once = plan;
    at_once.blocks = static_cast<int>(tiles);
    at_once.head_tokens = problem.m;
    // Pairs that share weights then have neighbours that share tokens.
    if (plan.sharing == Sharing::kWeights) at_once.band_tokens = unit_tokens;
    add_ring_depths(found, at_once, ceil_div(problem.k, kBlockSize), kMinStages, device);
  }
  if (plan.tile().rolls) {
    // The first band is as low as keeps every block busy, and is all that must be started ahead.
    const int wave_tokens = ceil_div(resident, ceil_div(problem.n, plan.rows)) * plan.tile().tokens;
    plan.band_tokens = round_up(std::max(wave_tokens, 1024), unit_tokens);
    plan.head_tokens = std::min(plan.band_tokens, problem.m);
  }
  plan.is_persistent = true;
  plan.blocks = resident;
  if (tiles > resident && fit_stages(plan, kMaxStages, 1, device)) found.push_back(plan);
  for (const Plan& each : found) {
    if (each.tile().rolls) {
      add_heads(plans, each, problem);
    } else {
      plans.push_back(each);
    }
  }
}

void add_tiled_plans(std::vector<Plan>& plans, int instance, bool stages_input, const Problem& problem,
                     const DeviceProperties& device) {
  const Tile& tile = kTiles.at(instance);
  Plan plan = blank_plan(instance, tile.rows, stages_input, problem);
  const bool is_half_empty = tile.tokens > kStripRows && problem.m <= tile.tokens / 2;
  const bool can_roll = problem.input == Input::kFusableFloats && !problem.has_final_scales &&
                        problem.k % kBlockSize == 0 && problem.k >= 4 * kBlockSize;
  if (is_half_empty || (tile.rolls && !can_roll) || count_tiles(problem, plan) >= kMaxTiles) return;

  if (!tile.rolls) add_summing_plans(plans, plan, problem.has_tma_output ? 2 : 1, problem, device);
  if (!problem.has_tma_output) return;
  for (const Sharing sharing : {Sharing::kNone, Sharing::kTokens, Sharing::kWeights}) {
    if (sharing == Sharing::kTokens && problem.n <= tile.rows) continue;
    if (sharing == Sharing::kWeights && problem.m <= tile.tokens) continue;
    plan.sharing = sharing;
    add_storing_plans(plans, plan, problem, device);
  }
}

void add_weight_only_plans(std::vector<Plan>& plans, int instance, const Problem& problem,
                           const DeviceProperties& device) {
  const Tile& tile = kTiles.at(instance);
  const bool is_too_narrow = tile.tokens < kStripRows && problem.m > 2 * tile.tokens;
  const bool is_too_wide = tile.tokens > 16 && problem.m <= tile.tokens / 4;
  if (is_too_narrow || is_too_wide) return;
  // Fewer rows save no arithmetic, but may share out the weights more evenly. Each strip keeps some. For int4 that
  // scales its sums they seldom gain, and often lose a tenth.
  const Summing summing = tile.summing_for(problem.summing);
  const bool may_shrink = problem.m <= tile.tokens && summing != Summing::kMxCodes && summing != Summing::kScalingUInt4;
  const int fewest_rows = may_shrink ? tile.rows - kStripRows + kFragmentRows : tile.rows;
  for (int rows = fewest_rows; rows <= tile.rows; rows += kFragmentRows) {
    const Plan plan = blank_plan(instance, rows, false, problem);
    if (count_tiles(problem, plan) >= kMaxTiles) continue;
    const bool can_store = problem.has_tma_output && rows == tile.rows && weight_only_layout(plan).can_store_by_tma();
    add_summing_plans(plans, plan, can_store ? 2 : 1, problem, device);
    if (can_store) add_storing_plans(plans, plan, problem, device);
  }
}

}  // namespace

int blocks_by_registers(const Plan& plan) {
  const Resources resources = resources_of(plan);
  return kRegistersPerSm / resources.threads / resources.registers;
}

Plan blank_plan(int instance, int rows, bool stages_input, const Problem& problem, bool is_grouped) {
  // A band's activations must stay in L2 beside the weights that pass through.
  const int64_t token_bytes = int64_t{problem.k} * (is_decoding(problem.summing) ? 2 : 1);
  return {.instance = instance,
          .rows = rows,
          .stages_input = stages_input,
          .summing = tile_of(instance, is_grouped).summing_for(problem.summing),
          .has_final_scales = problem.has_final_scales,
          .row_bytes = problem.row_bytes,
          .band_tokens = token_bytes > 8192 ? 1024 : 2048,
          .is_grouped = is_grouped};
}

bool fit_stages(Plan& plan, int useful, int blocks_per_sm, const DeviceProperties& device) {
  plan.stages = 1;
  const int with_one = plan.shared_bytes();
  plan.stages = 2;
  const int per_stage = plan.shared_bytes() - with_one;
  const int budget = device.shared_bytes_per_sm / blocks_per_sm - kReservedSharedBytesPerBlock;
  plan.stages = std::min({1 + (budget - with_one) / per_stage, std::max(useful, kMinStages), kMaxStages});
  return plan.stages >= kMinStages;
}

int Plan::threads() const { return resources_of(*this).threads; }

int Plan::shared_bytes() const { return resources_of(*this).shared_bytes; }

int Plan::blocks_per_sm(const DeviceProperties& device) const {
  return std::min(blocks_by_registers(*this),
                  device.shared_bytes_per_sm / (shared_bytes() + kReservedSharedBytesPerBlock));
}

int64_t count_tiles(const Problem& problem, const Plan& plan) {
  return round_up(ceil_div(int64_t{problem.m}, plan.tile().tokens), plan.sharing == Sharing::kWeights ? 2 : 1) *
         round_up(ceil_div(int64_t{problem.n}, plan.rows), plan.sharing == Sharing::kTokens ? 2 : 1) * plan.splits;
}

std::vector<Plan> legal_plans(const Problem& problem, const DeviceProperties& device) {
  std::vector<Plan> plans;
  for (int instance = 0; instance < static_cast<int>(kTiles.size()); ++instance) {
    if (!kTiles.at(instance).takes(problem.summing)) continue;
    if (is_decoding(problem.summing)) {
      add_weight_only_plans(plans, instance, problem, device);
      continue;
    }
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
  if (plan.tile().rolls) {
    text += ", quantizing all but " + std::to_string(plan.head_blocks * kBlockSize) + " terms of " +
            std::to_string(plan.head_tokens) + " tokens";
  }
  if (scales_sums(plan.summing)) text += ", scaling sums";
  if (plan.splits > 1) text += ", K split " + std::to_string(plan.splits) + " ways";
  if (plan.sharing == Sharing::kTokens) text += ", tokens multicast";
  if (plan.sharing == Sharing::kWeights) text += ", weights multicast";
  return text;
}

}  // namespace octad::cuda::sm90
