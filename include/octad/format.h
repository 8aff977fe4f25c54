#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace octad {

/// The type of one code. Signed integers are symmetric; unsigned ones come with zero points.
enum class Element : uint8_t { kE4M3, kE4M3Fnuz, kE2M1, kInt2, kInt3, kInt4, kInt8, kUInt2, kUInt3, kUInt4, kUInt8 };

/// How a block's scale is stored. Only `nvfp4` has E4M3 scales.
enum class ScaleType : uint8_t { kFloat, kE8M0, kE4M3 };

/// A quantized tensor is codes plus one scale per block. Blocks tile its last two dimensions and may be partial at
/// the edges.
struct Format {
  /// A block extent that spans the whole dimension.
  static constexpr int32_t kAll = -1;
  static constexpr int32_t kMaxBlockExtent = 1 << 20;

  Element element = Element::kE4M3;
  int32_t block_rows = kAll;
  int32_t block_cols = kAll;
  ScaleType scale = ScaleType::kFloat;

  /// Reads `element:block[:scale]` or a short name such as `mxfp8`, in any letter case. Throws ArgumentError.
  static Format parse(std::string_view spelling);

  /// The spelling, by its short name where there is one.
  [[nodiscard]] std::string str() const;

  /// Bits in one code.
  [[nodiscard]] int bits() const;

  /// The extents of the scales of a matrix with that many rows, or columns.
  [[nodiscard]] int64_t row_blocks(int64_t rows) const { return count_blocks(rows, block_rows); }
  [[nodiscard]] int64_t col_blocks(int64_t cols) const { return count_blocks(cols, block_cols); }

  bool operator==(const Format&) const = default;

 private:
  static int64_t count_blocks(int64_t size, int32_t extent) { return extent <= 0 ? 1 : (size + extent - 1) / extent; }
};

/// An element's name, as a format spells it.
std::string_view name(Element element);

}  // namespace octad
