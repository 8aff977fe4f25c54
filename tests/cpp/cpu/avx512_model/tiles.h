// A software model of the AMX instructions that `cpu::amx::Tiles` issues, after their operation sections in Intel's
// manual. Where a processor would raise an exception, it ends the program.
#pragma once

#include <atomic>
#include <cstdint>

#include "cpu/amx/tiles.h"

namespace octad::test {

struct TileModel {
  /// Whether the process has asked Linux for the registers.
  static inline std::atomic<bool> is_permitted = false;

  static void configure(const void* bytes);
  static void release();
  static void zero(int tile);
  static void load(int tile, const void* from, int64_t stride_bytes);
  static void store(int tile, void* to, int64_t stride_bytes);
  static void multiply(DType operand, int sums, int a, int w);

  static void claim() { configure(&cpu::amx::kTileConfig); }

  template <int kTile>
  static void zero() {
    zero(kTile);
  }

  template <int kTile>
  static void load(const void* from, int64_t stride_bytes) {
    load(kTile, from, stride_bytes);
  }

  template <int kTile>
  static void store(void* to, int64_t stride_bytes) {
    store(kTile, to, stride_bytes);
  }

  template <DType kOperand, int kSums, int kA, int kW>
  static void multiply() {
    multiply(kOperand, kSums, kA, kW);
  }
};

}  // namespace octad::test
