// `rms_norm`, and quantizing behind a norm or SiLU, agree with the reference on every instruction set.
#include <gtest/gtest.h>

#include <cmath>

#include "support/quantizing.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using Norm = EveryIsa;
OCTAD_TEST_EVERY_ISA(Norm);
using Fused = EveryIsa;
OCTAD_TEST_EVERY_ISA(Fused);

struct Normed {
  Batch out;
  Batch residual;
};

struct NormCall {
  Batch x;
  Batch weight;
  std::optional<Batch> residual{};
  /// In place without one.
  std::optional<Layout> out_order{};
  float eps = 1e-6f;

  [[nodiscard]] Normed run() const {
    const Batch input = x.clone();
    Normed result{out_order ? Batch(x.dtype, x.extents, *out_order) : input,
                  residual ? residual->clone() : Batch(x.dtype, {})};
    rms_norm(input.view(), {weight.vector_view(), eps, residual ? std::optional(result.residual.view()) : std::nullopt},
             result.out.view());
    return result;
  }

  [[nodiscard]] testing::AssertionResult matches_reference() const {
    const Normed got = run();
    const ScopedIsa reference("scalar");
    const Normed expected = run();
    // The factor comes from a sum in float32, and two products follow.
    testing::AssertionResult result =
        x.dtype == DType::kFloat32 ? are_close(got.out, expected.out, 8, 1) : are_close(got.out, expected.out, 1, 0.01);
    return result ? are_same(got.residual, expected.residual) : result;
  }
};

Batch random_batch(Random& random, Extents extents) {
  const DType dtype = random.pick(kFloatDTypes);
  return {random, dtype, extents, random.pick(kLayouts)};
}

// The first rows, in other memory.
Batch copy_of(const Batch& from, int64_t rows, Layout layout) {
  Batch to(from.dtype, {rows, from.cols}, layout);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < to.cols; ++col) to.store(row, col, from.load(row, col));
  }
  return to;
}

TEST_P(Norm, RandomShapesTypesAndLayouts) {
  for (uint32_t seed = 0; seed < 120; ++seed) {
    Random random(seed);
    const Extents extents = seed % 20 == 0 ? Extents{2, 33'001} : random_extents(random);
    NormCall call{random_batch(random, extents), random_batch(random, {1, extents.cols})};
    if (random.below(2) == 0) call.residual = Batch(random, call.x.dtype, extents, random.pick(kLayouts));
    if (random.below(3) != 0) call.out_order = random.pick(kLayouts);
    const ScopedThreads limit(1 + random.below(3));
    EXPECT_TRUE(call.matches_reference()) << "seed " << seed;
  }
}

TEST_P(Norm, KnownValues) {
  NormCall call{.x = {DType::kFloat32, {1, 2}},
                .weight = {DType::kBFloat16, {1, 2}},
                .residual = Batch(DType::kFloat32, {1, 2}),
                .eps = 3};
  call.x.store(0, 0, 0);
  call.x.store(0, 1, -6);
  call.residual->fill(1);
  call.weight.fill(2);
  const Normed got = call.run();
  EXPECT_EQ(got.residual.load(0, 1), -5);
  EXPECT_EQ(got.out.load(0, 0), 0.5f);
  EXPECT_EQ(got.out.load(0, 1), -2.5f);
}

TEST_P(Norm, RowsOfEveryMagnitudeAndWithSpecialValues) {
  Random random;
  const Batch x(DType::kFloat32, {250, 70});
  for (int row = 0; row < x.rows; ++row) {
    for (int col = 0; col < x.cols; ++col) x.store(row, col, row == 0 ? 0 : std::ldexp(random.value(), row - 126));
  }
  x.store(100, 3, NAN);
  x.store(101, 69, -INFINITY);
  for (const float eps : {0.0f, 1e-6f}) {
    EXPECT_TRUE((NormCall{.x = x, .weight = random_batch(random, {1, x.cols}), .eps = eps}.matches_reference()));
  }
}

TEST_P(Norm, OffsetsBeyond32Bits) {
  Random random;
  const Batch x(random, DType::kBFloat16, {3, 100}, Layout::kFarRows);
  EXPECT_TRUE((NormCall{x, random_batch(random, {1, x.cols}), x}.matches_reference()));
}

TEST_P(Fused, RandomFormsAndOptions) {
  for (uint32_t seed = 0; seed < 240; ++seed) {
    Random random(seed);
    const Producer producer = seed % 2 == 0 ? Producer::kSiluMul : Producer::kRmsNorm;
    Extents extents = random_extents(random);
    if (producer == Producer::kSiluMul) extents.cols *= 2;
    const ScopedThreads limit(1 + random.below(3));
    EXPECT_TRUE(random_quantizing(random, random_batch(random, extents), producer).matches_reference())
        << "seed " << seed;
  }
}

TEST_P(Fused, NormThenQuantizeGivesTheSameBits) {
  Random random;
  const ScopedThreads limit(3);
  // Rows that outgrow the buffer of produced values, and blocks that outgrow a thread.
  for (const Extents extents : {Extents{2, 33'001}, Extents{260, 300}}) {
    for (const char* format : {"int8:row", "e4m3:1x128", "e4m3:128x128", "e4m3:200x100", "int8:tensor"}) {
      NormCall norm{random_batch(random, extents), random_batch(random, {1, extents.cols})};
      norm.residual = Batch(random, norm.x.dtype, extents, random.pick(kLayouts));
      const Normed normed = norm.run();
      const auto [out, residual] =
          Quantizing{norm.x, {format}, {}, Producer::kRmsNorm, norm.weight, norm.residual}.run();
      EXPECT_TRUE(are_same(out, Quantizing{normed.out, {format}}.run().out));
      EXPECT_TRUE(residual && are_same(*residual, normed.residual));
    }
  }
}

TEST_P(Fused, SiluOfEverySixteenBitGate) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    // With a scale for each element, the scales show the values themselves.
    const Batch x(dtype, {256, 512});
    x.fill(1);
    for (int i = 0; i < 1 << 16; ++i) *x.at<uint16_t>(i / 256, i % 256) = static_cast<uint16_t>(i);
    EXPECT_TRUE((Quantizing{x, {"e4m3:1x1"}, {.amax_floor = 0}, Producer::kSiluMul}.matches_reference()));
  }
}

TEST_P(Fused, SiluIsAccurateInFloat32) {
  const Batch x(DType::kFloat32, {1, 8000});
  x.fill(1e10f);
  for (int col = 0; col < x.cols / 2; ++col) x.store(0, col, static_cast<float>(col - 2000) / 20.1f);
  EXPECT_TRUE((Quantizing{x, {"int8:1x1"}, {.amax_floor = 0}, Producer::kSiluMul}.matches_reference()));
}

TEST_P(Fused, BitsDependOnNoStrideThreadOrOtherRow) {
  Random random;
  const Batch x(random, DType::kFloat32, {4, 34'006});
  for (const Producer producer : {Producer::kSiluMul, Producer::kRmsNorm}) {
    Quantizing call{.x = x, .form = {"int8:row"}, .producer = producer};
    if (producer == Producer::kRmsNorm) call.weight = Batch(random, DType::kBFloat16, {1, x.cols});
    const ScopedThreads limit(3);
    const Coded all = call.run().out;
    const ScopedThreads one(1);
    for (const Layout layout : {Layout::kContiguous, Layout::kSpacedColumns}) {
      call.x = copy_of(x, 1, layout);
      const Coded first = call.run().out;
      EXPECT_EQ(first.scales.load(0, 0), all.scales.load(0, 0));
      EXPECT_EQ(memcmp(first.codes.data, all.codes.data, first.codes.cols), 0);
    }
  }
}

}  // namespace
}  // namespace octad::test
