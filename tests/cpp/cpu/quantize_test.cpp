// `quantize` gives the reference's bits on every instruction set.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

#include "support/quantizing.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using Quantize = EveryIsa;
OCTAD_TEST_EVERY_ISA(Quantize);

constexpr const char* kElements[] = {"e4m3:", "e4m3fnuz:", "int8:"};
constexpr float kSpecials[] = {NAN, -NAN, INFINITY, -INFINITY, FLT_MAX, -0.0f, 1e-40f};

testing::AssertionResult matches_reference(const Batch& x, const Form& form) {
  return Quantizing{x, form}.matches_reference();
}

Batch constant(float value) {
  Batch scale(DType::kFloat32, {1, 1});
  scale.fill(value);
  return scale;
}

TEST_P(Quantize, EveryShapeTypeAndLayout) {
  // Around a vector, a block and a patch.
  constexpr Extents kShapes[] = {{0, 256},  {3, 0},   {1, 1},     {2, 7},    {3, 17},   {2, 127},
                                 {127, 33}, {2, 128}, {129, 129}, {257, 40}, {1, 8192}, {2, 8193}};
  Random random;
  for (const Extents shape : kShapes) {
    for (const Layout layout : kLayouts) {
      const Batch x(random, random.pick(kFloatDTypes), shape, layout);
      for (const std::string block : {"tensor", "row", "1x128", "128x128"}) {
        EXPECT_TRUE(
            matches_reference(x, {.format = random.pick(kElements) + block, .codes_order = random.pick(kLayouts)}));
      }
    }
  }
}

TEST_P(Quantize, EveryWidthOfGroup) {
  Random random;
  for (const DType dtype : kFloatDTypes) {
    const Batch x(random, dtype, {1, 1100});
    for (int width = 1; width <= 70; ++width) {
      EXPECT_TRUE(matches_reference(x, {random.pick(kElements) + ("1x" + std::to_string(width))}));
    }
  }
}

TEST_P(Quantize, RandomFormsAndOptions) {
  for (uint32_t seed = 0; seed < 400; ++seed) {
    Random random(seed);
    const Extents extents = random_extents(random);
    const DType dtype = random.pick(kFloatDTypes);
    const Batch x(random, dtype, extents, random.pick(kLayouts));
    for (int left = x.rows * x.cols == 0 ? 0 : random.below(6) - 2; left > 0; --left) {
      const int row = random.below(static_cast<int>(x.rows));
      const int col = random.below(static_cast<int>(x.cols));
      x.store(row, col, random.pick(kSpecials));
    }
    const ScopedThreads limit(1 + random.below(3));
    EXPECT_TRUE(random_quantizing(random, x, Producer::kNone).matches_reference()) << "seed " << seed;
  }
}

TEST_P(Quantize, EveryRoundingBoundary) {
  for (const std::string element : kElements) {
    // A row for each pair of neighbouring codes.
    const Coded type({element + "tensor"}, {});
    const Batch x(DType::kFloat32, {126, 8});
    for (uint8_t code = 0; code < x.rows; ++code) {
      const float value = Matrix::code_value(type.codes.dtype, code);
      const float tie = (value + Matrix::code_value(type.codes.dtype, code + 1)) / 2;
      int col = 0;
      for (const float each : {value, std::nextafter(tie, 0.0f), tie, std::nextafter(tie, INFINITY)}) {
        x.store(code, col++, each);
        x.store(code, col++, -each);
      }
    }
    Quantizing call{.x = x, .form = type.form, .scale = constant(1)};
    EXPECT_TRUE(call.matches_reference());
    const Batch codes = call.run().out.codes;
    for (int code = 0; code < x.rows; ++code) EXPECT_EQ(*codes.at<uint8_t>(code, 4), code + code % 2) << element;
    call.options.truncates = element == "int8:";
    EXPECT_TRUE(call.matches_reference());
  }
}

TEST_P(Quantize, EverySixteenBitValue) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    // In order, a block holds one binade. With a step, it reaches from the largest codes to zero.
    for (const int step : {1, 23}) {
      const Batch x(dtype, {256, 256});
      for (int i = 0; i < 1 << 16; ++i) *x.at<uint16_t>(0, i) = static_cast<uint16_t>(i * step);
      for (const std::string element : kElements) {
        EXPECT_TRUE((Quantizing{x, {element + "1x128"}, {.skips_non_finite = step != 1}}.matches_reference()));
      }
    }
  }
}

TEST_P(Quantize, EveryMagnitudeOfBlockInEveryTypeOfScale) {
  Random random;
  const Batch x(DType::kFloat32, {278, 20});
  for (int row = 0; row < x.rows; ++row) {
    for (int col = 0; col < x.cols; ++col) x.store(row, col, std::ldexp(random.value(), row - 153));
  }
  x.store(x.rows - 1, 5, FLT_MAX);
  for (const std::string element : kElements) {
    for (const float floor : {kSmallestAmax, 0.0f}) {
      for (const Form& form : {Form{element + "row"}, Form{element + "row", DType::kFloat16},
                               Form{element + "row", DType::kBFloat16}, Form{element + "row:e8m0", DType::kUInt8}}) {
        EXPECT_TRUE((Quantizing{x, form, {.amax_floor = floor}}.matches_reference()));
      }
    }
  }
}

TEST_P(Quantize, EveryKindOfValueUnderEveryKindOfStaticScale) {
  Random random;
  const Batch x(random, DType::kFloat32, {1, 80});
  int col = 0;
  for (const float value : kSpecials) x.store(0, col++, value);
  for (const float value : {0.0f, 448.0f, 480.0f, -1000.0f, 127.5f, -128.5f, 3e9f, -3e9f}) x.store(0, col++, value);
  for (const std::string element : kElements) {
    for (const float scale : {1.0f, -0.3f, 0.0f, -0.0f, 1e-42f, FLT_MAX, INFINITY, NAN}) {
      for (const Form& form : {Form{element + "tensor"}, Form{element + "1x32", DType::kFloat16},
                               Form{element + "1x32:e8m0", DType::kUInt8}}) {
        for (const bool skips : {false, true}) {
          const Quantizing call{.x = x, .form = form, .options = {.skips_non_finite = skips}, .scale = constant(scale)};
          EXPECT_TRUE(call.matches_reference()) << "under " << scale;
        }
      }
    }
  }
}

TEST_P(Quantize, AllZeroBlocksGetFiniteScalesAndDecodeToZero) {
  const Batch x(DType::kBFloat16, {2, 256});
  x.fill(0);
  x.store(1, 200, 7);
  for (const char* format : {"e4m3:1x128", "e4m3:128x128"}) {
    const Coded q = Quantizing{x, {format}}.run().out;
    EXPECT_EQ(q.scales.load(0, 0), 1e-10f / 448);
    EXPECT_EQ(q.scales.load(q.scales.rows - 1, 1), 1.0f / 64);
    EXPECT_EQ(q.codes.load(1, 200), 448);
    const Batch back(x.dtype, x.extents);
    dequantize(q.view(), back.view());
    EXPECT_TRUE(are_same(back, x));
  }
}

TEST_P(Quantize, NanOrInfinitySpoilsOnlyItsOwnBlock) {
  Random random;
  for (const float bad : {NAN, -NAN, INFINITY, -INFINITY}) {
    for (const int block_rows : {1, 128}) {
      const Batch x(random, random.pick(kFloatDTypes), {130, 300});
      x.store(129, 131, bad);
      x.store(5, 299, bad);
      const Batch scales = Quantizing{x, {"e4m3:" + std::to_string(block_rows) + "x128"}}.run().out.scales;
      for (int row = 0; row < scales.rows; ++row) {
        for (int block = 0; block < 3; ++block) {
          const bool is_hit = (row == 129 / block_rows && block == 1) || (row == 5 / block_rows && block == 2);
          EXPECT_EQ(std::isnan(scales.load(row, block)), is_hit);
        }
      }
    }
  }
}

TEST_P(Quantize, EachMatrixOfABatchHasBlocksOfItsOwnUnlessTheyShareAScale) {
  const Batch x(DType::kBFloat16, {130, 140, 2});
  x.fill(1);
  x.store(130, 0, 7);
  const Batch own = Quantizing{x, {"e4m3:128x128"}}.run().out.scales;
  for (int i = 0; i < 8; ++i) EXPECT_EQ(own.load(i / 2, i % 2), (i == 4 ? 7.0f : 1.0f) / 448);
  const Coded shared = Quantizing{x, {.format = "e4m3:tensor", .shares_scales = true}}.run().out;
  EXPECT_EQ(shared.scales.load(0, 0), 1.0f / 64);
  EXPECT_EQ(shared.codes.load(0, 0), 64);
}

TEST_P(Quantize, BlocksWithoutElementsCountAsZeros) {
  for (const Extents extents : {Extents{0, 5}, Extents{5, 0}, Extents{5, 5, 0}}) {
    const Batch x(DType::kFloat16, extents);
    EXPECT_EQ((Quantizing{x, {.format = "int8:tensor", .shares_scales = true}}.run().out.scales.load(0, 0)),
              1e-10f / 127);
    EXPECT_TRUE(matches_reference(x, {"e4m3:row"}));
  }
}

TEST_P(Quantize, ItsOwnScalesAsTheFloorKeepARunningMaximum) {
  for (const char* format : {"e4m3:row", "e4m3:tensor"}) {
    const Batch x(DType::kBFloat16, {40, 2000});
    const Coded out({format}, x.extents);
    out.scales.fill(0);
    const ops::QuantizeVariant options{.scale_floor = out.scales.view()};
    const GuardedBuffer workspace(quantize_workspace_bytes(x.view(), out.view(), options));
    for (const float value : {448.0f, 896.0f, 224.0f}) {
      x.fill(value);
      quantize(x.view(), out.view(), {.workspace = workspace.data(), .workspace_bytes = workspace.size()}, options);
    }
    EXPECT_EQ(out.scales.load(out.scales.rows - 1, 0), 2);
    EXPECT_EQ(out.codes.load(39, 1999), 112);
  }
}

TEST_P(Quantize, TheUsualBlocksNeedNoWorkspace) {
  const Batch x(DType::kBFloat16, {300, 300});
  for (const char* format : {"int8:row", "mxfp8", "e4m3:1x128", "e4m3:128x128"}) {
    EXPECT_EQ(quantize_workspace_bytes(x.view(), Coded({format}, x.extents).view()), 0U);
  }
}

TEST_P(Quantize, LargeBlocksOnAnyNumberOfThreads) {
  Random random;
  int threads = 0;
  for (const Extents extents : {Extents{300, 700}, Extents{2, 70'001}, Extents{270, 260, 2, 1}}) {
    const Batch x(random, DType::kBFloat16, extents, extents.rows == 2 ? Layout::kSpacedColumns : Layout::kContiguous);
    x.store(x.rows - 2, x.cols - 1, 100);
    for (const char* format : {"int8:tensor", "e4m3:row", "e4m3:128x128", "e4m3:260x255", "e4m3:2x40000"}) {
      const ScopedThreads limit(1 + threads++ % 4);
      EXPECT_TRUE(matches_reference(x, {format}));
    }
  }
}

#if defined(__x86_64__) || defined(__aarch64__)
TEST_P(Quantize, KeepsSubnormalsWhenTheCallerFlushesThem) {
  if (GetParam() == cpu::Isa::kScalar) GTEST_SKIP() << "the reference runs in its caller's mode";
  const Batch x(DType::kFloat32, {1, 3});
  x.fill(0x1p-127f);
  const Quantizing call{.x = x, .form = {"int8:row"}, .scale = constant(0x1p-127f)};
  const ScopedFlushToZero mode;
  EXPECT_EQ(call.run().out.codes.load(0, 1), 1);
}
#endif

TEST_P(Quantize, OffsetsBeyond32Bits) {
  Random random;
  const Batch x(random, DType::kBFloat16, {2, 200, 2, 1}, Layout::kFarRows);
  for (const char* format : {"e4m3:1x128", "int8:tensor"}) {
    EXPECT_TRUE(matches_reference(x, {.format = format, .codes_order = Layout::kFarRows}));
  }
}

}  // namespace
}  // namespace octad::test
