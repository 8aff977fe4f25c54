// A format as one integer, since the stable ABI of torch 2.9 passes no strings. Python treats it as opaque.
#pragma once

#include <cstdint>
#include <optional>

#include "octad/format.h"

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

}  // namespace octad::binding
