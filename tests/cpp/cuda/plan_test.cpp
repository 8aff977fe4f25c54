// Kernel selection, on made-up devices: no GPU is needed.
#include "cuda/sm90/plan.h"

#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "cuda/sm90/cost.h"
#include "support/devices.h"
#include "support/random.h"

namespace octad::cuda::sm90 {
namespace {

using test::kH100;
using test::kH20;
using test::kSlice;

// What a process may get of a shared GPU.
constexpr DeviceProperties kWithoutClusters{90, 4, 233472, 3352320, {0, 4}};

constexpr int kSummings = static_cast<int>(Summing::kMxCodes) + 1;

Problem layer(int m, int n, int k) { return {m, n, k, Input::kFusableFloats, true, true, false}; }

Problem random_problem(test::Random& random) {
  const auto extent = [&](int bits) { return 1 + random.below(1 << (1 + random.below(bits))); };
  const int n = extent(16);
  auto summing = static_cast<Summing>(random.below(2) == 0 ? 0 : random.below(kSummings));
  // Only grouped products have unscaled operands.
  if (is_unscaled(summing)) summing = Summing::kE4M3;
  const auto input = static_cast<Input>(random.below(4));
  Problem problem{.m = extent(14),
                  .n = n,
                  .k = random.below(2) == 0 ? extent(15) : 128 * extent(8),
                  .input = input == Input::kFusableFloats && summing != Summing::kE4M3 ? Input::kStaged : input,
                  .has_packed_weights = random.below(2) == 0,
                  .has_tma_output = random.below(4) != 0,
                  .batch_invariant = random.below(4) == 0,
                  .summing = summing,
                  .has_final_scales = summing == Summing::kInt8Throughout || random.below(4) == 0};
  if (summing == Summing::kMxCodes) problem.m = extent(5);
  if (is_decoding(summing)) {
    problem.input = Input::kCodes;
    problem.has_packed_weights = true;
    problem.has_final_scales = false;
    // From no scales up to float32 ones with zero points.
    problem.row_bytes = 16 * bits_of(coding_of(summing)) + random.below(5 * groups_per_stage(summing) + 1);
  }
  return problem;
}

void expect_fits_hardware(const Plan& plan, const DeviceProperties& device) {
  EXPECT_LE(plan.shared_bytes(), 227 * 1024);
  EXPECT_GE(plan.blocks_per_sm(device), 1);
  EXPECT_GE(plan.stages, 2);
  EXPECT_LE(plan.stages, kMaxStages);
  EXPECT_GT(device.resident_clusters.at(plan.cluster_blocks()), 0);
  EXPECT_EQ(plan.blocks % plan.cluster_blocks(), 0);
}

void expect_covers(const Plan& plan, const Problem& problem) {
  const int64_t tiles = int64_t{ceil_div(problem.m, plan.tile().tokens)} * ceil_div(problem.n, plan.rows);
  EXPECT_TRUE(plan.is_persistent || plan.blocks >= tiles * plan.splits);
  EXPECT_LE(plan.splits, ceil_div(problem.k, 128));
  EXPECT_TRUE(plan.splits == 1 || !problem.batch_invariant || problem.summing == Summing::kInt8Throughout);
  EXPECT_TRUE(plan.tile().has(plan.summing));
  EXPECT_TRUE(plan.summing == problem.summing || plan.summing == scaling_weights(problem.summing));
  if (plan.tile().rolls) {
    const int left = problem.k / 128 - plan.head_blocks;
    EXPECT_TRUE(plan.head_tokens == problem.m || plan.head_tokens % plan.tile().tokens == 0);
    EXPECT_TRUE(left > 0 ? left % TiledLayout::kRollingBlocks == 0 : left == 0 && plan.head_tokens < problem.m);
  }
  EXPECT_TRUE(plan.stages_input || problem.input != Input::kStaged);
  if (plan.tile().family == Family::kDecode) {
    EXPECT_LE(problem.m, plan.tile().tokens);
    EXPECT_EQ(problem.k % 8, 0);
    EXPECT_LE(sum_buffer_bytes(plan.tile().tokens, plan.rows), (DecodeLayout{plan.rows, plan.stages}.scales_offset()));
    return;
  }
  EXPECT_TRUE(plan.stages_input || problem.input == Input::kCodes || problem.input == Input::kCodesWithScatteredScales);
  const int ring_bytes =
      plan.stages * (plan.tile().tokens * (is_decoding(problem.summing) ? 256 : 128) + plan.rows * problem.row_bytes);
  EXPECT_TRUE(!plan.stores_by_tma || (plan.splits == 1 && problem.has_tma_output));
  if (!plan.stores_by_tma) {
    EXPECT_FALSE(plan.is_persistent);
    EXPECT_EQ(plan.sharing, Sharing::kNone);
    EXPECT_LE(sum_buffer_bytes(plan.tile().tokens, plan.rows), ring_bytes);
  } else if (!plan.is_persistent) {
    EXPECT_LE(plan.tile().tokens * plan.rows * 2, ring_bytes);
  }
}

TEST(HopperPlan, EveryProblemHasPlansAndAllAreSound) {
  test::Random random;
  for (int round = 0; round < 300; ++round) {
    const Problem problem = random_problem(random);
    for (const DeviceProperties& device : {kH100, kH20, kSlice, kWithoutClusters}) {
      SCOPED_TRACE(testing::Message() << problem.m << "x" << problem.n << "x" << problem.k << " on "
                                      << device.sm_count);
      const std::vector<Plan> plans = legal_plans(problem, device);
      ASSERT_FALSE(plans.empty());
      for (const Plan& plan : plans) {
        expect_fits_hardware(plan, device);
        expect_covers(plan, problem);
        const double us = estimate_us(problem, plan, device);
        ASSERT_TRUE(std::isfinite(us) && us > 0) << describe(plan);
      }
    }
  }
}

TEST(HopperPlan, TheLargestExtentsDoNotOverflow) {
  constexpr int kLargest = 0x7fffffff - 4095;
  for (const Problem& problem : {layer(kLargest, 8, 16), layer(1, kLargest, 16), layer(1, 8, kLargest)}) {
    const Plan plan = choose_plan(problem, kH100);
    EXPECT_GT(plan.blocks, 0);
    expect_fits_hardware(plan, kH100);
  }
}

TEST(HopperPlan, OneTokenIsQuantizedInsideADecodeKernel) {
  const Plan plan = choose_plan(layer(1, 4096, 4096), kH100);
  EXPECT_EQ(plan.tile().family, Family::kDecode);
  EXPECT_FALSE(plan.stages_input);
}

TEST(HopperPlan, NarrowWeightsAreSplitAlongK) { EXPECT_GT(choose_plan(layer(16, 512, 16384), kH100).splits, 2); }

TEST(HopperPlan, ManyTokensKeepEverySmOfTheDeviceBusy) {
  for (const DeviceProperties& device : {kH100, kH20, kSlice}) {
    const Plan plan = choose_plan(layer(8192, 8192, 8192), device);
    EXPECT_TRUE(plan.is_persistent);
    EXPECT_EQ(plan.blocks, device.sm_count);
    EXPECT_GE(plan.tile().tokens * plan.rows, 128 * 192);
  }
}

// A product as a model might have it.
Problem random_layer(test::Random& random, Summing summing) {
  Problem problem = layer(1 + random.below(1 << (1 + random.below(summing == Summing::kMxCodes ? 5 : 13))),
                          256 * (1 + random.below(32 << random.below(3))), 512 * (1 + random.below(32)));
  problem.summing = summing;
  problem.batch_invariant = summing != Summing::kMxCodes && !scales_sums(summing) && random.below(4) == 0;
  problem.has_final_scales = summing == Summing::kInt8Throughout;
  if (summing != Summing::kE4M3) problem.input = is_decoding(summing) ? Input::kCodes : Input::kStaged;
  if (is_decoding(summing)) {
    problem.has_packed_weights = !is_mx(summing);
    problem.row_bytes = 16 * bits_of(coding_of(summing)) + (is_mx(summing) ? 4 : 2 * groups_per_stage(summing));
  }
  return problem;
}

// A tile is compiled once for each way of summing that it has.
TEST(HopperPlan, EveryCompiledKernelIsChosenForSomeLayer) {
  test::Random random;
  for (int index = 0; index < kSummings; ++index) {
    const auto summing = static_cast<Summing>(index);
    std::set<int> unchosen;
    for (int instance = 0; instance < static_cast<int>(kTiles.size()); ++instance) {
      if (kTiles.at(instance).has(summing)) unchosen.insert(instance);
    }
    for (int round = 0; round < 10'000 && !unchosen.empty(); ++round) {
      unchosen.erase(choose_plan(random_layer(random, summing), kH100).instance);
    }
    EXPECT_EQ(unchosen, std::set<int>{}) << "under summing " << index;
  }
}

}  // namespace
}  // namespace octad::cuda::sm90
