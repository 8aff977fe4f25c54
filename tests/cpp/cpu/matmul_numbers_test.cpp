// The product at the ends of the number formats: every code, NaN, infinity, and very large and small values.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "support/product.h"
#include "support/random.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using MatmulNumbers = EveryIsa;
OCTAD_TEST_EVERY_ISA(MatmulNumbers);

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Calls `body(tokens, packs)` so that each method and each way to the weights is taken.
template <class Body>
void for_each_path(const Body& body) {
  for (const int m : {1, 3, 6, 14}) {
    for (const bool packs : {true, false}) {
      SCOPED_TRACE(testing::Message() << m << " tokens, " << (packs ? "packed" : "strided"));
      body(m, packs);
    }
  }
}

Tensor filled(int64_t rows, int64_t cols, float value, DType dtype = DType::kFloat32) {
  Tensor tensor(dtype, rows, cols);
  tensor.fill(value);
  return tensor;
}

Quantized filled_codes(const Format& format, int64_t rows, int64_t cols, uint8_t code, float scale) {
  Quantized w(format, rows, cols);
  memset(w.codes.data, code, rows * cols);
  w.scales.fill(scale);
  return w;
}

Quantized filled_weights(int64_t rows, int64_t cols, float value, float scale) {
  return filled_codes(Format::parse("e4m3:128x128"), rows, cols, e4m3_from_float(value), scale);
}

// On AMX these take different kernels.
constexpr DType kWideDTypes[] = {DType::kFloat32, DType::kBFloat16};

void expect_all(const Tensor& out, float value) {
  EXPECT_EQ(out.bits(), filled(out.rows, out.cols, value, out.dtype).bits());
}

int count_nans(const Tensor& out) {
  int count = 0;
  for (int64_t i = 0; i < out.rows * out.cols; ++i) count += static_cast<int>(std::isnan(out.load(0, i)));
  return count;
}

void expect_every_code_exact() {
  for_each_path([](int m, bool packs) {
    for (const Element element : kCodeElements) {
      // Row r holds code r, each in a column of its own.
      const Quantized w = filled_codes({element}, 256, 256, 0, 1);
      for (int code = 0; code < 256; ++code) *w.codes.at<uint8_t>(code, code * 37 % 256) = static_cast<uint8_t>(code);
      const Tensor out = Problem{.a = filled(m, 256, 1, DType::kBFloat16), .w = w, .packs = packs}.run();
      for (int code = 0; code < 256; ++code) {
        const float expected = Matrix::code_value(w.codes.dtype, static_cast<uint8_t>(code));
        const float got = out.load(m - 1, code);
        ASSERT_TRUE(std::isnan(expected) ? std::isnan(got) : got == expected) << "code " << code << " gave " << got;
      }
    }
  });
}

TEST_P(MatmulNumbers, EveryWeightCodeIsExact) { expect_every_code_exact(); }

#ifdef __x86_64__
TEST_P(MatmulNumbers, SubnormalCodesAreExactWhenTheCallerFlushesSubnormals) {
  const ScopedFlushToZero mode;
  expect_every_code_exact();
}
#endif

TEST_P(MatmulNumbers, EveryActivationCodeIsExact) {
  for (const Element element : kCodeElements) {
    const Quantized a = filled_codes({element, 1}, 256, 1, 0, 0.5f);
    const Quantized w = filled_codes({element}, 1, 1, 0x40, 2);
    for (int code = 0; code < 256; ++code) *a.codes.at<uint8_t>(code, 0) = static_cast<uint8_t>(code);
    const Tensor out = Problem{.a = a, .w = w}.run();
    for (int code = 0; code < 256; ++code) {
      const float expected = a.codes.load(code, 0) * w.codes.load(0, 0);
      EXPECT_TRUE(std::isnan(expected) ? std::isnan(out.load(code, 0)) : out.load(code, 0) == expected) << code;
    }
  }
}

TEST_P(MatmulNumbers, NanWeightReachesOnlyItsColumn) {
  Random random;
  for_each_path([&](int m, bool packs) {
    for (const Layout layout : {Layout::kContiguous, Layout::kTransposed, Layout::kSpacedColumns}) {
      // The places are in whole and partial panels, blocks and lines.
      for (const auto& [row, col] : {std::pair(0, 0), {15, 127}, {23, 64}, {40, 161}, {50, 202}, {69, 3}, {69, 202}}) {
        for (const Element element : {Element::kE4M3, Element::kE4M3Fnuz}) {
          const Problem problem{.a = filled(m, 203, 0, DType::kBFloat16),
                                .w = random.quantized({element, kBlockSize, kBlockSize}, 70, 203, layout),
                                .packs = packs};
          *problem.w.codes.at<uint8_t>(row, col) = element == Element::kE4M3Fnuz ? 0x80 : col % 2 == 0 ? 0x7f : 0xff;
          const Tensor out = problem.run();
          ASSERT_TRUE(problem.is_solved_by(out));
          ASSERT_EQ(count_nans(out), m);
        }
      }
    }
  });
}

TEST_P(MatmulNumbers, LargestFnuzCodeIsANumber) {
  for_each_path([](int m, bool packs) {
    const Problem problem{.a = filled(m, 128, 1, DType::kBFloat16),
                          .w = filled_codes(Format::parse("e4m3fnuz:128x128"), 128, 128, 0x7f, 1),
                          .packs = packs,
                          .out_dtype = DType::kBFloat16};
    expect_all(problem.run(), 30720);
  });
}

TEST_P(MatmulNumbers, NanScaleReachesOnlyItsBlock) {
  Random random;
  for_each_path([&](int m, bool packs) {
    for (const int block_rows : {1, kBlockSize}) {
      const Problem problem{
          .a = random.floats(DType::kBFloat16, m, 200), .w = random.quantized(block_rows, 133, 200), .packs = packs};
      problem.w.scales.store(problem.w.scales.rows - 1, 1, kNan);
      const Tensor out = problem.run();
      EXPECT_TRUE(problem.is_solved_by(out));
      EXPECT_EQ(count_nans(out), m * (block_rows == 1 ? 1 : 5));
    }
  });
}

TEST_P(MatmulNumbers, NanActivationReachesOnlyItsRow) {
  Random random;
  for_each_path([&](int m, bool packs) {
    const Tensor floats = random.floats(DType::kFloat16, m, 150);
    floats.store(m / 2, 149, kNan);
    const Quantized with_code = random.quantized(1, m, 150);
    *with_code.codes.at<uint8_t>(m - 1, 17) = 0xff;
    const Quantized with_scale = random.quantized(1, m, 150);
    with_scale.scales.store(0, 1, kNan);
    for (const auto& a : {decltype(Problem::a)(floats), {with_code}, {with_scale}}) {
      const Problem problem{.a = a, .w = random.quantized(1, 21, 150), .packs = packs};
      const Tensor out = problem.run();
      EXPECT_TRUE(problem.is_solved_by(out));
      EXPECT_EQ(count_nans(out), 21);
    }
  });
}

TEST_P(MatmulNumbers, InfiniteActivationKeepsItsSign) {
  Random random;
  for_each_path([&](int m, bool packs) {
    const Tensor a = random.floats(DType::kBFloat16, m, 131);
    a.store(0, 130, -kInfinity);
    // With the second, the infinity shares a line with another block.
    for (const char* format : {"e4m3:1x128", "e4m3:1x43", "int8:row"}) {
      const Problem problem{.a = a, .w = random.quantized(Format::parse(format), 40, 131), .packs = packs};
      *problem.w.codes.at<uint8_t>(7, 130) = 0;
      EXPECT_TRUE(problem.is_solved());
    }
  });
}

TEST_P(MatmulNumbers, VeryLargeAndVerySmallOperands) {
  Random random;
  // The exponents of the activations and of the weights' scales. Every result is a normal float32.
  constexpr std::pair<int, int> kExponents[] = {{124, -20}, {124, -110}, {101, 0},    {-60, -50}, {-120, 0},
                                                {-140, 40}, {-131, 40},  {-140, 125}, {-20, 125}, {0, -110}};
  for_each_path([&](int m, bool packs) {
    for (const auto& [a_exponent, scale_exponent] : kExponents) {
      SCOPED_TRACE(testing::Message() << "2^" << a_exponent << " and 2^" << scale_exponent);
      for (const Element element : kCodeElements) {
        Problem problem{.w = random.quantized({element, kBlockSize, kBlockSize}, 20, 260), .packs = packs};
        problem.w.scales.fill(std::ldexp(1.3f, scale_exponent));
        for (const DType dtype : kWideDTypes) {
          const Tensor a(dtype, m, 260);
          for (int i = 0; i < m * 260; ++i) a.store(0, i, std::ldexp(random.value(), a_exponent));
          problem.a = a;
          EXPECT_TRUE(problem.is_solved());
        }
        const Quantized codes = random.quantized({element, 1}, m, 260);
        codes.scales.fill(std::ldexp(1.0f, std::max(a_exponent - 6, -126)));
        problem.a = codes;
        EXPECT_TRUE(problem.is_solved());
      }
    }
  });
}

TEST_P(MatmulNumbers, SmallTermsSurviveBesideAHugeActivationWithZeroWeight) {
  for_each_path([](int m, bool packs) {
    const Quantized w = filled_weights(16, 128, 0x1p-9f, 0x1p20f);
    for (int row = 0; row < 16; ++row) w.codes.store(row, 0, 0);
    for (const DType dtype : kWideDTypes) {
      // The second is the least bfloat16, which matrix registers would flush.
      for (const auto& [huge, small] : {std::pair(1e38f, 1e-25f), {1.0f, 0x1p-133f}}) {
        const Tensor a = filled(m, 128, small, dtype);
        for (int row = 0; row < m; ++row) a.store(row, 0, huge);
        EXPECT_TRUE((Problem{.a = a, .w = w, .packs = packs}.is_solved()));
      }
    }
  });
}

TEST_P(MatmulNumbers, Fp8LayerNeedsNeitherAmxNorFp8Arithmetic) {
  for_each_path([](int m, bool packs) {
    const Problem problem{.a = filled(m, 128, 1, DType::kBFloat16),
                          .w = filled_weights(128, 128, 1, 0.5f),
                          .packs = packs,
                          .out_dtype = DType::kBFloat16,
                          .activations = Format::parse("e4m3:1x128")};
    expect_all(problem.run(), 64);
    EXPECT_TRUE(problem.explain().starts_with(isa_name() + " ")) << problem.explain();
  });
}

TEST_P(MatmulNumbers, ScalesAreNotRoundedToPowersOfTwo) {
  for_each_path([](int m, bool packs) {
    const Problem problem{.a = filled(m, 128, 1), .w = filled_weights(128, 128, 1, 0.75f), .packs = packs};
    expect_all(problem.run(), 96);
  });
}

TEST_P(MatmulNumbers, SmallTermsAfterLargeOnesAreKept) {
  for_each_path([](int m, bool packs) {
    const Quantized a = filled_weights(m, 16384, 0.125f, 1);
    const Quantized w = filled_weights(3, 16384, 0.125f, 1);
    for (const Tensor& codes : {a.codes, w.codes}) {
      for (int i = 0; i < codes.rows * 128; ++i) codes.store(i / 128, i % 128, 16);
    }
    expect_all(Problem{.a = a, .w = w, .packs = packs}.run(), 33022);
  });
}

TEST_P(MatmulNumbers, EqualTermsDoNotPileUpRoundingErrors) {
  for_each_path([](int m, bool packs) {
    const Problem problem{.a = filled(m, 65536, 0.1f), .w = filled_weights(1, 65536, 1.125f, 0.3f), .packs = packs};
    EXPECT_TRUE(problem.is_solved());
  });
}

TEST_P(MatmulNumbers, BiasIsAddedBeforeTheOneRounding) {
  for_each_path([](int m, bool packs) {
    // 257 alone would round down to 256 in bfloat16, and 256.5 again.
    const Problem problem{.a = filled(m, 257, 1),
                          .w = filled_weights(19, 257, 1, 1),
                          .packs = packs,
                          .bias = filled(1, 19, 0.5f),
                          .out_dtype = DType::kBFloat16};
    expect_all(problem.run(), 258);
  });
}

TEST_P(MatmulNumbers, Float16OutputOverflowsToInfinity) {
  const Problem problem{.a = filled(1, 256, 1), .w = filled_weights(9, 256, -448, 1), .out_dtype = DType::kFloat16};
  expect_all(problem.run(), -kInfinity);
}

}  // namespace
}  // namespace octad::test
