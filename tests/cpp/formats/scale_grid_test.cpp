// Each scale layout against the formula that `ScaleLayout` gives for it.
#include "formats/scale_grid.h"

#include <gtest/gtest.h>

#include <array>
#include <vector>

namespace octad::test {
namespace {

constexpr uint8_t kUnwritten = 0xee;

uint8_t byte_of(int64_t row, int64_t col) { return static_cast<uint8_t>(1 + (row * 7 + col) % 120); }

// Stores `byte_of` for each row that the grid has, and reads it back.
std::vector<uint8_t> stored(ScaleGrid grid, size_t bytes) {
  std::vector<uint8_t> memory(bytes, kUnwritten);
  grid.data = memory.data();
  for (int64_t row = 0; row < grid.rows; ++row) {
    for (int64_t col = 0; col < grid.cols && grid.has_row(row); ++col) {
      grid.store(0, row, col, e8m0_to_float(byte_of(row, col)));
      EXPECT_EQ(grid.load(0, row, col), e8m0_to_float(byte_of(row, col)));
    }
  }
  return memory;
}

TEST(ScaleGrid, PackedWordsArePaddedWithZeros) {
  // 3 rows of 2 words, in columns of 4.
  std::vector<uint8_t> expected(32, kUnwritten);
  for (int row = 0; row < 3; ++row) {
    for (int col = 0; col < 8; ++col) expected[(col / 4 * 4 + row) * 4 + col % 4] = col < 5 ? byte_of(row, col) : 0;
  }
  EXPECT_EQ(stored({nullptr, DType::kUInt8, ScaleLayout::kPacked, 3, 5, 4, 16}, expected.size()), expected);
}

TEST(ScaleGrid, SwizzledTilesArePaddedWithOnes) {
  std::vector<uint8_t> expected(2048, 127);
  for (int row = 0; row < 200; ++row) {
    for (int col = 0; col < 6; ++col) {
      expected[(row / 128 * 2 + col / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + col % 4] = byte_of(row, col);
    }
  }
  EXPECT_EQ(stored({nullptr, DType::kUInt8, ScaleLayout::kSwizzled, 200, 6}, expected.size()), expected);
}

ScaleGrid per_expert(const ExpertRows& experts) {
  return {.dtype = DType::kUInt8, .layout = ScaleLayout::kPerExpert, .rows = 12, .cols = 3, .experts = experts};
}

TEST(ScaleGrid, EachExpertIsTransposed) {
  constexpr std::array<int32_t, 5> kOffsets{1, 4, 4, 9, 11};
  constexpr std::array<int64_t, 4> kCounts{2, 0, 5, 1};
  for (const bool has_counts : {false, true}) {
    std::vector<uint8_t> expected(36, kUnwritten);
    for (size_t expert = 0; expert < kCounts.size(); ++expert) {
      const int64_t first = kOffsets.at(expert);
      const int64_t count = has_counts ? kCounts.at(expert) : kOffsets.at(expert + 1) - first;
      for (int row = 0; row < count; ++row) {
        for (int col = 0; col < 3; ++col) expected[first * 3 + col * count + row] = byte_of(first + row, col);
      }
    }
    const Integers counts{has_counts ? kCounts.data() : nullptr, 1, true};
    EXPECT_EQ(stored(per_expert({{kOffsets.data()}, counts, 4}), expected.size()), expected);
  }
}

TEST(ScaleGrid, WrongOffsetsStayInsideTheMatrix) {
  using Offsets = std::array<int32_t, 3>;
  for (const Offsets& offsets : {Offsets{-5, 100, 3}, Offsets{9, 2, 7}, Offsets{0, 5, INT32_MAX}}) {
    for (const Integers& counts : {Integers{}, Integers{offsets.data() + 1}}) {
      const ScaleGrid grid = per_expert({{offsets.data()}, counts, 2});
      for (int row = 0; row < grid.rows; ++row) {
        EXPECT_TRUE(!grid.has_row(row) || (grid.offset(0, row, 0) >= 0 && grid.offset(0, row, 2) < 36)) << row;
      }
    }
  }
}

}  // namespace
}  // namespace octad::test
