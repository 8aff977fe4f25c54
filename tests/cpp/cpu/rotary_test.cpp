// `rotary` gives the reference's bits on every instruction set, and its table follows YaRN's formulas.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "support/quantizing.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using Rotary = EveryIsa;
OCTAD_TEST_EVERY_ISA(Rotary);

// A batch is a token. There are several, so that it has three dimensions.
testing::AssertionResult turns_as_reference(RotaryArgs args, const Batch& query, const std::optional<Batch>& key) {
  const auto run = [&] {
    std::pair heads{query.clone(), key ? key->clone() : Batch(query.dtype, {})};
    args.query = heads.first.view();
    if (key) args.key = heads.second.view();
    rotary(args);
    return heads;
  };
  const auto got = run();
  const ScopedIsa reference("scalar");
  const auto expected = run();
  testing::AssertionResult result = are_same(got.first, expected.first);
  return result ? are_same(got.second, expected.second) : result;
}

TEST_P(Rotary, RandomShapesTypesAndLayouts) {
  constexpr int kPairs[] = {1, 3, 8, 17, 32, 64, 128, 141};
  constexpr int kHeads[] = {0, 1, 2, 5, 33};
  for (uint32_t seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const int64_t turned = 2 * random.pick(kPairs);
    const int64_t tokens = 2 + random.below(5);
    const DType table_dtype = random.pick(kFloatDTypes);
    const Batch table(random, table_dtype, {9, turned}, random.pick(kLayouts));
    // Some lie outside the table.
    std::vector<int64_t> positions(tokens);
    std::vector<int32_t> offsets(tokens);
    for (int64_t& position : positions) position = random.below(11) - 1;
    for (int32_t& offset : offsets) offset = random.below(3) - 1;
    RotaryArgs args{.positions = TensorView::contiguous(positions.data(), DType::kInt64, {tokens}),
                    .table = table.view(),
                    .pairing = seed % 2 == 0 ? Pairing::kHalves : Pairing::kNeighbours};
    if (random.below(2) == 0) args.offsets = TensorView::contiguous(offsets.data(), DType::kInt32, {tokens});
    const DType dtype = random.pick(kFloatDTypes);
    const auto heads = [&] {
      const Extents extents{random.pick(kHeads), turned + 5 * random.below(2), tokens, random.below(2)};
      return Batch(random, dtype, extents, random.pick(kLayouts));
    };
    const Batch query = heads();
    const ScopedThreads limit(1 + random.below(3));
    EXPECT_TRUE(turns_as_reference(args, query, random.below(3) == 0 ? std::nullopt : std::optional(heads())))
        << "seed " << seed;
  }
}

TEST_P(Rotary, AQuarterTurnInEachPairing) {
  const float table[] = {0, 0, 1, 1};
  const int32_t position = 0;
  for (const Pairing pairing : {Pairing::kHalves, Pairing::kNeighbours}) {
    std::vector<float> head{1, 2, 3, 4, 5};
    rotary({.positions = TensorView::contiguous(&position, DType::kInt32, {1}),
            .query = TensorView::contiguous(head.data(), DType::kFloat32, {1, 1, 5}),
            .table = TensorView::contiguous(table, DType::kFloat32, {1, 4}),
            .pairing = pairing});
    EXPECT_EQ(head, (pairing == Pairing::kHalves ? std::vector<float>{-3, -4, 1, 2, 5}
                                                 : std::vector<float>{-2, 1, -4, 3, 5}));
  }
}

TEST_P(Rotary, OffsetsBeyond32Bits) {
  Random random;
  const Batch table(random, DType::kFloat16, {3, 64}, Layout::kFarRows);
  const int32_t positions[] = {1, 2};
  EXPECT_TRUE(
      turns_as_reference({.positions = TensorView::contiguous(positions, DType::kInt32, {2}), .table = table.view()},
                         Batch(random, DType::kBFloat16, {2, 64, 2}, Layout::kFarRows), std::nullopt));
}

// `low` and `high` are the ends of the ramp.
void expect_table(const Yarn& yarn, double low, double high, double amplitude) {
  const ScopedThreads limit(3);
  const Batch table(DType::kFloat32, {300, 64}, Layout::kTransposed);
  fill_rotary_table(yarn, table.view());
  for (int pair = 0; pair < 32; ++pair) {
    const double kept = (1 - std::clamp((pair - low) / (high - low), 0.0, 1.0)) * yarn.extrapolation_factor;
    const double frequency = std::pow(yarn.base, -pair / 32.0) * (kept + (1 - kept) / yarn.factor);
    for (int position = 0; position < table.rows; ++position) {
      const double angle = position * frequency;
      const double error = std::hypot(table.load(position, pair) / amplitude - std::cos(angle),
                                      table.load(position, 32 + pair) / amplitude - std::sin(angle));
      // The angle itself is a float32.
      ASSERT_LE(error, 0x1p-21 * (1 + angle)) << "position " << position << ", pair " << pair;
    }
  }
}

TEST(RotaryTable, IsThePlainOneWithoutStretching) { expect_table({}, 0, 1, 1); }

TEST(RotaryTable, HasDeepSeeksRampAndAmplitude) {
  expect_table({.factor = 40}, 10, 23, 1 + 0.1 * std::log(40));
  expect_table({.factor = 40, .mscale_all_dim = 1}, 10, 23, 1);
  expect_table({.factor = 4, .extrapolation_factor = 0.5, .attention_factor = 3, .mscale = 0}, 10, 23, 3);
}

TEST(RotaryTable, KeepsTheRampWithinThePairsAndOfSomeLength) {
  expect_table({.base = 2, .original_positions = 100, .factor = 0.5}, 0, 63, 1);
  expect_table({.original_positions = 6, .factor = 0.5}, 0, 0.001, 1);
}

TEST(RotaryTable, IsRoundedOnceToItsType) {
  const Batch wide(DType::kFloat32, {50, 6});
  const Batch narrow(DType::kBFloat16, wide.extents, Layout::kSpacedColumns);
  fill_rotary_table({.factor = 8}, wide.view());
  fill_rotary_table({.factor = 8}, narrow.view());
  const Batch expected(DType::kBFloat16, wide.extents);
  for (int i = 0; i < 300; ++i) expected.store(0, i, wide.load(0, i));
  EXPECT_TRUE(are_same(narrow, expected));
}

}  // namespace
}  // namespace octad::test
