// Operands as the back ends get them: checked, two-dimensional and all on one device.
#pragma once

#include <cstdint>

#include "formats/block_scale.h"
#include "formats/minifloat.h"
#include "octad/tensor_view.h"

namespace octad {

/// Extents are below 2^31; strides count elements. A dimension of one element has the stride it would have without
/// gaps, so back ends need not look for that case.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;

  [[nodiscard]] OCTAD_INLINE int element_bytes() const {
    return dtype == DType::kFloat32 ? 4 : dtype == DType::kE4M3 ? 1 : 2;
  }

  template <class T>
  [[nodiscard]] OCTAD_INLINE T* at(int64_t row, int64_t col) const {
    return static_cast<T*>(data) + row * row_stride + col * col_stride;
  }

  [[nodiscard]] OCTAD_INLINE float load(int64_t row, int64_t col) const {
    switch (dtype) {
      case DType::kFloat32: return *at<float>(row, col);
      case DType::kFloat16: return float16_to_float(*at<uint16_t>(row, col));
      case DType::kBFloat16: return bfloat16_to_float(*at<uint16_t>(row, col));
      default: return e4m3_to_float(*at<uint8_t>(row, col));
    }
  }

  OCTAD_INLINE void store(int64_t row, int64_t col, float value) const {
    switch (dtype) {
      case DType::kFloat32: *at<float>(row, col) = value; break;
      case DType::kFloat16: *at<uint16_t>(row, col) = float16_from_float(value); break;
      case DType::kBFloat16: *at<uint16_t>(row, col) = bfloat16_from_float(value); break;
      default: *at<uint8_t>(row, col) = e4m3_from_float(value);
    }
  }
};

/// How the codes of a matrix lie in memory. The packed orders are in packed_layout.h.
enum class Packing : uint8_t { kStrided, kCpuPanels, kGpuTiles };

/// E4M3 codes with a float32 scale per `block_rows` (1 or 128) by 128 of them, or plain floats without scales.
struct ScaledMatrix {
  /// When packed, its strides mean nothing.
  Matrix values;
  Matrix scales;
  int block_rows = 1;
  Packing packing = Packing::kStrided;

  [[nodiscard]] OCTAD_INLINE bool is_quantized() const { return values.dtype == DType::kE4M3; }

  [[nodiscard]] OCTAD_INLINE float* scale_at(int64_t row, int64_t col_block) const {
    return scales.at<float>(block_rows == 1 ? row : row / kBlockSize, col_block);
  }
};

/// `out[M, N] = a[M, K] @ w[N, K].T + bias`, with M and N above 0. K may be 0.
struct Product {
  ScaledMatrix a;
  ScaledMatrix w;
  /// `[1, N]`; `[0, 0]` when there is none.
  Matrix bias;
  Matrix out;
  /// A float `a` is to be quantized to `e4m3:1x128` if the device has FP8 arithmetic.
  bool quantize_a = false;

  [[nodiscard]] OCTAD_INLINE int64_t m() const { return out.rows; }
  [[nodiscard]] OCTAD_INLINE int64_t n() const { return out.cols; }
  [[nodiscard]] OCTAD_INLINE int64_t k() const { return w.values.cols; }
  [[nodiscard]] OCTAD_INLINE bool has_bias() const { return bias.rows != 0; }
};

/// Back ends get their workspace at this alignment.
constexpr int kWorkspaceAlignmentBytes = 128;

}  // namespace octad
