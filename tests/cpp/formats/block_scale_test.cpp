// The quantizer's rule, on values worked out by hand.
#include "formats/block_scale.h"

#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

namespace octad::test {
namespace {

constexpr QuantizeRule kE4M3;
constexpr QuantizeRule kFnuz{.code_dtype = DType::kE4M3Fnuz};
constexpr QuantizeRule kInt8{.code_dtype = DType::kInt8};

float scale_of(const QuantizeRule& rule, float amax, float scale_floor = 0) {
  return rule.dynamic_scale(rule.magnitude_bits(amax), scale_floor);
}

TEST(BlockScale, MapsTheLargestMagnitudeToTheLargestCode) {
  EXPECT_EQ(scale_of(kE4M3, -7), 1.0f / 64);
  EXPECT_EQ(scale_of(kFnuz, 7), 1.0f / 32);
  EXPECT_EQ(scale_of(kInt8, 254), 2);
  EXPECT_EQ(scale_of(kE4M3, 0), 1e-10f / 448);
  EXPECT_EQ(scale_of(kE4M3, FLT_MAX), FLT_MAX / 448);
  EXPECT_TRUE(std::isnan(scale_of(kE4M3, INFINITY)));
  EXPECT_TRUE(std::isnan(scale_of({.amax_cap = 1}, NAN)));
}

TEST(BlockScale, TheShortFormFollowsTheDefaultRule) {
  for (const float amax : {0.0f, 1e-11f, 7.0f, FLT_MAX, INFINITY, NAN}) {
    EXPECT_EQ(float_bits(e4m3_block_scale(kE4M3.magnitude_bits(amax))), float_bits(scale_of(kE4M3, amax))) << amax;
  }
}

TEST(BlockScale, KeepsToItsLimits) {
  EXPECT_EQ(scale_of({.amax_floor = 448}, 7), 1);
  EXPECT_EQ(scale_of({.amax_floor = 0}, 0), 0);
  EXPECT_EQ(scale_of({.amax_cap = 7}, 1000), 1.0f / 64);
  EXPECT_EQ(scale_of(kE4M3, 7, 0.5f), 0.5f);
  EXPECT_EQ(scale_of({.skips_non_finite = true}, INFINITY), 1e-10f / 448);
}

TEST(BlockScale, IsRoundedToTheTypeThatStoresIt) {
  EXPECT_EQ(scale_of({.scale_dtype = DType::kUInt8}, 3), 0x1p-7f);
  EXPECT_EQ(scale_of({.scale_dtype = DType::kBFloat16}, 448 * 257), 256);
  EXPECT_EQ(scale_of({.scale_dtype = DType::kFloat16}, 448 * 2051), 2052);
}

TEST(Code, Saturates) {
  EXPECT_EQ(e4m3_to_float(kE4M3.code(480)), 448);
  EXPECT_EQ(fnuz_to_float(kFnuz.code(-INFINITY)), -224);
  EXPECT_EQ(kInt8.code(127.5f), 127);
  EXPECT_EQ(kInt8.code(-1000), 0x80);
}

TEST(Code, OfAnIntegerRoundsToEvenOrTowardZero) {
  constexpr QuantizeRule kTruncating{.code_dtype = DType::kInt8, .truncates = true};
  EXPECT_EQ(kInt8.code(2.5f), 2);
  EXPECT_EQ(kInt8.code(3.5f), 4);
  EXPECT_EQ(kTruncating.code(3.9f), 3);
  EXPECT_EQ(kTruncating.code(-1.9f), 0xff);
}

TEST(Code, OfANanAndOfZero) {
  EXPECT_EQ(kE4M3.code(NAN), 0x7f);
  EXPECT_EQ(kFnuz.code(NAN), 0x80);
  EXPECT_EQ(kInt8.code(NAN), 0);
  EXPECT_EQ(QuantizeRule{.skips_non_finite = true}.code(NAN), 0);
  EXPECT_EQ(kFnuz.code(-1e-9f), 0);
  EXPECT_EQ(kE4M3.code(0 * QuantizeRule::inverse(0)), 0);
}

}  // namespace
}  // namespace octad::test
