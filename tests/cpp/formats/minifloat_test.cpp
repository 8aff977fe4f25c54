// The narrow floats against their definitions, worked out in float64 and without the library's bit tricks.
#include "formats/minifloat.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <string>

namespace octad::test {
namespace {

using Limits = std::numeric_limits<float>;

struct Narrow {
  const char* name;
  int exponent_bits;
  int mantissa_bits;
  /// The code of the largest finite value, and what anything larger becomes: that again, or infinity.
  uint32_t largest;
  uint32_t overflow;
  uint32_t (*encode)(float);
  float (*decode)(uint32_t);

  [[nodiscard]] uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }

  /// Goes on past `largest` as if there were no special codes.
  [[nodiscard]] double value(uint32_t magnitude) const {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const int exponent = static_cast<int>(magnitude >> mantissa_bits);
    const double fraction = std::ldexp(magnitude % (1U << mantissa_bits), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  }
};

constexpr Narrow kNarrowTypes[] = {
    {"e4m3", 4, 3, 0x7e, 0x7e, [](float x) -> uint32_t { return e4m3_from_float(x); },
     [](uint32_t code) { return e4m3_to_float(static_cast<uint8_t>(code)); }},
    {"float16", 5, 10, 0x7bff, 0x7c00, [](float x) -> uint32_t { return float16_from_float(x); },
     [](uint32_t code) { return float16_to_float(static_cast<uint16_t>(code)); }},
    {"bfloat16", 8, 7, 0x7f7f, 0x7f80, [](float x) -> uint32_t { return bfloat16_from_float(x); },
     [](uint32_t code) { return bfloat16_to_float(static_cast<uint16_t>(code)); }}};

using Minifloat = testing::TestWithParam<Narrow>;
INSTANTIATE_TEST_SUITE_P(, Minifloat, testing::ValuesIn(kNarrowTypes),
                         [](const auto& test) { return std::string(test.param.name); });

TEST_P(Minifloat, DecodesEveryCode) {
  const Narrow& type = GetParam();
  for (uint32_t code = 0; code < 2 * type.sign(); ++code) {
    const uint32_t magnitude = code % type.sign();
    const float got = type.decode(code);
    if (magnitude > type.overflow) {
      ASSERT_TRUE(std::isnan(got)) << code;
      continue;
    }
    ASSERT_EQ(std::abs(got), magnitude <= type.largest ? type.value(magnitude) : Limits::infinity()) << code;
    ASSERT_EQ(std::signbit(got), code >= type.sign()) << code;
  }
}

TEST_P(Minifloat, RoundsToNearestEvenAtEveryBoundary) {
  const Narrow& type = GetParam();
  for (uint32_t below = 0; below <= type.largest; ++below) {
    const uint32_t above = below == type.largest ? type.overflow : below + 1;
    const auto exact = static_cast<float>(type.value(below));
    const auto tie = static_cast<float>((type.value(below) + type.value(below + 1)) / 2);
    const std::pair<float, uint32_t> cases[] = {{exact, below},
                                                {std::nextafter(exact, 0.0f), below},
                                                {std::nextafter(exact, tie), below},
                                                {std::nextafter(tie, 0.0f), below},
                                                {tie, below % 2 == 0 ? below : above},
                                                {std::nextafter(tie, Limits::infinity()), above}};
    for (const auto& [value, code] : cases) {
      ASSERT_EQ(type.encode(value), code) << value;
      ASSERT_EQ(type.encode(-value), code | type.sign()) << -value;
    }
  }
}

TEST_P(Minifloat, SaturatesOrOverflowsBeyondItsRange) {
  const Narrow& type = GetParam();
  for (double value = type.value(type.largest + 1); value < Limits::max(); value *= 1.5) {
    ASSERT_EQ(type.encode(static_cast<float>(value)), type.overflow) << value;
  }
  for (const float value : {Limits::max(), Limits::infinity()}) {
    EXPECT_EQ(type.encode(value), type.overflow);
    EXPECT_EQ(type.encode(-value), type.overflow | type.sign());
  }
}

TEST_P(Minifloat, KeepsEveryKindOfNan) {
  for (const uint32_t bits : {0x7f800001U, 0x7fc00000U, 0x7fffffffU, 0xff800001U, 0xffffffffU}) {
    EXPECT_EQ(GetParam().encode(float_from_bits(bits)), GetParam().sign() - 1);
  }
}

TEST(E4M3, HasTheKnownBytes) {
  EXPECT_EQ(e4m3_to_float(0x40), 2);
  EXPECT_EQ(e4m3_to_float(0x7e), 448);
  EXPECT_EQ(e4m3_to_float(0x01), 0x1p-9f);
  EXPECT_EQ(float_bits(e4m3_to_float(0x80)), float_bits(-0.0f));
}

TEST(Fnuz, DecodesEveryCode) {
  const Narrow& e4m3 = kNarrowTypes[0];
  for (uint32_t code = 0; code < 256; ++code) {
    if (code == 0x80) continue;
    ASSERT_EQ(fnuz_to_float(code), (code < 128 ? 0.5 : -0.5) * e4m3.value(code % 128)) << code;
  }
  EXPECT_EQ(fnuz_to_float(0x40), 1);
  EXPECT_EQ(fnuz_to_float(0x7f), 240);
  EXPECT_TRUE(std::isnan(fnuz_to_float(0x80)));
}

TEST(Fnuz, HoldsHalfOfEveryE4M3Value) {
  for (uint32_t code = 0; code < 256; ++code) {
    const float half = fnuz_to_float(fnuz_from_e4m3(code));
    ASSERT_TRUE(code % 128 == 0x7f ? std::isnan(half) : 2 * half == e4m3_to_float(code)) << code;
  }
}

TEST(E8M0, EveryCodeIsAPowerOfTwo) {
  for (int code = 0; code < 255; ++code) {
    const float power = std::ldexp(1.0f, code - 127);
    ASSERT_EQ(e8m0_to_float(code), power) << code;
    ASSERT_EQ(e8m0_of_power(power), code);
  }
  EXPECT_TRUE(std::isnan(e8m0_to_float(255)));
  EXPECT_EQ(e8m0_of_power(Limits::quiet_NaN()), 255);
}

TEST(E8M0, RoundsUpFromJustAboveEachPower) {
  for (int code = 1; code < 255; ++code) {
    const float power = std::ldexp(1.0f, code - 127);
    ASSERT_EQ(e8m0_at_least(std::nextafter(power, 0.0f)), code);
    ASSERT_EQ(e8m0_at_least(power), code);
    ASSERT_EQ(e8m0_at_least(std::nextafter(power, Limits::infinity())), code + 1);
  }
  EXPECT_EQ(e8m0_at_least(0), 0);
  EXPECT_EQ(e8m0_at_least(Limits::infinity()), 255);
  EXPECT_EQ(e8m0_at_least(float_from_bits(0xffffffff)), 255);
}

}  // namespace
}  // namespace octad::test
