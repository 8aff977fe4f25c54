#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "octad/format.h"

namespace octad {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kE4M3 };

constexpr int size_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : dtype == DType::kE4M3 ? 1 : 2; }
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

/// One code per element, `[..., rows, cols]`, and float32 scales `[..., row blocks, column blocks]`. A value is its
/// code times its block's scale.
struct QuantizedView {
  TensorView codes;
  TensorView scales;
  Format format;
};

}  // namespace octad
