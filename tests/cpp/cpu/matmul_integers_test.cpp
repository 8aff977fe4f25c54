// Products of int8 codes on both sides, whose sums are exact.
#include <gtest/gtest.h>

#include <cmath>

#include "support/product.h"
#include "support/random.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using MatmulIntegers = EveryIsa;
OCTAD_TEST_EVERY_ISA(MatmulIntegers);

// So that each method is taken.
constexpr int kTokens[] = {1, 2, 5, 17};

template <class Code>
Quantized unscaled(int64_t rows, int64_t cols, const Code& code) {
  Quantized q(Format::parse("int8:row"), rows, cols);
  q.scales.fill(1);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) *q.codes.at<int8_t>(row, col) = static_cast<int8_t>(code(row, col));
  }
  return q;
}

// With scales of 1, an output is its exact sum rounded once.
void expect_exact(const Quantized& a, const Quantized& w) {
  const Tensor expected(DType::kFloat32, a.codes.rows, w.codes.rows);
  for (int64_t row = 0; row < expected.rows; ++row) {
    for (int64_t col = 0; col < expected.cols; ++col) {
      int64_t sum = 0;
      for (int64_t i = 0; i < a.codes.cols; ++i) sum += *a.codes.at<int8_t>(row, i) * *w.codes.at<int8_t>(col, i);
      expected.store(row, col, static_cast<float>(sum));
    }
  }
  for (const bool packs : {true, false}) {
    const Problem problem{.a = a, .w = w, .packs = packs};
    EXPECT_EQ(problem.run().bits(), expected.bits()) << problem.explain();
  }
}

TEST_P(MatmulIntegers, EveryPairOfActivationsMeetsTheExtremeWeights) {
  // Token t pairs code t with all others. A row has one pair of weights, in the columns of a few of those pairs.
  const Quantized a = unscaled(256, 512, [](int64_t row, int64_t col) { return col % 2 == 0 ? row : col / 2; });
  constexpr int kWeights[][2] = {{127, 127}, {-128, -128}, {127, -128}, {-128, 127}};
  expect_exact(a, unscaled(32, 512, [&](int64_t row, int64_t col) {
                 return col / 2 % 8 == row / 4 ? kWeights[row % 4][col % 2] : 0;
               }));
}

TEST_P(MatmulIntegers, RandomCodes) {
  Random random;
  const auto any = [&](int64_t /*row*/, int64_t /*col*/) { return random.below(256); };
  for (const int m : kTokens) expect_exact(unscaled(m, 1101, any), unscaled(70, 1101, any));
}

TEST_P(MatmulIntegers, LongestRunOfTheLargestProducts) {
  const auto extreme = [](int64_t row, int64_t /*col*/) { return row % 2 == 0 ? -128 : 127; };
  for (const int m : kTokens)
    expect_exact(unscaled(m, kMostIntegerTerms, extreme), unscaled(2, kMostIntegerTerms, extreme));
}

TEST_P(MatmulIntegers, LongerRunsDoNotOverflow) {
  const auto least = [](int64_t /*row*/, int64_t /*col*/) { return -128; };
  constexpr int kCols = 2 * kMostIntegerTerms + 64;
  for (const int m : {1, 13}) expect_exact(unscaled(m, kCols, least), unscaled(1, kCols, least));
}

TEST_P(MatmulIntegers, SmallSumSurvivesTheCancellingOfLargeOnes) {
  // The first half's sum is beyond 2^24, where a float would lose the last term.
  const Quantized w = unscaled(3, 8192, [](int64_t /*row*/, int64_t col) {
    return col == 0 ? 126 : col < 4096 ? 127 : -127;
  });
  for (const int m : kTokens) {
    expect_exact(unscaled(m, 8192, [](int64_t /*row*/, int64_t /*col*/) { return 127; }), w);
  }
}

TEST_P(MatmulIntegers, BitsDependOnNeitherTheBatchNorThePacking) {
  Random random;
  for (int round = 0; round < 30; ++round) {
    Quantized a = random.quantized({Element::kInt8, 1, random.format(Element::kInt8).block_cols}, 33, 700);
    Problem problem{.a = a, .w = random.quantized(random.format(Element::kInt8), 21, 700)};
    Tensor whole = problem.run();
    whole.rows = a.codes.rows = a.scales.rows = random.pick(kTokens);
    problem.a = a;
    problem.packs = round % 3 == 0;
    ASSERT_EQ(problem.run().bits(), whole.bits()) << problem.explain();
  }
}

TEST_P(MatmulIntegers, NanScaleReachesOnlyItsOutputs) {
  Random random;
  for (const int m : kTokens) {
    const Quantized a = random.quantized(Format::parse("int8:1x128"), m, 300);
    const Quantized w = random.quantized(Format::parse("int8:5x64"), 40, 300);
    a.scales.store(m - 1, 1, NAN);
    w.scales.store(3, 4, NAN);
    for (const bool packs : {true, false}) EXPECT_TRUE((Problem{.a = a, .w = w, .packs = packs}.is_solved()));
  }
}

TEST_P(MatmulIntegers, LayerQuantizesItsActivationsFirst) {
  Random random;
  for (const auto& [weights, activations] : {std::pair("int8:row", "int8:row"), {"int8:128x128", "int8:1x128"}}) {
    for (const int m : kTokens) {
      const Tensor x = random.floats(DType::kBFloat16, m, 600);
      const Quantized a(Format::parse(activations), m, 600);
      quantize(x.view(), a.view());
      const Quantized w = random.quantized(Format::parse(weights), 150, 600);
      const Tensor bias = random.floats(DType::kFloat32, 1, 150);
      const Tensor out = Problem{.a = x, .w = w, .bias = bias, .activations = a.format}.run();
      EXPECT_TRUE((Problem{.a = a, .w = w, .bias = bias}.is_solved_by(out)));
    }
  }
}

}  // namespace
}  // namespace octad::test
