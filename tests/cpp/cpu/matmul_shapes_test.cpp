// The product against float64 at the edge of every tile, for every type and layout.
#include <gtest/gtest.h>

#include "cpu/plan.h"
#include "support/product.h"
#include "support/random.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using MatmulShapes = EveryIsa;
OCTAD_TEST_EVERY_ISA(MatmulShapes);

void expect_solved_packed_and_strided(int64_t m, int64_t n, int64_t k) {
  Random random(m * 31 + n * 7 + k);
  const Format integers{Element::kInt8, 1};
  const Quantized fp8 = random.quantized(random.pick(kBlockRows), n, k);
  const Quantized int8 = random.quantized(integers, n, k);
  const Tensor bias = random.floats(DType::kFloat32, 1, n);
  // One for each decoder.
  for (Problem problem : {Problem{.a = random.floats(DType::kBFloat16, m, k), .w = fp8, .bias = bias},
                          Problem{.a = random.floats(DType::kBFloat16, m, k), .w = int8, .bias = bias},
                          Problem{.a = random.quantized(integers, m, k), .w = int8, .bias = bias}}) {
    EXPECT_TRUE(problem.is_solved());
    problem.packs = false;
    EXPECT_TRUE(problem.is_solved());
  }
}

TEST_P(MatmulShapes, EveryTileHeight) {
  for (int m = 0; m <= 3 * cpu::kMaxTileTokens + 1; ++m) expect_solved_packed_and_strided(m, 83, 261);
}

TEST_P(MatmulShapes, TokensAroundAPass) {
  constexpr int kPass = cpu::kMaxTaskTokens;
  for (const int m : {kPass - 1, kPass, kPass + 1, 2 * kPass, 2 * kPass + 1}) {
    expect_solved_packed_and_strided(m, 35, 130);
  }
}

TEST_P(MatmulShapes, RowsAroundEachPanelAndBlock) {
  for (const int n : {0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 128, 129, 257}) {
    for (const int m : {1, 2, 3, 5, 14}) expect_solved_packed_and_strided(m, n, 144);
  }
}

TEST_P(MatmulShapes, DepthAroundEachVectorAndBlock) {
  for (const int k :
       {0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 511, 512, 513}) {
    for (const int m : {1, 2, 4, 14}) expect_solved_packed_and_strided(m, 33, k);
  }
}

TEST_P(MatmulShapes, LayersOfRealModels) {
  for (const int m : {1, 16}) {
    expect_solved_packed_and_strided(m, 192, 576);
    expect_solved_packed_and_strided(m, 34, 7168);
  }
}

TEST_P(MatmulShapes, RandomFormatsTypesAndLayouts) {
  Random random;
  for (int round = 0; round < 400; ++round) {
    SCOPED_TRACE(round);
    const int m = round % 20 == 0 ? 129 + random.below(8) : 1 + random.below(round % 2 == 0 ? 4 : 30);
    const int n = 1 + random.below(150);
    const int k = random.below(round % 5 == 0 ? 1200 : 300);
    const Element element = random.pick(kCodeElements);
    Problem problem;
    const Layout a_layout = random.pick(kLayouts);
    if (random.below(2) == 0) {
      problem.a = random.quantized(random.format(element), m, k, a_layout);
    } else {
      problem.a = random.floats(random.pick(kFloatDTypes), m, k, a_layout);
    }
    const Layout w_layout = random.pick(kLayouts);
    problem.w = random.quantized(random.format(element), n, k, w_layout);
    const Layout bias_layout = random.pick(kLayouts);
    if (random.below(2) == 0) problem.bias = random.floats(random.pick(kFloatDTypes), 1, n, bias_layout);
    problem.packs = random.below(2) == 0;
    problem.out_dtype = random.pick(kFloatDTypes);
    problem.out_layout = random.pick(kLayouts);
    problem.batch_invariant = random.below(4) == 0;
    ASSERT_TRUE(problem.is_solved());
  }
}

TEST_P(MatmulShapes, BroadcastOperands) {
  Random random;
  for (const int m : {2, 14}) {
    Tensor a = random.floats(DType::kBFloat16, m, 200);
    a.row_stride = 0;
    Problem problem{.a = a, .w = random.quantized(1, 40, 200), .bias = random.floats(DType::kFloat16, 1, 40)};
    problem.w.codes.row_stride = 0;
    problem.w.scales.col_stride = 0;
    problem.bias->col_stride = 0;
    for (const bool packs : {true, false}) {
      problem.packs = packs;
      EXPECT_TRUE(problem.is_solved());
    }
  }
}

TEST_P(MatmulShapes, OffsetsBeyond32Bits) {
  Random random;
  for (const int m : {2, 14}) {
    for (const bool packs : {true, false}) {
      Problem problem{.a = random.floats(DType::kBFloat16, m, 160, Layout::kFarRows),
                      .w = random.quantized(1, 32, 160, Layout::kFarRows),
                      .packs = packs,
                      .out_dtype = DType::kBFloat16,
                      .out_layout = Layout::kFarRows};
      EXPECT_TRUE(problem.is_solved());
      problem.a = random.quantized(Format::parse("int8:row"), m, 160, Layout::kFarRows);
      problem.w = random.quantized(Format::parse("int8:1x64"), 32, 160, Layout::kFarRows);
      EXPECT_TRUE(problem.is_solved());
    }
  }
}

}  // namespace
}  // namespace octad::test
