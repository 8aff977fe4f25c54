#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "octad/format.h"

namespace octad {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kE4M3, kE4M3Fnuz, kInt8, kUInt8, kInt32, kInt64 };

constexpr int size_bytes(DType dtype) {
  switch (dtype) {
    case DType::kInt64: return 8;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    default: return 1;
  }
}

std::string_view name(DType dtype);

enum class DeviceKind : uint8_t { kCpu, kCuda };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// `cpu` or `cuda:N`.
std::string name(Device device);

/// Memory that the caller owns, seen as a tensor. Strides count elements and are not negative.
struct TensorView {
  static constexpr int kMaxRank = 8;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device{};
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  /// A row-major view without gaps. Operations write only to the views that they call outputs.
  static TensorView contiguous(const void* data, DType dtype, std::initializer_list<int64_t> shape, Device device = {});

  /// The stride from each row to the next, across all dimensions but the last, if the rows are evenly spaced.
  [[nodiscard]] std::optional<int64_t> row_stride() const;
};

/// How the scales of R row blocks and C column blocks lie in memory.
enum class ScaleLayout : uint8_t {
  /// `[..., R, C]` at any strides: row-major, column-major, or with columns aligned for TMA.
  kStrided,
  /// E8M0 only: int32 `[..., R, ceil(C / 4)]` at any strides. Column j is byte j mod 4 of its word; spare bytes are 0.
  kPacked,
  /// E8M0 only: uint8 `[..., ceil(R / 128), ceil(C / 4), 512]`, each matrix's contiguous. Row r and column j of a tile
  /// are its byte `16 * (r mod 32) + 4 * (r / 32) + j`; spare bytes are 127.
  kSwizzled,
  /// Contiguous `[R, C]` for blocks of one row, with each expert's scales transposed: for an expert with m rows from
  /// row o on, its row r and column j are element `o * C + j * m + r`. Rows of no expert have no codes or scales.
  kPerExpert,
};

/// One code per element, `[..., rows, cols]`, and one scale per block. A value is
/// `(code - zero point) * scale * global scale`.
struct QuantizedView {
  /// int8 for `intN`, uint8 for `uintN` and `e2m1`.
  TensorView codes;
  /// float32, float16 or bfloat16. E8M0 scales are uint8, or float32 powers of two; E4M3 ones are e4m3. With the block
  /// `tensor`, all leading extents may be 1, and one scale then serves every matrix.
  TensorView scales;
  Format format;
  ScaleLayout scale_layout = ScaleLayout::kStrided;
  /// For `kPerExpert`, int32 or int64: each expert's first row, ascending, and then where the last one ends.
  std::optional<TensorView> expert_offsets{};
  /// Each expert's rows, if gaps lie between experts. The offsets then need no last entry.
  std::optional<TensorView> expert_rows{};

  // The rest needs strided scales.

  /// uint8, of the shape of the scales. `uintN` has them, and nothing else.
  std::optional<TensorView> zeros{};
  /// int32 or int64 `[cols]`: each column's block, in place of its position's. There may then be any number of blocks
  /// across. Only for blocks of one row.
  std::optional<TensorView> group_index{};
  /// float32 that broadcasts to `[..., rows, 1]`. E4M3 scales have one, and nothing else.
  std::optional<TensorView> global_scale{};
  /// The row and column of its first block at which a shard starts. 0 along a dimension that a block spans, and for
  /// the columns of a group index.
  std::array<int32_t, 2> origin{};
};

}  // namespace octad
