// The operands of a product, as the back ends get them.
#pragma once

#include <cstdint>

#include "formats/row_operands.h"

namespace octad {

/// How the codes of a matrix lie in memory. The packed orders are in packed_layout.h.
enum class Packing : uint8_t { kStrided, kCpuPanels, kGpuTiles };

/// Codes (e4m3, e4m3fnuz or int8) with a strided float32 scale for each block, or plain floats without scales.
struct ScaledMatrix {
  /// When packed, its strides mean nothing.
  Matrix values;
  Matrix scales;
  /// At least 1; `kWholeExtent` spans the dimension.
  int block_rows = 1;
  int block_cols = kBlockSize;
  Packing packing = Packing::kStrided;

  [[nodiscard]] OCTAD_INLINE bool is_quantized() const { return !values.holds_floats(); }

  [[nodiscard]] OCTAD_INLINE float* scale_at(int64_t row, int64_t col_block) const {
    const auto narrow = static_cast<uint32_t>(row);
    return scales.at<float>(block_rows == 1            ? narrow
                            : block_rows == kBlockSize ? narrow / kBlockSize
                                                       : narrow / block_rows,
                            col_block);
  }

  /// Where the run of columns that share the scale of `col` ends, unless the matrix ends first.
  [[nodiscard]] OCTAD_INLINE int64_t end_of_block(int64_t col) const {
    return is_quantized() ? (col / block_cols + 1) * block_cols : kWholeExtent;
  }

  /// Of unpacked codes.
  [[nodiscard]] OCTAD_INLINE QuantizedStack stack() const {
    return {{values}, ScaleGrid::of(scales), block_rows, block_cols};
  }
};

/// How a product quantizes float activations.
struct ActivationFormat {
  QuantizeRule rule{};
  int block_rows = 1;
  int block_cols = kBlockSize;
  /// Makes it static, with blocks that span the matrix.
  bool is_static = false;
  const float* scale = nullptr;

  /// `x` into `out`, which has these blocks.
  [[nodiscard]] OCTAD_INLINE Quantization of(const Matrix& x, const ScaledMatrix& out) const {
    return {{{x}},
            out.stack(),
            rule,
            is_static ? Given::kScale : Given::kNothing,
            {const_cast<float*>(scale), DType::kFloat32, ScaleLayout::kStrided, 1, 1}};
  }
};

/// int32 holds the sum of this many products of int8 codes.
constexpr int kMostIntegerTerms = 1 << 16;

/// `out[M, N] = a[M, K] @ w[N, K].T + bias`, with M and N above 0. K may be 0. Codes on both sides have one type.
///
/// If no scale changes along K, int8 codes are summed exactly, `kMostIntegerTerms` at a time. Otherwise a run of K that
/// shares its scales may be summed in parts of 128 terms.
struct Product {
  ScaledMatrix a;
  ScaledMatrix w;
  /// `[1, N]`; `[0, 0]` when there is none.
  Matrix bias;
  Matrix out;
  /// A float `a` is to be quantized to `activations`, if the device has arithmetic for those codes.
  bool quantize_a = false;
  ActivationFormat activations{};

  [[nodiscard]] OCTAD_INLINE int64_t m() const { return out.rows; }
  [[nodiscard]] OCTAD_INLINE int64_t n() const { return out.cols; }
  [[nodiscard]] OCTAD_INLINE int64_t k() const { return w.values.cols; }
  [[nodiscard]] OCTAD_INLINE bool has_bias() const { return bias.rows != 0; }
};

}  // namespace octad
