// The matrix registers of AMX, which Intel calls tiles.
//
// These are assembly because GCC's intrinsics take no register number from a template, and do not tell the compiler
// which memory they read.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"
#include "formats/portable.h"

namespace octad::cpu::amx {

/// The operand of `ldtilecfg`.
struct alignas(64) TileConfig {
  uint8_t palette;
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

/// All eight registers at their largest.
constexpr TileConfig kTileConfig = [] {
  TileConfig config{};
  config.palette = 1;
  for (int tile = 0; tile < 8; ++tile) {
    config.row_bytes[tile] = kMatrixSide * sizeof(Word);
    config.rows[tile] = kMatrixSide;
  }
  return config;
}();

struct Tiles {
  static void claim() { asm volatile("ldtilecfg %0" : : "m"(kTileConfig)); }

  /// Spares the system from saving 8 KiB at each switch of threads.
  static void release() { asm volatile("tilerelease"); }

  template <int kTile>
  static OCTAD_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  static OCTAD_INLINE void load(const void* from, int64_t stride_bytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride_bytes), "i"(kTile) : "memory");
  }

  template <int kTile>
  static OCTAD_INLINE void store(void* to, int64_t stride_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride_bytes), "i"(kTile) : "memory");
  }

  /// `sums[m][n] += a[m][k] . w[k][n]` for all words k. bfloat16 products flush subnormals, going in and coming out.
  template <DType kOperand, int kSums, int kA, int kW>
  static OCTAD_INLINE void multiply() {
    if constexpr (kOperand == DType::kInt8) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kW));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kW));
    }
  }
};

}  // namespace octad::cpu::amx
