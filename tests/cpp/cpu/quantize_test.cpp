// `quantize` and `dequantize` give the reference's bits on every instruction set.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "reference/reference.h"
#include "support/random.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using Quantize = EveryIsa;
OCTAD_TEST_EVERY_ISA(Quantize);
using Dequantize = EveryIsa;
OCTAD_TEST_EVERY_ISA(Dequantize);

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Shape {
  int64_t rows;
  int64_t cols;
};

// Around a vector, a block and a patch.
constexpr Shape kShapes[] = {{0, 256}, {3, 0},     {1, 1},     {2, 7},    {3, 17},   {2, 127},  {127, 33},
                             {2, 128}, {128, 129}, {129, 513}, {257, 40}, {2, 2047}, {1, 2048}, {3, 2049}};

Quantized quantize_and_compare(const Tensor& x, int block_rows, Layout layout = Layout::kContiguous) {
  const Quantized expected(block_rows, x.rows, x.cols);
  reference::quantize({{{x}}, expected.matrix().stack()});
  Quantized got(block_rows, x.rows, x.cols, layout);
  quantize(x.view(), got.view());
  SCOPED_TRACE(testing::Message() << x.rows << "x" << x.cols << " " << name(x.dtype) << " to " << got.format.str()
                                  << ", " << name(layout));
  EXPECT_EQ(got.scales.bits(), expected.scales.bits());
  EXPECT_EQ(got.codes.bits(), expected.codes.bits());
  EXPECT_TRUE(layout == Layout::kFarRows || (got.codes.gaps_are_unwritten() && got.scales.gaps_are_unwritten()));
  return got;
}

void dequantize_and_compare(const Quantized& q, DType dtype, Layout layout = Layout::kContiguous) {
  const Tensor expected(dtype, q.codes.rows, q.codes.cols);
  reference::dequantize(q.matrix().stack(), {expected});
  const Tensor got(dtype, expected.rows, expected.cols, layout);
  dequantize(q.view(), got.view());
  SCOPED_TRACE(testing::Message() << got.rows << "x" << got.cols << " " << q.format.str() << " to " << name(dtype)
                                  << ", " << name(layout));
  EXPECT_EQ(got.bits(), expected.bits());
  EXPECT_TRUE(layout == Layout::kFarRows || got.gaps_are_unwritten());
}

TEST_P(Quantize, EveryShapeTypeAndLayout) {
  Random random;
  for (const auto [rows, cols] : kShapes) {
    for (const DType dtype : kFloatDTypes) {
      for (const Layout layout : kLayouts) {
        const Tensor x = random.floats(dtype, rows, cols, layout);
        for (const int block_rows : kBlockRows) quantize_and_compare(x, block_rows, random.pick(kLayouts));
      }
    }
  }
}

TEST_P(Quantize, EveryRoundingBoundary) {
  // A row for each pair of neighbouring codes. Its 448 makes the scale 1.
  const Tensor x(DType::kFloat32, kE4M3Nan - 1, 9);
  for (uint8_t code = 0; code < x.rows; ++code) {
    const float tie = (e4m3_to_float(code) + e4m3_to_float(code + 1)) / 2;
    int col = 0;
    for (const float value : {e4m3_to_float(code), std::nextafter(tie, 0.0f), tie, std::nextafter(tie, kInfinity)}) {
      x.store(code, col++, value);
      x.store(code, col++, -value);
    }
    x.store(code, col, kE4M3Max);
  }
  const Quantized q = quantize_and_compare(x, 1);
  for (int code = 0; code < x.rows; ++code) EXPECT_EQ(*q.codes.at<uint8_t>(code, 4), code + code % 2);
}

TEST_P(Quantize, EverySixteenBitValue) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    // In order, a block holds one binade. With a step, it reaches from the largest codes to zero.
    for (const int step : {1, 23}) {
      const Tensor x(dtype, 256, 256);
      for (int i = 0; i < 1 << 16; ++i) *x.at<uint16_t>(0, i) = static_cast<uint16_t>(i * step);
      for (const int block_rows : kBlockRows) quantize_and_compare(x, block_rows);
    }
  }
}

TEST_P(Quantize, EveryMagnitudeOfBlock) {
  Random random;
  const Tensor x(DType::kFloat32, 277, 128);
  for (int row = 0; row < x.rows; ++row) {
    for (int col = 0; col < x.cols; ++col) x.store(row, col, std::ldexp(random.value(), row - 152));
  }
  x.store(x.rows - 1, 5, std::numeric_limits<float>::max());
  quantize_and_compare(x, 1);
}

TEST_P(Quantize, AllZeroBlocksGetFiniteScalesAndDecodeToZero) {
  const Tensor x(DType::kBFloat16, 2, 256);
  x.fill(0);
  x.store(1, 200, 7);
  for (const int block_rows : kBlockRows) {
    const Quantized q = quantize_and_compare(x, block_rows);
    EXPECT_EQ(q.scales.load(0, 0), 1e-10f / 448);
    EXPECT_EQ(q.scales.load(1 / block_rows, 1), 1.0f / 64);
    EXPECT_EQ(q.codes.load(1, 200), 448);
    const Tensor back(DType::kBFloat16, 2, 256);
    dequantize(q.view(), back.view());
    EXPECT_EQ(back.bits(), x.bits());
  }
}

TEST_P(Quantize, NanOrInfinitySpoilsOnlyItsOwnBlock) {
  for (const DType dtype : kFloatDTypes) {
    for (const float bad : {kNan, -kNan, kInfinity, -kInfinity}) {
      for (const int block_rows : kBlockRows) {
        const Tensor x = Random().floats(dtype, 130, 300);
        x.store(129, 131, bad);
        x.store(5, 299, bad);
        const Quantized q = quantize_and_compare(x, block_rows);
        for (int row = 0; row < q.scales.rows; ++row) {
          for (int block = 0; block < 3; ++block) {
            const bool is_hit = (row == 129 / block_rows && block == 1) || (row == 5 / block_rows && block == 2);
            EXPECT_EQ(std::isnan(q.scales.load(row, block)), is_hit);
          }
        }
      }
    }
  }
}

TEST_P(Quantize, EachMatrixOfABatchHasBlocksOfItsOwn) {
  const Tensor x = Random().floats(DType::kBFloat16, 2 * 130L, 140);
  const Quantized got(1, x.rows, x.cols);
  const Tensor scales(DType::kFloat32, 4, 2);
  quantize(TensorView::contiguous(x.data, x.dtype, {2, 130, 140}),
           {TensorView::contiguous(got.codes.data, DType::kE4M3, {2, 130, 140}),
            TensorView::contiguous(scales.data, DType::kFloat32, {2, 2, 2}), Format::parse("e4m3:128x128")});
  const Quantized second(kBlockSize, 130, 140);
  reference::quantize({{{{x.at<uint16_t>(130, 0), x.dtype, 130, 140, 140}}}, second.matrix().stack()});
  EXPECT_EQ(memcmp(got.codes.at<uint8_t>(130, 0), second.codes.data, second.codes.buffer.size()), 0);
  EXPECT_EQ(memcmp(scales.at<float>(2, 0), second.scales.data, second.scales.buffer.size()), 0);
}

TEST_P(Quantize, AnyNumberOfThreads) {
  const Tensor x = Random().floats(DType::kBFloat16, 300, 1100);
  for (const int threads : {1, 2, 5}) {
    const ScopedThreads limit(threads);
    for (const int block_rows : kBlockRows) dequantize_and_compare(quantize_and_compare(x, block_rows), x.dtype);
  }
}

TEST_P(Quantize, OffsetsBeyond32Bits) {
  const Tensor x = Random().floats(DType::kBFloat16, 5, 200, Layout::kFarRows);
  for (const int block_rows : kBlockRows) {
    dequantize_and_compare(quantize_and_compare(x, block_rows, Layout::kFarRows), x.dtype, Layout::kFarRows);
  }
}

TEST_P(Dequantize, EveryShapeTypeAndLayout) {
  Random random;
  for (const auto [rows, cols] : kShapes) {
    for (const int block_rows : kBlockRows) {
      for (const Layout layout : kLayouts) {
        const Quantized q = random.quantized(block_rows, rows, cols, layout);
        for (const DType dtype : kFloatDTypes) dequantize_and_compare(q, dtype, random.pick(kLayouts));
      }
    }
  }
}

TEST_P(Dequantize, EveryCodeUnderEveryKindOfScale) {
  // Ties of both 16-bit types, their subnormals and their overflow.
  constexpr float kScales[] = {1,     0.75f,   -3,     0,      1 + 0x1p-8f, 1 + 0x3p-8f, 1 + 0x1p-11f, 1 + 0x3p-11f,
                               1e-6f, 146.25f, 1e-38f, 1e-42f, 1e36f,       kInfinity,   kNan};
  const Quantized q(1, std::size(kScales), 256);
  for (int row = 0; row < q.codes.rows; ++row) {
    for (int code = 0; code < 256; ++code) *q.codes.at<uint8_t>(row, code) = static_cast<uint8_t>(code);
    for (int block = 0; block < 2; ++block) q.scales.store(row, block, kScales[row]);
  }
  for (const DType dtype : kFloatDTypes) dequantize_and_compare(q, dtype);
}

}  // namespace
}  // namespace octad::test
