// The choice among the mma.sync kernels, on made-up devices: no GPU is needed.
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "cuda/sm80/plan.h"
#include "support/random.h"

namespace octad::cuda::sm80 {
namespace {

constexpr DeviceProperties kA100{80, 108, 167936, 2039040};
constexpr DeviceProperties kRtx3090{86, 82, 102400, 936096};
constexpr DeviceProperties kH100{90, 132, 233472, 3352320};
constexpr DeviceProperties kDevices[] = {kA100, kRtx3090, kH100};

// Those that a dense product can have.
const std::vector<Operands> kOperandPairs = [] {
  std::vector<Operands> pairs;
  for (const Tile& tile : kTiles) {
    if (pairs.empty() || pairs.back() != tile.operands) pairs.push_back(tile.operands);
  }
  return pairs;
}();

Product product_of(DType a, int a_block_cols, DType w, int w_block_cols, int k = 4096) {
  return {{{nullptr, a, 8, k, k}, {}, 1, a_block_cols},
          {{nullptr, w, 64, k, k}, {}, 1, w_block_cols},
          {},
          {nullptr, DType::kBFloat16, 8, 64, 64}};
}

Product integers(int a_block_cols, int w_block_cols, int k = 4096) {
  return product_of(DType::kInt8, a_block_cols, DType::kInt8, w_block_cols, k);
}

Problem random_problem(test::Random& random) {
  const auto extent = [&](int bits) { return 1 + random.below(1 << (1 + random.below(bits))); };
  return {extent(14),
          extent(16),
          extent(15),
          kOperandPairs.at(random.below(static_cast<int>(kOperandPairs.size()))),
          kStepTerms * random.below(9),
          random.below(4) == 0};
}

TEST(Sm80Plan, LeavesToTheGeneralKernelOnlyWhatItMust) {
  EXPECT_EQ(obstacle(integers(kWholeExtent, kWholeExtent)), "");
  EXPECT_EQ(obstacle(integers(96, kWholeExtent)), "");
  EXPECT_EQ(obstacle(integers(100, 100, 96)), "");
  EXPECT_EQ(obstacle(product_of(DType::kE4M3, 96, DType::kE4M3, 64)), "");
  EXPECT_EQ(obstacle(product_of(DType::kBFloat16, 7, DType::kInt8, 32)), "");

  EXPECT_NE(obstacle(integers(96, 64)), "");
  EXPECT_NE(obstacle(integers(128, 48)), "");
  EXPECT_NE(obstacle(integers(128, 128, 0)), "");
  EXPECT_NE(obstacle(product_of(DType::kFloat32, 128, DType::kE4M3, 128)), "");
}

TEST(Sm80Plan, OnlyTheWeightsAlignmentIsAnObstacle) {
  Product product = integers(128, 128, 1001);
  EXPECT_NE(obstacle(product), "");
  product.w.packing = Packing::kGpuTiles;
  EXPECT_FALSE(has_whole_chunks(product.a.values));
  EXPECT_EQ(obstacle(product), "");
}

TEST(Sm80Plan, IntegerRunsEndOnlyWhereAScaleChangesOrASumCouldOverflow) {
  EXPECT_EQ(problem_of(integers(kWholeExtent, 4096), false).operands, Operands::kInt8Rows);
  const auto run_of = [](const Product& product) {
    const Problem problem = problem_of(product, false);
    const Tile& tile = kTiles.at(choose_instance(problem, kA100));
    EXPECT_EQ(tile.operands, Operands::kInt8Blocks);
    return run_terms(problem, tile);
  };
  EXPECT_EQ(run_of(integers(kWholeExtent, 96)), 96);
  EXPECT_EQ(run_of(integers(2048, 1024)), 1024);
  EXPECT_EQ(run_of(integers(kWholeExtent, kWholeExtent, kMostIntegerTerms + 16)), kMostIntegerTerms);
}

TEST(Sm80Plan, WeightOnlyTilesHaveRoomForEveryUnit) {
  for (const Coding coding : {Coding::kUInt4, Coding::kUInt8, Coding::kE4M3, Coding::kE2M1}) {
    for (const int group_cols : {coding == Coding::kE2M1 ? 16 : 32, 64, 128, kWholeExtent}) {
      WeightOnlyProduct product{{nullptr, DType::kFloat16, 8, 1001, 1008},
                                {nullptr, 64, 1001, coding, group_cols, DType::kFloat32, middle_of(coding) != 0},
                                {},
                                {},
                                {nullptr, DType::kFloat32, 8, 64, 64}};
      EXPECT_EQ(obstacle(product), "");
      const gpu_fragments::Layout layout(product.w);
      const Tile& tile = kTiles.at(choose_instance(problem_of(product, false), kA100));
      EXPECT_EQ(tile.coding(), coding);
      EXPECT_GE(tile.groups(), layout.groups);
      EXPECT_GE(tile.unit_bytes(), layout.unit_bytes);
      product.a.dtype = DType::kFloat32;
      EXPECT_NE(obstacle(product), "");
    }
  }
}

TEST(Sm80Plan, EveryProblemHasTilesThatFitEveryDevice) {
  test::Random random;
  for (int i = 0; i < 2000; ++i) {
    const Problem problem = random_problem(random);
    const std::vector<int> instances = legal_instances(problem);
    ASSERT_FALSE(instances.empty());
    for (const int instance : instances) {
      const Tile& tile = kTiles.at(instance);
      ASSERT_EQ(tile.operands, problem.operands);
      ASSERT_LE(tile.shared_bytes() + 1024, kRtx3090.shared_bytes_per_sm);
      ASSERT_TRUE(std::isnormal(estimate_us(problem, tile, random.pick(kDevices))));
    }
  }
}

TEST(Sm80Plan, BatchInvariantTilesSumInOneOrderForAnyNumberOfTokens) {
  test::Random random;
  for (int i = 0; i < 2000; ++i) {
    Problem problem = random_problem(random);
    problem.batch_invariant = true;
    const Tile& tile = kTiles.at(choose_instance(problem, kH100));
    if (tile.scales_last()) continue;
    problem.m = 1;
    const Tile& alone = kTiles.at(choose_instance(problem, kH100));
    ASSERT_EQ(tile.warps.terms, alone.warps.terms);
    ASSERT_EQ(run_terms(problem, tile), run_terms(problem, alone));
  }
}

TEST(Sm80Plan, FewTokensKeepMostSmsBusyAndManyGetLargeTiles) {
  for (const DeviceProperties& device : kDevices) {
    for (const Operands pair : kOperandPairs) {
      const Problem few{1, 4096, 4096, pair, 128};
      const Problem many{4096, 4096, 4096, few.operands, 128};
      EXPECT_GE(count_blocks(few, kTiles.at(choose_instance(few, device))), device.sm_count * 3 / 4);
      EXPECT_GE(kTiles.at(choose_instance(many, device)).block.tokens, 64);
    }
  }
}

TEST(Sm80Plan, EveryInstanceIsChosenForSomeProblem) {
  test::Random random;
  std::set<int> chosen;
  for (int i = 0; i < 20000; ++i) chosen.insert(choose_instance(random_problem(random), kH100));
  EXPECT_EQ(chosen.size(), kTiles.size());
}

}  // namespace
}  // namespace octad::cuda::sm80
