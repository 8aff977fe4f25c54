// Kernel selection for Hopper: pure functions of the problem and the device's properties.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cuda/device_properties.h"
#include "cuda/sm90/tiles.h"

namespace octad::cuda::sm90 {

/// How the activations arrive.
enum class Input : uint8_t {
  /// Codes, or the floats of a weight-only product, that the kernels read where they are.
  kCodes,
  /// The same, but a block's scales for neighbouring tokens lie apart. A kernel ahead may bring them together.
  kCodesWithScatteredScales,
  /// 16-bit floats that a product can quantize itself, to `e4m3:1x128`.
  kFusableFloats,
  /// Anything else: a kernel ahead of the product quantizes or realigns it.
  kStaged,
};

/// All that selection knows of a product. M, N and K are above 0.
struct Problem {
  int m = 0;
  int n = 0;
  int k = 0;
  Input input = Input::kCodes;
  bool has_packed_weights = false;
  /// The output is 16-bit and TMA can address it.
  bool has_tma_output = false;
  bool batch_invariant = false;
  /// `Tile::summing_for` gives a plan's.
  Summing summing = Summing::kE4M3;
  /// An operand has scales that do not change along K.
  bool has_final_scales = false;
  /// What 128 terms of a weight row take.
  int row_bytes = kBlockSize;

  bool operator==(const Problem&) const = default;
};

/// What the two blocks of a cluster load once, half each, and multicast.
enum class Sharing : uint8_t { kNone, kTokens, kWeights };

struct Plan {
  /// An index into `kTiles`, or `kGroupedTiles`.
  int instance = 0;
  /// Weight rows per block.
  int rows = 0;
  /// Blocks of a cluster that each take a part of K.
  int splits = 1;
  Sharing sharing = Sharing::kNone;
  int stages = 0;
  int blocks = 0;
  /// Blocks walk over several tiles.
  bool is_persistent = false;
  /// A kernel ahead of the product writes the activations to the workspace; only the scales of those with scattered
  /// ones.
  bool stages_input = false;
  Summing summing = Summing::kE4M3;
  /// The problem's.
  bool has_final_scales = false;
  int row_bytes = kBlockSize;
  /// Or else the sum over K stores the output, or in a grouped product each warp its own.
  bool stores_by_tma = false;

  /// Tokens in a band of the schedule (tiled/schedule.cuh).
  int band_tokens = 2048;
  /// For a kernel that quantizes the later activations itself: the tokens that the kernel ahead does, and how many
  /// of their blocks of terms.
  int head_tokens = 0;
  int head_blocks = 0;

  bool is_grouped = false;

  [[nodiscard]] const Tile& tile() const { return tile_of(instance, is_grouped); }
  [[nodiscard]] int cluster_blocks() const { return sharing == Sharing::kNone ? splits : 2; }
  [[nodiscard]] int threads() const;
  [[nodiscard]] int shared_bytes() const;
  [[nodiscard]] int blocks_per_sm(const DeviceProperties& device) const;
};

/// A plan for the problem, with the choices about blocks and stages still to be made.
Plan blank_plan(int instance, int rows, bool stages_input, const Problem& problem, bool is_grouped = false);
int blocks_by_registers(const Plan& plan);
/// Gives the plan as many stages as are useful and fit in its share of an SM. False if that is too few.
bool fit_stages(Plan& plan, int useful, int blocks_per_sm, const DeviceProperties& device);

/// The tiles that the plan computes: each part of K counts, and so does a pair's tile beyond the matrix.
int64_t count_tiles(const Problem& problem, const Plan& plan);

/// Every plan that computes the problem rightly. In batch-invariant mode none splits a sum of floats along K, and then
/// all give the same bits.
std::vector<Plan> legal_plans(const Problem& problem, const DeviceProperties& device);

/// The legal plan with the least estimated time (cost.h).
Plan choose_plan(const Problem& problem, const DeviceProperties& device);

std::string describe(const Plan& plan);

}  // namespace octad::cuda::sm90
