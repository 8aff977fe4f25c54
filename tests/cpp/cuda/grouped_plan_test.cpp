// Kernel selection for grouped products, on made-up devices: no GPU is needed.
#include "cuda/sm90/grouped_plan.h"

#include <gtest/gtest.h>

#include <set>
#include <utility>

#include "cuda/sm80/plan.h"
#include "support/devices.h"
#include "support/random.h"

namespace octad::cuda {
namespace {

using sm90::Summing;
using test::kH100;

Spread random_spread(test::Random& random) {
  const int experts = 1 + random.below(1 << (1 + random.below(9)));
  const int64_t rows = 1 + random.below(1 << (1 + random.below(17)));
  return Spread::of({.experts = experts, .rows = rows, .expected_rows = random.below(2) * random.below(600)});
}

sm90::Problem random_problem(test::Random& random) {
  const auto summing = static_cast<Summing>(random.below(static_cast<int>(Summing::kDecodingE2M1) + 1));
  const bool decodes = is_decoding(summing);
  return {
      .n = 8 * (1 + random.below(2048)),
      .k = 1 + random.below(16384),
      .summing = summing,
      .has_final_scales = summing == Summing::kInt8Throughout || (summing < Summing::kFloat16 && random.below(4) == 0),
      .row_bytes =
          decodes ? 16 * bits_of(coding_of(summing)) + random.below(5 * groups_per_stage(summing) + 1) : kBlockSize};
}

TEST(GroupedPlan, EveryProblemHasOneThatFitsAndEveryTileIsChosen) {
  test::Random random(1);
  std::set<std::pair<int, Summing>> chosen;
  for (int i = 0; i < 6000; ++i) {
    const DeviceProperties device = std::array{kH100, test::kH20, test::kSlice}.at(i % 3);
    const sm90::Problem problem = random_problem(random);
    const sm90::Plan plan = choose_grouped_plan(problem, random_spread(random), device);
    ASSERT_TRUE(plan.tile().has(plan.summing));
    ASSERT_EQ(scaling_weights(plan.summing), scaling_weights(problem.summing));
    ASSERT_EQ(plan.splits, 1);
    ASSERT_GE(plan.stages, 3);
    ASSERT_LE(plan.shared_bytes(), 227 * 1024);
    ASSERT_GT(plan.blocks, 0);
    ASSERT_TRUE(!plan.is_persistent || plan.blocks <= plan.blocks_per_sm(device) * device.sm_count);
    ASSERT_EQ(plan.blocks % plan.cluster_blocks(), 0);
    chosen.emplace(plan.instance, plan.summing);
  }
  for (int instance = 0; instance < static_cast<int>(sm90::kGroupedTiles.size()); ++instance) {
    for (int index = 0; index <= static_cast<int>(Summing::kDecodingE2M1); ++index) {
      const auto summing = static_cast<Summing>(index);
      EXPECT_EQ(chosen.contains({instance, summing}), sm90::kGroupedTiles.at(instance).has(summing))
          << instance << " " << index;
    }
  }
}

TEST(GroupedPlan, TilesGrowWithTheRowsOfAnExpert) {
  const auto tokens = [](int64_t rows) {
    return sm90::choose_grouped_plan({.n = 4096, .k = 7168}, {32 * rows, 32, rows}, kH100).tile().tokens;
  };
  EXPECT_EQ(tokens(1), 8);
  EXPECT_EQ(tokens(8), 64);
  EXPECT_EQ(tokens(96), 128);
  EXPECT_EQ(tokens(4096), 256);
}

TEST(GroupedPlan, EveryMmaSyncTileIsChosen) {
  std::set<int> chosen;
  for (int operands = 0; operands <= static_cast<int>(sm80::Operands::kByE2M1); ++operands) {
    for (const int64_t rows : {1, 1000}) {
      const int instance = choose_grouped_instance(static_cast<sm80::Operands>(operands), {8 * rows, 8, rows});
      ASSERT_EQ(static_cast<int>(sm80::kGroupedTiles.at(instance).operands), operands);
      chosen.insert(instance);
    }
  }
  EXPECT_EQ(chosen.size(), sm80::kGroupedTiles.size());
}

// The list of bundles has this much room.
TEST(GroupedPlan, NoDivisionOfTheRowsMakesMoreThanTheMostBundles) {
  test::Random random(2);
  for (int i = 0; i < 2000; ++i) {
    const int height = 16 << random.below(5);
    const int experts = 1 + random.below(40);
    int64_t rows = 0;
    int64_t bundles = 0;
    for (int expert = 0; expert < experts; ++expert) {
      const int own = random.below(3) * height + random.below(3);
      rows += own;
      bundles += ceil_div(own, height);
    }
    ASSERT_LE(bundles, (Spread{rows, experts}.most_bundles(height)));
  }
}

}  // namespace
}  // namespace octad::cuda
