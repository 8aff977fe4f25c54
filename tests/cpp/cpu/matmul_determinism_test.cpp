// What a product's bits may not depend on.
#include <gtest/gtest.h>

#include <limits>
#include <thread>
#include <vector>

#include "cpu/plan.h"
#include "support/product.h"
#include "support/random.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using MatmulDeterminism = EveryIsa;
OCTAD_TEST_EVERY_ISA(MatmulDeterminism);

Tensor some_rows(Tensor tensor, int64_t first, int64_t count, int64_t step = 1) {
  tensor.data = tensor.at<char>(0, 0) + first * tensor.row_stride * tensor.element_bytes();
  tensor.rows = count;
  tensor.row_stride *= step;
  return tensor;
}

Problem fp8_layer(Random& random, int m, int n, int k, bool packs) {
  return {.a = random.floats(DType::kBFloat16, m, k), .w = random.quantized(kBlockSize, n, k), .packs = packs};
}

Problem int8_product(Random& random, int m, int n, int k, bool packs) {
  return {.a = random.quantized(Format::parse("int8:1x128"), m, k),
          .w = random.quantized(Format::parse("int8:row"), n, k),
          .packs = packs};
}

TEST_P(MatmulDeterminism, AnyNumberOfThreads) {
  Random random;
  for (const auto& [m, n] : {std::pair(1, 1100), {3, 700}, {14, 300}, {200, 70}}) {
    for (const bool packs : {true, false}) {
      for (const Problem& problem : {fp8_layer(random, m, n, 520, packs), int8_product(random, m, n, 520, packs)}) {
        const ScopedThreads one(1);
        const Tensor alone = problem.run();
        ASSERT_TRUE(problem.is_solved_by(alone));
        for (const int threads : {2, 3, 7}) {
          const ScopedThreads limit(threads);
          EXPECT_EQ(problem.run().bits(), alone.bits()) << problem.explain();
        }
      }
    }
  }
}

TEST_P(MatmulDeterminism, BatchInvariantRowsDoNotDependOnTheBatch) {
  Random random;
  const Tensor a = random.floats(DType::kBFloat16, cpu::kMaxTaskTokens + 30, 300);
  a.store(4, 9, 1e35f);  // A neighbour with a range of its own.
  for (const auto& [format, quantizes] : {std::pair("e4m3:1x128", false), {"int8:5x37", false}, {"int8:row", true}}) {
    for (const bool packs : {true, false}) {
      Problem problem{.a = a,
                      .w = random.quantized(Format::parse(format), 70, 300),
                      .packs = packs,
                      .bias = random.floats(DType::kFloat32, 1, 70),
                      .activations = quantizes ? std::optional(Format::parse(format)) : std::nullopt,
                      .batch_invariant = true};
      const Tensor whole = problem.run();
      for (int count = 1; count <= 33; ++count) {
        const int first = count * 7 % 50;
        const int step = 1 + count % 7;
        problem.a = some_rows(a, first, count, step);
        ASSERT_EQ(problem.run().bits(), some_rows(whole, first, count, step).bits()) << problem.explain();
      }
    }
  }
}

// One token may take a decoder of its own, if its magnitude leaves room.
TEST_P(MatmulDeterminism, LoneTokenOfAnyMagnitudeHasTheBitsThatItHasInABatch) {
  Random random;
  constexpr float kLargest[] = {0, 0x1p-130f, 0x1p-41f, 0x1p-40f, 1, 255.99f, 256, 511.9f, 512, 1e30f};
  const Tensor a(DType::kFloat32, std::size(kLargest), 200);
  for (int64_t row = 0; row < a.rows; ++row) {
    for (int64_t col = 0; col < a.cols; ++col) a.store(row, col, kLargest[row] * (col == 7 ? 1 : random.value() / 8));
  }
  for (const Element element : {Element::kE4M3, Element::kE4M3Fnuz}) {
    Problem problem{.a = a, .w = random.quantized({element, 1, 64}, 70, 200)};
    const Tensor whole = problem.run();
    for (int64_t row = 0; row < a.rows; ++row) {
      problem.a = some_rows(a, row, 1);
      EXPECT_EQ(problem.run().bits(), some_rows(whole, row, 1).bits()) << kLargest[row];
    }
  }
}

TEST_P(MatmulDeterminism, PackingChangesNoBitInBatchInvariantMode) {
  Random random;
  for (const int m : {1, 5, 14}) {
    Problem problem{.a = random.quantized(1, m, 300), .w = random.quantized(1, 70, 300), .batch_invariant = true};
    const Tensor packed = problem.run();
    problem.packs = false;
    EXPECT_EQ(problem.run().bits(), packed.bits());
  }
}

TEST_P(MatmulDeterminism, PaddingRowsDoNotTouchRealOnes) {
  using Limits = std::numeric_limits<float>;
  Random random;
  const Tensor x = random.floats(DType::kBFloat16, 8, 256);
  const Quantized a(1, 8, 256);
  const Quantized w = random.quantized(kBlockSize, 40, 256);
  std::vector<std::vector<uint32_t>> results;
  for (const float padding : {0.0f, Limits::quiet_NaN(), Limits::infinity()}) {
    some_rows(x, 5, 3).fill(padding);
    quantize(x.view(), a.view());
    results.push_back(some_rows(Problem{.a = a, .w = w}.run(), 0, 5).bits());
    EXPECT_EQ(results.back(), results.front()) << padding;
  }
}

TEST_P(MatmulDeterminism, CallsFromSeveralThreadsShareNothing) {
  Random random;
  std::vector<Problem> problems;
  std::vector<std::vector<uint32_t>> expected;
  for (const int m : {1, 4, 20}) {
    problems.push_back({.a = random.floats(DType::kFloat32, m, 400), .w = random.quantized(1, 200, 400)});
    expected.push_back(problems.back().run().bits());
  }
  std::vector<std::thread> callers;
  for (size_t i = 0; i < problems.size(); ++i) {
    callers.emplace_back([&, i] {
      for (int round = 0; round < 5; ++round) EXPECT_EQ(problems[i].run().bits(), expected[i]);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST_P(MatmulDeterminism, AskingForQuantizedActivationsChangesNothing) {
  Random random;
  Problem problem{.a = random.floats(DType::kBFloat16, 3, 200), .w = random.quantized(kBlockSize, 20, 200)};
  const Tensor plain = problem.run();
  problem.activations = Format::parse("e4m3:1x128");
  EXPECT_EQ(problem.run().bits(), plain.bits());
}

}  // namespace
}  // namespace octad::test
