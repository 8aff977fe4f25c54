// A buffer of packed weights: the codes in their device's order, then the scales, row-major.
#pragma once

#include <cstdint>

#include "formats/cpu_panels.h"
#include "formats/gpu_tiles.h"
#include "formats/operands.h"

namespace octad {

OCTAD_INLINE int64_t packed_scales_offset(Packing packing, int64_t rows, int64_t cols) {
  const bool on_gpu = packing == Packing::kGpuTiles;
  return round_up(on_gpu ? gpu_tiles::code_bytes(rows, cols) : cpu_panels::code_bytes(rows, cols), 64);
}

/// One code of a quantized matrix, in whatever order it lies.
OCTAD_INLINE uint8_t load_code(const ScaledMatrix& q, int64_t row, int64_t col) {
  const Matrix& codes = q.values;
  const auto* bytes = static_cast<const uint8_t*>(codes.data);
  switch (q.packing) {
    case Packing::kCpuPanels: return cpu_panels::load_code(bytes, codes.dtype, codes.cols, row, col);
    case Packing::kGpuTiles: return bytes[gpu_tiles::offset(codes.rows, codes.cols, row, col)];
    default: return *codes.at<uint8_t>(row, col);
  }
}

}  // namespace octad
