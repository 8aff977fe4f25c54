#include <gtest/gtest.h>

#include "formats/cpu_panels.h"
#include "support/product.h"
#include "support/random.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using Pack = EveryIsa;
OCTAD_TEST_EVERY_ISA(Pack);

// All 256 codes, the NaNs too.
Quantized any_bytes(Random& random, const Format& format, int64_t rows, int64_t cols, Layout layout) {
  Quantized w = random.quantized(format, rows, cols, layout);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) *w.codes.at<uint8_t>(row, col) = static_cast<uint8_t>(random.below(256));
  }
  return w;
}

TEST_P(Pack, IsLosslessForEveryShapeAndLayout) {
  Random random;
  for (const int rows : {0, 1, 15, 16, 17, 129}) {
    for (const int cols : {0, 1, 3, 4, 31, 32, 33, 127, 128, 129, 576}) {
      for (const Layout layout : kLayouts) {
        SCOPED_TRACE(testing::Message() << rows << "x" << cols << ", " << name(layout));
        const Format format = random.format(random.pick(kCodeElements));
        const Quantized w = any_bytes(random, format, rows, cols, layout);
        const Quantized back(format, rows, cols, random.pick(kLayouts));
        unpack_weights(Packed(w).weights, back.view());
        ASSERT_EQ(back.codes.bits(), w.codes.bits());
        ASSERT_EQ(back.scales.bits(), w.scales.bits());
        ASSERT_TRUE(back.codes.gaps_are_unwritten() && back.scales.gaps_are_unwritten());
      }
    }
  }
}

TEST_P(Pack, WritesTheOrderThatLoadCodeReads) {
  Random random;
  for (const Element element : kCodeElements) {
    const Quantized w = any_bytes(random, {element}, 37, 301, Layout::kContiguous);
    const Packed packed(w);
    for (int row = 0; row < 37; ++row) {
      for (int col = 0; col < 301; ++col) {
        ASSERT_EQ(cpu_panels::load_code(packed.buffer.data(), w.codes.dtype, 301, row, col),
                  *w.codes.at<uint8_t>(row, col));
      }
    }
  }
}

TEST_P(Pack, GivesTheSameBytesOnEveryInstructionSetAndNumberOfThreads) {
  Random random;
  for (const Element element : kCodeElements) {
    const Quantized w = any_bytes(random, {element}, 500, 301, Layout::kPaddedRows);
    const ScopedThreads three(3);
    const Packed packed(w);
    const ScopedIsa scalar("scalar");
    const ScopedThreads one(1);
    EXPECT_EQ(packed.buffer.bytes(), Packed(w).buffer.bytes());
  }
}

TEST_P(Pack, LeavesNothingOfTheWeightsBefore) {
  Random random;
  const Packed reused(any_bytes(random, Format::parse("e4m3:128x128"), 37, 301, Layout::kContiguous));
  const Quantized w = random.quantized(kBlockSize, 37, 301);
  pack_weights(w.view(), reused.weights);
  EXPECT_EQ(reused.buffer.bytes(), Packed(w).buffer.bytes());
}

TEST(PackedBytes, AreOnePerWeight) {
  for (const auto& [rows, cols] : {std::pair(192, 576), {1536, 576}, {50257, 768}, {4096, 4096}}) {
    const size_t bytes = packed_bytes({nullptr, {}, rows, cols, Format::parse("e4m3:128x128")});
    EXPECT_GE(bytes, 1.0 * rows * cols);
    EXPECT_LE(bytes, 1.002 * rows * cols);
  }
}

}  // namespace
}  // namespace octad::test
