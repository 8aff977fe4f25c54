// The order of packed weights on a CPU: the same for every instruction set.
#pragma once

#include <cstdint>

#include "formats/portable.h"

namespace octad::cpu_panels {

OCTAD_INLINE int64_t code_bytes(int64_t rows, int64_t cols) { return rows * cols; }

OCTAD_INLINE uint8_t load_code(const uint8_t* packed, int64_t /*rows*/, int64_t cols, int64_t row, int64_t col) {
  return packed[row * cols + col];
}

}  // namespace octad::cpu_panels
