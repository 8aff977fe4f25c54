// A format as one integer, since the stable ABI of torch 2.9 passes no strings. Python treats it as opaque.
// Shapes, origins and packings travel so too, since each argument adds to the cost of a call.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>

#include "octad/format.h"
#include "octad/packed_weights.h"

namespace octad::binding {

// From the lowest bit: element (8 bits), scale type (8), block rows (23), block columns (23). An extent is stored plus
// 2, so that `kAll` is positive and no handle is 0.
constexpr int kHandleExtentBits = 23;
constexpr int32_t kHandleExtentOffset = 2;

inline int64_t handle_of(const Format& format) {
  const int64_t rows = format.block_rows + kHandleExtentOffset;
  const int64_t cols = format.block_cols + kHandleExtentOffset;
  return static_cast<int64_t>(format.element) | static_cast<int64_t>(format.scale) << 8 |
         (rows | cols << kHandleExtentBits) << 16;
}

inline Format format_of(int64_t handle) {
  const auto extent = [](int64_t bits) {
    return static_cast<int32_t>(bits & ((1 << kHandleExtentBits) - 1)) - kHandleExtentOffset;
  };
  return {static_cast<Element>(handle & 0xff), extent(handle >> 16), extent(handle >> (16 + kHandleExtentBits)),
          static_cast<ScaleType>(handle >> 8 & 0xff)};
}

/// 0 stands for no format.
inline std::optional<Format> optional_format_of(int64_t handle) {
  return handle == 0 ? std::nullopt : std::optional(format_of(handle));
}

/// A shape or an origin, from `row * 2^32 + column`.
inline std::array<int32_t, 2> pair_of(int64_t handle) {
  return {static_cast<int32_t>(handle >> 32), static_cast<int32_t>(handle)};
}

// From the lowest bit: whether it is weight-only (1 bit), the scales' type (4), a group order's width as 16 << n (2),
// and two numbers. These count its groups before and after padding; without one they are the origin.
constexpr int kPackingNumberBits = 28;

inline int64_t packing_of(const PackedWeights& weights) {
  const GroupOrder& order = weights.group_order;
  const bool is_ordered = order.groups != 0;
  const int64_t width = is_ordered ? std::countr_zero(static_cast<uint32_t>(order.group_cols / 16)) : 0;
  const int64_t first = is_ordered ? order.groups : weights.origin[0];
  const int64_t second = is_ordered ? order.cols / order.group_cols : weights.origin[1];
  return static_cast<int64_t>(weights.is_weight_only) | static_cast<int64_t>(weights.scale_dtype) << 1 | width << 5 |
         (first | second << kPackingNumberBits) << 7;
}

inline PackedWeights with_packing(PackedWeights weights, int64_t handle) {
  const auto number = [](int64_t bits) { return static_cast<int32_t>(bits & ((1 << kPackingNumberBits) - 1)); };
  const int32_t first = number(handle >> 7);
  const int32_t second = number(handle >> (7 + kPackingNumberBits));
  weights.is_weight_only = (handle & 1) != 0;
  weights.scale_dtype = static_cast<DType>(handle >> 1 & 0xf);
  if (const int64_t width = handle >> 5 & 3; width != 0) {
    weights.group_order = {first, int64_t{second} * (16 << width), 16 << width};
  } else {
    weights.origin = {first, second};
  }
  return weights;
}

}  // namespace octad::binding
